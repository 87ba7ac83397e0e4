//! The backward pass of attention.

use unipool_codegen::temporary;
use unipool_ir::{Attention, Dtype, Layout, Result};
use unipool_runtime::Operand;

use super::tiles::Tiles;
use super::{HOPPER_TILE, NARROW, Problem, TILE, aligned, hopper};
use crate::arguments::{Argument, Backward, BackwardWithMaps, Lines};
use crate::device::Device;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::routines::linear::tiling::Hardware;
use crate::source::{File, Module};

/// The tiles on their way to Hopper's kernels, and the floats that one pass leaves of a query for the other.
const STAGES: usize = 4;
const ROW: usize = 4;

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
    let backward = Backward {
        forward: problem.arguments(None, None),
        result: Lines::of(&result),
        cotangent: Lines::of(&cotangent),
        of_q: address(&outputs[0]),
        of_k: address(&outputs[1]),
        of_v: address(&outputs[2]),
        rows: address(&rows),
    };
    let [q, k, v] = &problem.main;
    if problem.fits(16, NARROW)
        && let Some([q, k, v, cotangent]) =
            problem.tensor_maps([q, k, v, &cotangent].map(|operand| (operand, TILE)))
    {
        // Panels of 64 features, for the two pairs of tiles that are held and for each stage.
        let pair: usize = problem.features.iter().map(|features| features.div_ceil(64) * TILE * 128).sum();
        let passes = Passes {
            module: problem.module(File::AttentionGradientHopper),
            held: HOPPER_TILE,
            layers: 1,
            threads: hopper::THREADS,
            shared: (2 + STAGES) * pair + STAGES * TILE * ROW * size_of::<f32>(),
        };
        return passes.run(&problem, &BackwardWithMaps { q, k, v, cotangent, b: backward });
    }
    let tiles =
        Tiles::backward(Hardware::of(on.device), result.dtype, problem.features).expect("it is supported");
    let passes = Passes {
        module: tiles.module(problem.module(File::AttentionGradient), problem.is_exact()),
        held: tiles.rows,
        layers: 1 + usize::from(tiles.apart),
        threads: tiles.threads(),
        shared: tiles.shared,
    };
    passes.run(&problem, &backward)
}

/// The dQ pass and the dK/dV pass.
struct Passes {
    module: Module,
    /// The queries, or keys, of a block.
    held: usize,
    /// The blocks that share those keys.
    layers: usize,
    threads: usize,
    shared: usize,
}

impl Passes {
    fn run(&self, problem: &Problem, arguments: &impl Argument) -> Result<()> {
        let pass =
            |name, blocks| problem.on.grid(&self.module, name, blocks, self.threads, self.shared, arguments);
        pass(c"dq_pass", [problem.bands(self.held), 1])?;
        pass(c"dkdv_pass", [problem.batch * problem.groups * problem.keys.div_ceil(self.held), self.layers])
    }
}
