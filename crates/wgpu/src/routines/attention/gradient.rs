//! Flash attention's backward pass: the statistics of each query, and then a pass for each gradient.

use unipool_codegen::{sink_terms, sum_into, temporary};
use unipool_ir::{Attention, Dtype, Result};
use unipool_runtime::{Operand, Scratch};

use super::{COMMON, COOPERATIVE, INPUTS, PLAIN, PLAIN_KEYS, Problem, STAGING, TILES, bands, strided};
use crate::queue::Recorder;
use crate::routines::call::{Along, Call};

const STATISTICS: &str = include_str!("../../shaders/attention/statistics.wgsl");
const GRADIENT: &str = include_str!("../../shaders/attention/gradient.wgsl");
const GRADIENT_TILES: &str = include_str!("../../shaders/attention/gradient_tiles.wgsl");
const GRADIENT_COOPERATIVE: &str = include_str!("../../shaders/attention/gradient_cooperative.wgsl");

const RESULT_STRIDES: [&str; 3] = ["o_batch", "o_head", "o_line"];
const COTANGENT_STRIDES: [&str; 3] = ["g_batch", "g_head", "g_line"];

pub(crate) fn gradient(
    recorder: &mut Recorder,
    settings: &Attention,
    inputs: &[Operand],
    outputs: &[Operand],
    scratch: &dyn Scratch,
) -> Result<()> {
    let [q, k, v] = [0, 1, 2].map(|input| &inputs[input]);
    let by_head = |input: usize| Operand { layout: inputs[input].layout.pick([0, 2, 1, 3]), ..inputs[input] };
    let (result, cotangent) = (&by_head(3), &by_head(4));
    let [mask, sinks] = settings.extras(&inputs[5..]);
    let problem = Problem::new(settings, [q, v], v.layout.shape[3], mask);
    let statistics = temporary(scratch, Dtype::F32, &[problem.rows(), 4])?;

    // The forward pass again, for as few features of the values as may be.
    let narrow = Problem { width: problem.width.min(8), ..problem };
    let codes: [&[_]; 2] = [
        &[COMMON, STATISTICS, INPUTS, PLAIN_KEYS, PLAIN, TILES],
        &[COMMON, STATISTICS, INPUTS, STAGING, COOPERATIVE],
    ];
    let (call, held) = narrow.in_tiles(recorder, codes, narrow.width, false);
    let call = narrow.reads(narrow.begin(call, &statistics, sinks), [q, k, v], None);
    let call = [(result, RESULT_STRIDES), (cotangent, COTANGENT_STRIDES)]
        .into_iter()
        .fold(call, |call, (input, names)| {
            strided(call.reads_runs(input, Along::last(input, 4)), names, input)
        });
    call.constants(&[("FULL_WIDTH", problem.width)]).run(recorder, bands(q, held), 1)?;

    for (of, output) in outputs[..3].iter().enumerate() {
        let [held, visited] = if of == 0 { [[q, cotangent], [k, v]] } else { [[k, v], [q, cotangent]] };
        let codes: [&[_]; 2] = [
            &[COMMON, INPUTS, GRADIENT, PLAIN_KEYS, PLAIN, GRADIENT_TILES],
            &[COMMON, INPUTS, GRADIENT, STAGING, GRADIENT_COOPERATIVE],
        ];
        let (call, lines) = problem.in_tiles(recorder, codes, output.layout.shape[3], true);
        let call = call.writes_runs(output, Along::last(output, 4));
        let call = problem.sized(call.reads_runs(&statistics, Along::last(&statistics, 4)));
        let call = problem.reads(call, [held[0], visited[0], visited[1]], None);
        let along = Along::last(held[1], Call::run_length(&call));
        (strided(call.reads_runs(held[1], along), RESULT_STRIDES, held[1]).constants(&[("OF", of)])).run(
            recorder,
            bands(held[0], lines),
            1,
        )?;
    }
    let Some(of_sinks) = outputs.get(3) else { return Ok(()) };
    let (terms, axes) = sink_terms(&statistics, q);
    let (sum, of_sinks) = sum_into(&terms, axes, of_sinks);
    recorder.fused(&sum, &[terms], &[of_sinks], scratch)
}
