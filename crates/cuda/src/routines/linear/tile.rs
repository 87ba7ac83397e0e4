//! The shape of a block of a tiled GEMM, dense or grouped. `sides.cuh` says what the terms mean.

use unipool_ir::Linear;

use super::tiling::{Hardware, bits, chunk, with_format};
use crate::source::{File, Module};

/// The most rows of a tile whose block shares a multiprocessor's registers, and of one that has them all.
const TALL: usize = 144;
const TALLEST: usize = 256;
/// Up to this many, a tile is bound by decoding its weights, and small blocks share that most evenly.
const SHORT: usize = 32;
/// Decoding a tile's weights takes as long as multiplying them with so many rows.
const DECODING: usize = 128;
/// Room for a block's tables, and what the driver keeps for itself.
const RESERVED: usize = 5 << 10;
const MOST_STAGES: usize = 6;
/// The most blocks of a cluster.
const MOST_SPLIT: usize = 8;

pub(crate) struct Tile {
    pub rows: usize,
    warps: usize,
    bands: usize,
    step: usize,
    stages: usize,
    /// The blocks that a multiprocessor runs at once.
    blocks: usize,
    /// The bytes of the ring of stages.
    pub ring: usize,
    /// Whether the chunks of the weights run across their lines.
    across: bool,
}

/// The least that a tile can have for so many rows.
fn height(rows: usize) -> usize {
    rows.next_multiple_of(if rows <= TALL { 16 } else { 32 }).max(16)
}

impl Tile {
    /// That for groups of up to about so many `rows`.
    pub(crate) fn grouped(on: Hardware, linear: &Linear, rows: usize, across: bool) -> Self {
        let rows = height(rows.min(1 << TALL.ilog2()).next_power_of_two());
        let shape = match rows {
            _ if across => [4, 2, 2],
            ..=SHORT => [4, 1, 4],
            _ => [8, 1, 2],
        };
        Self::fitted(on, linear, rows, shape, across)
    }

    /// That for one product, which takes so many `blocks` of some lines; and the parts of its split-K.
    pub(super) fn dense(on: Hardware, linear: &Linear, blocks: impl Fn(usize) -> usize) -> (Self, usize) {
        // Codes of 8 bits leave too few registers for the last rows.
        let tall = if bits(linear) < 8 { TALL } else { TALL - 16 };
        let stacked = |most: usize| linear.rows.div_ceil(most);
        let rows = |most| height(linear.rows.div_ceil(stacked(most)));
        // Blocks that fill most multiprocessors once get one each. Only clusters of two can reach them all.
        let fills_once = |&(most, split): &(usize, usize)| {
            (on.multiprocessors * 3 / 4..=on.multiprocessors).contains(&(split * stacked(most) * blocks(128)))
        };
        if let Some((most, split)) =
            [(TALLEST, 1), (TALLEST, 2), (tall, 1), (tall, 2)].into_iter().find(fills_once)
        {
            return (Self::fitted(on, linear, rows(most), [8, 1, 1], false), split);
        }
        // With several waves of blocks, the tallest decode the weights least often. Two others that share a
        // multiprocessor hide a seventh of each other's time.
        let waves = |most| (stacked(most) * blocks(128)).div_ceil(on.multiprocessors);
        let time = |most| waves(most) * (DECODING + rows(most));
        if waves(TALLEST) > 1 && 7 * time(TALLEST) < 6 * time(tall) {
            return (Self::fitted(on, linear, rows(TALLEST), [8, 1, 1], false), 1);
        }
        let (rows, tiles) = (rows(tall), |lines| stacked(tall) * blocks(lines));
        let fitted = |shape| Self::fitted(on, linear, rows, shape, false);
        let tile =
            fitted(if rows <= SHORT && tiles(128) < on.multiprocessors { [4, 1, 4] } else { [8, 1, 2] });
        let room = tile.blocks * on.multiprocessors / tiles(tile.lines());
        // Joining the parts costs about as much as several hundred terms.
        let split = room.min(linear.depth / 1024).max((room / 2).min(linear.depth / 256));
        (tile, 1 << split.clamp(1, MOST_SPLIT).ilog2())
    }

    /// With the longest steps that shared memory holds, and with fewer blocks if need be.
    fn fitted(
        on: Hardware,
        linear: &Linear,
        rows: usize,
        [warps, bands, blocks]: [usize; 3],
        across: bool,
    ) -> Self {
        // Lines whose chunks are not whole 16 bytes cannot be swizzled, and are longer by one copy.
        let copy = 1 << (chunk(linear) * bits(linear) / 8).trailing_zeros();
        let line = |step: usize| step * bits(linear) / 8 + if copy < 16 { copy } else { 0 };
        let stage = |step: usize| 2 * rows * step + if across { 0 } else { 16 * bands * warps * line(step) };
        // Transposing takes 80 bytes for each thread.
        let reserved = RESERVED + if across { 32 * warps * 80 } else { 0 };
        // Tall tiles and decoded weights leave few registers for long steps. Each thread copies part of the rows.
        let longest = |blocks: usize| match rows {
            ..=64 if across => 128,
            ..=64 => (1024 / bits(linear)).max(256 * warps / rows),
            _ if blocks == 1 && !across => 128,
            _ => 64,
        };
        // A stage of few rows is long, so that one on its way is enough.
        let fewest_stages = if rows <= 64 { 2 } else { 3 };
        let tile = |(blocks, step): (usize, usize)| {
            let stages = ((on.shared_memory / blocks - reserved) / stage(step)).min(MOST_STAGES);
            let suits = stages >= fewest_stages && (256 * warps / rows..=longest(blocks)).contains(&step);
            suits.then(|| Self {
                rows,
                warps,
                bands,
                step,
                stages,
                blocks,
                ring: stages * stage(step),
                across,
            })
        };
        let mut choices = (1..=blocks).rev().flat_map(|blocks| [256, 128, 64].map(|step| (blocks, step)));
        choices.find_map(tile).expect("every GPU with tensor cores has room for one block")
    }

    pub(crate) fn lines(&self) -> usize {
        16 * self.bands * self.warps
    }

    pub(crate) fn threads(&self) -> usize {
        32 * self.warps
    }

    pub(crate) fn module(&self, file: File, linear: &Linear) -> Module {
        with_format(file, linear, true)
            .with("ROWS", self.rows)
            .with("WARPS", self.warps)
            .with("BANDS", self.bands)
            .with("STEP", self.step)
            .with("STAGES", self.stages)
            .with("BLOCKS", self.blocks)
            .with("ACROSS", self.across)
            .with("UNEVEN", file == File::GroupedGemm)
            .with("RAGGED", !linear.depth.is_multiple_of(self.step))
    }
}
