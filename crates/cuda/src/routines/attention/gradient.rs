//! The backward pass of attention.

use unipool_codegen::{sink_terms, sum_into, temporary};
use unipool_ir::{Attention, AxisSet, Dtype, Layout, Result};
use unipool_runtime::Operand;

use super::hopper::Warpgroups;
use super::tiles::Tiles;
use super::{HOPPER_TILE, NARROW, Problem, TILE, aligned};
use crate::arguments::{Argument, Backward, BackwardWithMaps, Lines};
use crate::device::Device;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::routines::linear::tiling::Hardware;
use crate::source::{File, Module};

/// The floats that one pass leaves of a query for the other.
const ROW: usize = 4;
/// The fewest queries, over all its heads, that are worth a split.
const QUERIES_A_SPLIT: usize = 256;

pub(crate) fn supports_gradient(device: &Device, operands: &[(Dtype, &Layout)]) -> bool {
    let ((dtype, q), (_, v)) = (operands[0], operands[2]);
    Tiles::backward(Hardware::of(device), dtype, [q.shape[3], v.shape[3]]).is_some()
}

pub(crate) fn gradient(
    on: Launcher,
    settings: &Attention,
    inputs: &[Operand],
    outputs: &[Operand],
) -> Result<()> {
    let mut problem = Problem::new(on, settings, inputs, &inputs[5..]);
    problem.align()?;
    let by_head = |input: usize| {
        aligned(on, &Operand { layout: inputs[input].layout.pick([0, 2, 1, 3]), ..inputs[input] })
    };
    let (result, cotangent) = (by_head(3)?, by_head(4)?);
    let rows = temporary(on.scratch, Dtype::F32, &[problem.bands(1), ROW])?;
    let splits = splits(&problem);
    let partial = |output: &Operand| {
        let shape = [output.layout.size() / output.layout.shape[3], splits, output.layout.shape[3]];
        (splits > 1).then(|| temporary(on.scratch, Dtype::F32, &shape)).transpose()
    };
    let partials = [partial(&outputs[1])?, partial(&outputs[2])?];
    let backward = Backward {
        forward: problem.arguments(None, None),
        result: Lines::of(&result),
        cotangent: Lines::of(&cotangent),
        of_q: address(&outputs[0]),
        of_k: address(partials[0].as_ref().unwrap_or(&outputs[1])),
        of_v: address(partials[1].as_ref().unwrap_or(&outputs[2])),
        rows: address(&rows),
        splits,
    };
    run_passes(&problem, &cotangent, backward)?;
    let of_splits = partials.into_iter().map(|partial| Some((partial?, AxisSet::EMPTY.with(1))));
    for (terms, output) in of_splits.chain([Some(sink_terms(&rows, &inputs[0]))]).zip(&outputs[1..]) {
        if let Some((terms, axes)) = terms {
            let (sum, output) = sum_into(&terms, axes, output);
            on.fused(&sum, &[terms], &[output])?;
        }
    }
    Ok(())
}

/// Among how many blocks the heads that share keys are split. With few groups, as in GQA, a block for each tile of
/// keys would leave most of the GPU idle.
fn splits(problem: &Problem) -> usize {
    let &Problem { on, batch, heads, queries, groups, keys, .. } = problem;
    let (sharing, blocks) = (heads / groups, (batch * groups * keys.div_ceil(HOPPER_TILE)).max(1));
    let most = (2 * on.device.multiprocessors / blocks).min(sharing * queries / QUERIES_A_SPLIT);
    (1..=most.min(sharing)).rfind(|&splits| sharing.is_multiple_of(splits)).unwrap_or(1)
}

fn run_passes(problem: &Problem, cotangent: &Operand, backward: Backward) -> Result<()> {
    let ([q, k, v], dtype, splits) = (&problem.main, cotangent.dtype, backward.splits);
    if problem.fits(16, NARROW)
        && let Some([q, k, v, cotangent]) =
            problem.tensor_maps([q, k, v, cotangent].map(|operand| (operand, TILE)))
    {
        let pair: usize = problem.features.iter().map(|features| features.div_ceil(64) * TILE * 128).sum();
        let pass = |groups: Warpgroups| {
            let stages = if groups.blocks > 2 { 3 } else { 4 };
            Pass {
                module: groups.module(problem.module(File::AttentionGradientHopper)),
                held: groups.rows(),
                layers: 1,
                threads: groups.threads(),
                // Panels of 64 features, for the pairs of tiles that are held and for each stage.
                shared: (groups.consumers + stages) * pair + stages * TILE * ROW * size_of::<f32>(),
            }
        };
        // Without a mask, the dQ pass needs so few registers that there is room for a third block.
        let passes =
            [if problem.settings.masked { 2 } else { 3 }, 2].map(|blocks| pass(problem.warpgroups(blocks)));
        let arguments = BackwardWithMaps { q, k, v, cotangent, b: backward };
        return run(problem, passes.each_ref(), splits, &arguments);
    }
    let tiles =
        Tiles::backward(Hardware::of(problem.on.device), dtype, problem.features).expect("it is supported");
    let pass = Pass {
        module: tiles.module(problem.module(File::AttentionGradient), problem.is_exact()),
        held: tiles.rows,
        layers: 1 + usize::from(tiles.apart),
        threads: tiles.threads(),
        shared: tiles.shared,
    };
    run(problem, [&pass; 2], splits, &backward)
}

/// The dQ pass or the dK/dV pass.
struct Pass {
    module: Module,
    /// The queries, or keys, of a block.
    held: usize,
    /// The blocks that share those keys.
    layers: usize,
    threads: usize,
    shared: usize,
}

fn run(problem: &Problem, [dq, dkdv]: [&Pass; 2], splits: usize, arguments: &impl Argument) -> Result<()> {
    let start = |pass: &Pass, name, blocks| {
        problem.on.grid(&pass.module, name, blocks, pass.threads, pass.shared, arguments)
    };
    start(dq, c"dq_pass", [problem.bands(dq.held), 1])?;
    let lines = problem.batch * problem.groups * splits;
    start(dkdv, c"dkdv_pass", [lines * problem.keys.div_ceil(dkdv.held), dkdv.layers])
}
