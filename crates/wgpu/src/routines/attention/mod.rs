//! Attention: tiles for many queries, and a split over the keys for few.

mod flash;
mod gradient;

use unipool_codegen::{WORKGROUP, temporary};
use unipool_ir::{Attention, Dtype, Format, Result};
use unipool_runtime::{Operand, Scratch};

use self::flash::Flash;
pub(super) use self::gradient::gradient;
use super::call::{Along, Call};
use crate::queue::Recorder;

const COMMON: &str = include_str!("../../shaders/attention/common.wgsl");
const RESULT: &str = include_str!("../../shaders/attention/result.wgsl");
const INPUTS: &str = include_str!("../../shaders/attention/inputs.wgsl");
const PLAIN_KEYS: &str = include_str!("../../shaders/attention/plain_keys.wgsl");
const PACKED_KEYS: &str = include_str!("../../shaders/attention/packed_keys.wgsl");
const ROWS: &str = include_str!("../../shaders/attention/rows.wgsl");
const TEAMS: &str = include_str!("../../shaders/attention/teams.wgsl");
const JOIN: &str = include_str!("../../shaders/attention/join.wgsl");
const PLAIN: &str = include_str!("../../shaders/attention/plain.wgsl");
const TILES: &str = include_str!("../../shaders/attention/tiles.wgsl");
const STAGING: &str = include_str!("../../shaders/attention/staging.wgsl");
const COOPERATIVE: &str = include_str!("../../shaders/attention/cooperative.wgsl");

/// Up to this many queries, reading the keys once for each costs less than filling a tile.
const FEW_QUERIES: usize = Attention::MAX_PACKED_QUERIES;
/// The lines and the features of a plain tile.
const TILE: usize = 64;
/// Wider tiles would not fit the registers.
pub(super) const MOST_TILED_FEATURES: usize = 4 * TILE;
/// The fewest keys that are worth a workgroup of their own.
const KEYS_A_PART: usize = 128;
const MAX_PARTS: usize = 64;
/// The most heads whose queries and sums fit a thread's registers.
const MOST_HEADS: usize = 4;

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

/// Whether there is a shader for so many queries of so many features.
pub(super) fn suits(queries: usize, features: usize) -> bool {
    queries <= FEW_QUERIES || features <= MOST_TILED_FEATURES
}

/// What all shaders of one launch are told. The queries stand in for what is missing, and are not read as that.
#[derive(Clone, Copy)]
struct Problem<'a> {
    settings: &'a Attention,
    q: &'a Operand<'a>,
    mask: Option<&'a Operand<'a>>,
    groups: usize,
    keys: usize,
    width: usize,
}

impl<'a> Problem<'a> {
    fn new(
        settings: &'a Attention,
        [q, v]: [&'a Operand<'a>; 2],
        width: usize,
        mask: Option<&'a Operand<'a>>,
    ) -> Self {
        Self { settings, q, mask, groups: v.layout.shape[1], keys: v.layout.shape[2], width }
    }

    /// The queries of all heads.
    fn rows(&self) -> usize {
        self.q.layout.shape[..3].iter().product()
    }

    fn depth(&self) -> usize {
        self.q.layout.shape[3]
    }

    /// A call in tiles, for results of so many features, and the lines that a workgroup holds. The second code is for
    /// cooperative matrices.
    fn in_tiles(
        &self,
        recorder: &Recorder,
        [plain, cooperative]: [&'static [&'static str]; 2],
        features: usize,
        is_backward: bool,
    ) -> (Call<'a>, usize) {
        let (profile, dtype) = (&recorder.device.profile, self.q.dtype);
        let factors = profile.factors(dtype, self.settings.tf32, &[self.rows(), self.keys, self.depth()]);
        match factors
            .and_then(|factors| Flash::new(profile, factors, [self.depth(), self.width], is_backward))
        {
            Some(flash) => (flash.declare(Call::new(recorder, cooperative, dtype), features), flash.held),
            None => {
                let constants = [("HELD", TILE), ("BLOCKS", features.div_ceil(TILE))];
                (Call::new(recorder, plain, dtype).constants(&constants), TILE)
            }
        }
    }

    fn sized(&self, call: Call<'a>) -> Call<'a> {
        let shape = &self.q.layout.shape;
        call.constants(&[("WIDTH", self.width)]).with(&[
            ("rows", self.rows()),
            ("heads", shape[1]),
            ("queries", shape[2]),
        ])
    }

    /// Binds the first two operands of the forward pass.
    fn begin(&self, call: Call<'a>, result: &Operand<'a>, sinks: Option<&Operand<'a>>) -> Call<'a> {
        let call = call.writes_runs(result, Along::last(result, 4)).reads(sinks.unwrap_or(self.q));
        self.sized(call).constants(&[("SINKS", sinks.is_some().into())])
    }

    /// Binds the operands of inputs.wgsl. Quantized keys and values come with their scales and biases.
    fn reads(
        &self,
        call: Call<'a>,
        [q, k, v]: [&Operand<'a>; 3],
        packed: Option<(Format, &[Operand<'a>])>,
    ) -> Call<'a> {
        let length = call.run_length();
        let call = call.reads_runs(q, Along::last(q, length));
        let call = match packed {
            Some((format, _)) => {
                let eight = |codes| Along::last(codes, format.bits().div_ceil(4));
                call.reads_runs(k, eight(k))
                    .reads_runs(v, eight(v))
                    .constants(&[("BITS", format.bits()), ("GROUP", format.group_size())])
            }
            None => call.reads_runs(k, Along::last(k, length)).reads_runs(v, Along::last(v, length)),
        };
        let (kind, mask) =
            self.mask.map_or((0, self.q), |mask| (if mask.dtype == Dtype::Bool { 1 } else { 2 }, mask));
        let factors = packed.map_or(&[][..], |(_, factors)| factors);
        let call = factors
            .iter()
            .fold(call.reads(mask), Call::reads)
            .constants(&[("DEPTH", self.depth()), ("MASK", kind)]);
        let all = STRIDES.into_iter().zip([q, k, v, mask].into_iter().chain(factors));
        let Attention { scale, before, after, .. } = *self.settings;
        let [before, after] = [before, after].map(|reach| reach.unwrap_or(u32::MAX).min(1 << 30) as usize);
        (all.fold(call, |call, (names, input)| strided(call, names, input)))
            .with(&[
                ("mask_key", mask.layout.strides[3] as usize),
                ("sharing", self.q.layout.shape[1] / self.groups),
            ])
            .with(&[("keys", self.keys), ("before", before), ("after", after)])
            .with(&[("scale", scale.cast(Dtype::F32).bits() as usize)])
    }
}

/// Adds the strides of an input's first three axes.
fn strided<'a>(call: Call<'a>, names: [&'static str; 3], input: &Operand) -> Call<'a> {
    call.with(&[0, 1, 2].map(|axis| (names[axis], input.layout.strides[axis] as usize)))
}

/// The workgroups that hold so many lines of `input` each.
fn bands(input: &Operand, lines: usize) -> usize {
    let shape = &input.layout.shape;
    shape[0] * shape[1] * shape[2].div_ceil(lines)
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
    let problem = Problem::new(settings, [q, v], output.layout.shape[3], mask);
    if q.layout.shape[2] > FEW_QUERIES {
        let codes: [&[_]; 2] = [
            &[COMMON, RESULT, INPUTS, PLAIN_KEYS, PLAIN, TILES],
            &[COMMON, RESULT, INPUTS, STAGING, COOPERATIVE],
        ];
        let (call, held) = problem.in_tiles(recorder, codes, problem.width, false);
        return problem.reads(problem.begin(call, output, sinks), [q, k, v], None).run(
            recorder,
            bands(q, held),
            1,
        );
    }

    let rows = problem.rows();
    let lanes = problem.depth().max(problem.width).div_ceil(8).next_power_of_two().max(8);
    let (to_fill, most_parts) =
        (recorder.device.machine.resident / WORKGROUP / 2, problem.keys.div_ceil(KEYS_A_PART).min(MAX_PARTS));
    // Heads share a workgroup only where enough others are left.
    let sharing = q.layout.shape[1] / problem.groups;
    let most_heads = if rows * most_parts >= MOST_HEADS / 2 * to_fill { MOST_HEADS } else { 1 };
    let heads = (1..=most_heads).rfind(|&heads| sharing.is_multiple_of(heads)).unwrap_or(1);
    let parts = to_fill.div_ceil(rows / heads).min(most_parts);
    let unfinished =
        (parts > 1).then(|| temporary(scratch, Dtype::F32, &[rows, parts, 8 * lanes + 4])).transpose()?;
    let code = if format.is_some() {
        &[COMMON, RESULT, INPUTS, PACKED_KEYS, TEAMS, ROWS]
    } else {
        &[COMMON, RESULT, INPUTS, PLAIN_KEYS, TEAMS, ROWS]
    };
    let call =
        problem.begin(Call::new(recorder, code, q.dtype), unfinished.as_ref().unwrap_or(output), sinks);
    (problem.reads(call, [q, k, v], format.map(|format| (format, factors))))
        .constants(&[("LANES", lanes), ("HEADS", heads), ("SPLIT", unfinished.is_some().into())])
        .with(&[("parts", parts)])
        .run(recorder, rows / heads, parts)?;
    let Some(unfinished) = &unfinished else { return Ok(()) };
    (problem.begin(Call::new(recorder, &[COMMON, RESULT, TEAMS, JOIN], q.dtype), output, sinks))
        .reads_runs(unfinished, Along::last(unfinished, 4))
        .constants(&[("LANES", lanes), ("SPLIT", 0)])
        .with(&[("parts", parts)])
        .run(recorder, rows, 1)
}
