//! Attention: tiles for many queries, and a split over the keys for few.

use unipool_codegen::{WORKGROUP, temporary};
use unipool_ir::{Attention, Dtype, Format, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::{Along, Call};
use crate::queue::Recorder;

const COMMON: &str = include_str!("../shaders/attention/common.wgsl");
const INPUTS: &str = include_str!("../shaders/attention/inputs.wgsl");
const PLAIN: &str = include_str!("../shaders/attention/plain_keys.wgsl");
const PACKED: &str = include_str!("../shaders/attention/packed_keys.wgsl");
const ROWS: &str = include_str!("../shaders/attention/rows.wgsl");
const TEAMS: &str = include_str!("../shaders/attention/teams.wgsl");

/// Up to this many queries, reading the keys once for each costs less than filling a tile.
const FEW_QUERIES: usize = Attention::MAX_PACKED_QUERIES;
const TILE: usize = 64;
/// The fewest keys that are worth a workgroup of their own.
const KEYS_A_PART: usize = 128;
const MAX_PARTS: usize = 64;

const STRIDES: [[&str; 3]; 8] = [
    ["q_batch", "q_head", "q_line"],
    ["k_batch", "k_head", "k_line"],
    ["v_batch", "v_head", "v_line"],
    ["mask_batch", "mask_head", "mask_line"],
    ["ks_batch", "ks_head", "ks_line"],
    ["kb_batch", "kb_head", "kb_line"],
    ["vs_batch", "vs_head", "vs_line"],
    ["vb_batch", "vb_head", "vb_line"],
];

/// Whether there is a shader for so many queries of so many features. Wide tiles would not fit the registers.
pub(super) fn suits(queries: usize, features: usize) -> bool {
    queries <= FEW_QUERIES || features <= 4 * TILE
}

pub(super) fn attend(
    recorder: &mut Recorder,
    (settings, format): (&Attention, Option<Format>),
    inputs: &[Operand],
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<()> {
    let (inputs, factors) = inputs.split_at(inputs.len() - format.map_or(0, |_| 4));
    let ([q, k, v], [mask, sinks]) = ([0, 1, 2].map(|input| &inputs[input]), settings.extras(&inputs[3..]));
    let [[batches, heads, queries, depth], [_, groups, keys, _]] =
        [q, v].map(|operand| [0, 1, 2, 3].map(|axis| operand.layout.shape[axis]));
    let (rows, width) = (batches * heads * queries, output.layout.shape[3]);
    // The queries stand in for what is missing, and are not read as that.
    let begin = |recorder: &Recorder, code, result| {
        (Call::new(recorder, code, q.dtype)
            .writes_runs(result, Along::last(result, 4))
            .reads(sinks.unwrap_or(q)))
        .constants(&[("WIDTH", width), ("SINKS", sinks.is_some().into())])
        .with(&[("rows", rows), ("heads", heads), ("queries", queries)])
    };
    let with_inputs = |call| {
        let call = Call::reads_runs(call, q, Along::last(q, 4));
        let call = match format {
            Some(format) => {
                call.reads(k).reads(v).constants(&[("BITS", format.bits()), ("GROUP", format.group_size())])
            }
            None => call.reads_runs(k, Along::last(k, 4)).reads_runs(v, Along::last(v, 4)),
        };
        let (kind, mask) = mask.map_or((0, q), |mask| (if mask.dtype == Dtype::Bool { 1 } else { 2 }, mask));
        let mut call =
            factors.iter().fold(call.reads(mask), Call::reads).constants(&[("DEPTH", depth), ("MASK", kind)]);
        for (names, input) in STRIDES.iter().zip([q, k, v, mask].into_iter().chain(factors)) {
            call = call.with(&[0, 1, 2].map(|axis| (names[axis], input.layout.strides[axis] as usize)));
        }
        let [before, after] =
            [settings.before, settings.after].map(|reach| reach.unwrap_or(u32::MAX).min(1 << 30) as usize);
        call.with(&[
            ("mask_key", mask.layout.strides[3] as usize),
            ("sharing", heads / groups),
            ("keys", keys),
        ])
        .with(&[
            ("before", before),
            ("after", after),
            ("scale", settings.scale.cast(Dtype::F32).bits() as usize),
        ])
    };
    if queries > FEW_QUERIES {
        let call = begin(
            recorder,
            &[COMMON, INPUTS, PLAIN, include_str!("../shaders/attention/tiles.wgsl")],
            output,
        );
        let call = with_inputs(call).constants(&[("BLOCKS", width.div_ceil(TILE))]);
        return call.run(recorder, batches * heads * queries.div_ceil(TILE), 1);
    }

    let lanes = depth.max(width).div_ceil(4).next_power_of_two().max(8);
    let to_fill = (recorder.device.machine.resident / WORKGROUP / 2).div_ceil(rows);
    let parts = to_fill.min(keys.div_ceil(KEYS_A_PART)).min(MAX_PARTS);
    let unfinished =
        (parts > 1).then(|| temporary(scratch, Dtype::F32, &[rows, parts, 4 * lanes + 4])).transpose()?;
    let code = if format.is_some() {
        &[COMMON, INPUTS, PACKED, TEAMS, ROWS]
    } else {
        &[COMMON, INPUTS, PLAIN, TEAMS, ROWS]
    };
    with_inputs(begin(recorder, code, unfinished.as_ref().unwrap_or(output)))
        .constants(&[("LANES", lanes), ("SPLIT", unfinished.is_some().into())])
        .with(&[("parts", parts)])
        .run(recorder, rows, parts)?;
    let Some(unfinished) = &unfinished else { return Ok(()) };
    begin(recorder, &[COMMON, TEAMS, include_str!("../shaders/attention/join.wgsl")], output)
        .reads_runs(unfinished, Along::last(unfinished, 4))
        .constants(&[("LANES", lanes), ("SPLIT", 0)])
        .with(&[("parts", parts)])
        .run(recorder, rows, 1)
}
