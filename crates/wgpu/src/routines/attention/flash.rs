//! The tiles of flash attention with cooperative matrices.

use unipool_codegen::WORKGROUP;

use crate::matrices::{Factors, cells_in, sum_cells};
use crate::profile::Profile;
use crate::routines::call::Call;

#[derive(Clone, Copy)]
pub(super) struct Flash {
    factors: Factors,
    teams: usize,
    /// The lines that a workgroup holds, and those that it visits at a time.
    pub held: usize,
    step: usize,
    /// The features of keys and of values, in whole matrices.
    deep: usize,
    wide: usize,
    is_backward: bool,
}

impl Flash {
    /// The best tiles that the device has room for.
    pub(super) fn new(
        profile: &Profile,
        factors: Factors,
        features: [usize; 2],
        is_backward: bool,
    ) -> Option<Self> {
        let [deep, wide] = features.map(|count| count.next_multiple_of(16));
        let with = |(teams, down, step): (usize, usize, usize)| Self {
            factors,
            teams,
            held: teams * down * factors.shape()[0],
            step,
            deep,
            wide,
            is_backward,
        };
        // More lines share what is read of the others. With narrow heads a team has registers for twice as many.
        let is_narrow = deep.max(wide) <= 8 * factors.cell_terms();
        let (teams, down) = match (is_backward, is_narrow) {
            (true, _) => (4, 1),
            (false, true) => (4, 2),
            (false, false) => (WORKGROUP / factors.threads(1), 1),
        };
        let mut tiles = [(teams, down, 32), (4, 1, 32), (4, 1, 16), (2, 1, 16)].map(with).into_iter();
        tiles.find(|flash| flash.cells() <= cells_in(profile.workgroup_bytes))
    }

    fn cells(&self) -> usize {
        let &Self { factors, held, step, deep, wide, .. } = self;
        let visited = factors.cells(step, deep) + factors.cells(step, wide);
        let scores = factors.cells(held, step) + sum_cells(held, step);
        let seconds = if self.is_backward { sum_cells(held, step) + step } else { 0 };
        (visited + scores + seconds).max(factors.cells(held, deep.max(wide)))
    }

    /// Adds the matrices and the constants of such tiles, for results of so many features.
    pub(super) fn declare<'a>(&self, call: Call<'a>, features: usize) -> Call<'a> {
        let &Self { factors, teams, held, step, deep, wide, .. } = self;
        let ([m, n, k], threads) = (factors.shape(), factors.threads(teams));
        let lanes = (threads / held).min(step / 8);
        let pieces = |elements: usize| elements.div_ceil(8 * threads);
        call.cooperating(factors, teams, self.cells()).constants(&[
            ("HELD", held),
            ("STEP", step),
            ("DEEP", deep),
            ("WIDE", wide),
            ("DOWN", held / teams / m),
            ("ACROSS", step / n),
            ("FEATURES", features.div_ceil(n)),
            ("MOST_SLICES", deep.max(wide) / k),
            ("STEP_SLICES", step / k),
            ("LANES", lanes),
            ("LANE_BITS", lanes.ilog2() as usize),
            ("OCTETS", step / lanes / 8),
            ("QUERY_PIECES", pieces(held * deep)),
            ("SECOND_PIECES", pieces(held * wide)),
            ("KEY_PIECES", pieces(step * deep)),
            ("VALUE_PIECES", pieces(step * wide)),
        ])
    }
}
