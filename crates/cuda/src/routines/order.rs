//! Sorting rows, and searching sorted ones.

use unipool_codegen::temporary;
use unipool_ir::{Dtype, Result};
use unipool_runtime::Operand;

use crate::arguments;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{File, Module};

/// Up to this many, comparing every item with all others of its row takes less time than merging.
const MOST_COMPARISONS: usize = 1 << 26;

fn last(operand: &Operand) -> usize {
    operand.layout.shape.last().copied().unwrap_or(1)
}

pub(super) fn sort(on: Launcher, indices: bool, input: &Operand, output: &Operand) -> Result<()> {
    let bare = !indices && input.dtype.size() < 8;
    // The words of an item, the threads of a block, and the items of each: a tile fills 32 KiB.
    let (item_words, threads, each) = match input.dtype.size() {
        _ if bare => (1, 512, 16),
        8 => (4, 256, 8),
        _ => (2, 512, 8),
    };
    let (size, rows, tile) = (last(input), input.layout.size() / last(input), threads * each);
    let module = Module::new(File::Sort, []).of(input.dtype).with("THREADS", threads).with("EACH", each);
    let module = if bare { module.with("BARE", true) } else { module };
    let pass = |kernel, blocks, threads, run, runs: Option<&Operand>, merged: Option<&Operand>| {
        let result = if merged.is_none() { address(output) } else { 0 };
        let (positions, values) = if indices { (result, 0) } else { (0, result) };
        let arguments = arguments::Sort {
            input: address(input),
            runs: runs.map_or(0, address),
            merged: merged.map_or(0, address),
            positions,
            values,
            rows,
            size,
            run,
        };
        on.blocks(&module, kernel, blocks, threads, &arguments)
    };
    if size <= threads && rows * size * size <= MOST_COMPARISONS {
        let team = size.max(128).next_multiple_of(32);
        return pass(c"rank_rows", rows.div_ceil(team / size), team, size, None, None);
    }
    if size <= tile {
        let run = size.next_power_of_two().max(each);
        return pass(c"sort_runs", rows.div_ceil(tile / run), threads, run, None, None);
    }
    let items = || temporary(on.scratch, Dtype::U32, &[rows, size, item_words]);
    let (blocks, mut run, mut runs, mut spare) = (rows * size.div_ceil(tile), tile, items()?, None);
    pass(c"sort_runs", blocks, threads, run, None, Some(&runs))?;
    while 2 * run < size {
        let merged = spare.map_or_else(items, Ok)?;
        pass(c"merge_runs", blocks, threads, run, Some(&runs), Some(&merged))?;
        (spare, run) = (Some(std::mem::replace(&mut runs, merged)), 2 * run);
    }
    pass(c"merge_runs", blocks, threads, run, Some(&runs), None)
}

pub(super) fn search(
    on: Launcher,
    right: bool,
    rows: &Operand,
    values: &Operand,
    output: &Operand,
) -> Result<()> {
    let count = values.layout.size();
    let arguments = arguments::Search {
        rows: address(rows),
        values: address(values),
        out: address(output),
        size: last(rows),
        each: last(values),
        count,
        right,
    };
    on.threads(&Module::new(File::Search, []).of(rows.dtype), c"search_sorted", count, &arguments)
}
