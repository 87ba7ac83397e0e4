//! A fused launch with its axes sorted and merged, in the form that is split, cut and scheduled.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use unipool_ir::{Dtype, Expr, Fused, Program, Scalar, Shape, Strides, Walk};
use unipool_runtime::{Memory, Operand};

use crate::Machine;
use crate::operands::bits_dtype;

/// Indexes the axes that go from row to row. In a plain map every point is a row.
pub(crate) const ROWS: usize = 0;
/// Indexes the axes that go along a row.
pub(crate) const ALONG: usize = 1;

/// The way of an input, output or counter through the points.
#[derive(Clone)]
pub(crate) struct Track<'a> {
    /// A counter has none.
    pub memory: Option<&'a dyn Memory>,
    pub dtype: Dtype,
    /// The element of the first point, counted as [`Machine::address`] counts.
    pub offset: usize,
    pub strides: [Strides; 2],
}

impl Track<'_> {
    pub fn innermost(&self, walk: usize) -> isize {
        self.strides[walk].last().copied().unwrap_or(0)
    }
}

#[derive(Clone)]
pub(crate) struct Task<'a> {
    pub program: Arc<Program>,
    pub constants: &'a [Scalar],
    /// The lengths of the axes of both walks, each of which has at least one.
    pub shape: [Shape; 2],
    /// Inputs, then outputs, then counters.
    pub tracks: Vec<Track<'a>>,
    pub inputs: usize,
}

impl<'a> Task<'a> {
    pub fn new(fused: &'a Fused, inputs: &[Operand<'a>], outputs: &[Operand<'a>], machine: &Machine) -> Self {
        let rank = fused.shape.len();
        let operands = || inputs.iter().chain(outputs);
        let counters: SmallVec<[Strides; 2]> = fused.counter_strides().collect();
        let mut strides: SmallVec<[&[isize]; 8]> = operands().map(|o| &o.layout.strides[..]).collect();
        strides.extend(counters.iter().map(|strides| &strides[..]));

        // Neighbouring threads should touch neighbouring bytes of the operand that matters most.
        let largest = operands().rev().max_by_key(|operand| operand.layout.span().len());
        let lead = if fused.reduced.is_empty() { outputs.first() } else { largest };
        let mut axes: Shape = (0..rank).collect();
        if let Some(lead) = lead {
            axes.sort_by_key(|&axis| Reverse(distance(lead.layout.strides[axis])));
        }
        let walks = [false, true].map(|reduced| {
            let chosen = axes.iter().copied().filter(|&axis| fused.reduced.contains(axis) == reduced);
            let walk = Walk::new(&fused.shape, chosen, &strides);
            if walk.shape.is_empty() {
                return Walk { shape: smallvec![1], strides: smallvec![smallvec![0]; strides.len()] };
            }
            walk
        });

        let places = operands().map(|Operand { memory, dtype, layout }| {
            (Some(*memory), *dtype, (machine.address)(*memory) / dtype.size() + layout.offset)
        });
        let tracks = (places.chain(counters.iter().map(|_| (None, Dtype::U8, 0))).enumerate())
            .map(|(index, (memory, dtype, offset))| {
                let strides = [ROWS, ALONG].map(|walk| walks[walk].strides[index].clone());
                Track { memory, dtype, offset, strides }
            })
            .collect();
        let (program, shape) = (fused.program.clone(), walks.map(|walk| walk.shape));
        let mut task = Self { program, constants: &fused.constants, shape, tracks, inputs: inputs.len() };
        task.move_bits_only();
        task
    }

    /// Makes a copy or fill one of plain bits: NaNs keep their payload, and dtypes share a kernel.
    fn move_bits_only(&mut self) {
        let [only] = self.program.instructions[..] else { return };
        let bits = bits_dtype(only.dtype);
        if matches!(only.expr, Expr::Load(_) | Expr::Constant(_))
            && ![bits, Dtype::Bool].contains(&only.dtype)
        {
            Arc::make_mut(&mut self.program).instructions[0].dtype = bits;
            self.tracks
                .iter_mut()
                .filter(|track| track.dtype == only.dtype)
                .for_each(|track| track.dtype = bits);
        }
    }

    pub fn size(&self, walk: usize) -> usize {
        self.shape[walk].iter().product()
    }

    pub fn points(&self) -> usize {
        self.size(ROWS) * self.size(ALONG)
    }

    /// The tracks of the inputs and outputs.
    pub fn operands(&self) -> &[Track<'a>] {
        &self.tracks[..self.inputs + self.program.stores.len()]
    }

    /// How far each axis of a walk takes `track`, in elements.
    pub fn reaches(&self, track: &Track, walk: usize) -> impl Iterator<Item = isize> {
        let axes = self.shape[walk].iter().zip(&track.strides[walk]);
        axes.map(|(&length, &stride)| length.saturating_sub(1) as isize * stride)
    }

    /// The elements from the first to the last that `track` touches.
    pub fn span(&self, track: &Track) -> Range<usize> {
        let (mut first, mut last) = (track.offset, track.offset);
        for reach in self.reaches(track, ROWS).chain(self.reaches(track, ALONG)) {
            let end = if reach < 0 { &mut first } else { &mut last };
            *end = end.wrapping_add_signed(reach);
        }
        first..last + 1
    }

    /// The part whose index on one axis is in `range`.
    pub fn narrowed(&self, walk: usize, axis: usize, range: Range<usize>) -> Self {
        let mut part = self.clone();
        part.shape[walk][axis] = range.len();
        for track in &mut part.tracks {
            track.offset = track.offset.wrapping_add_signed(range.start as isize * track.strides[walk][axis]);
        }
        part
    }
}

/// Orders strides by how far they jump. An axis that does not move at all is best taken last.
pub(crate) fn distance(stride: isize) -> usize {
    stride.unsigned_abs().wrapping_sub(1)
}
