//! The backward pass of attention.

use unipool_codegen::temporary;
use unipool_ir::{Attention, Dtype, Layout, Result};
use unipool_runtime::Operand;

use super::tiles::Tiles;
use super::{HOPPER_TILE, NARROW, Problem, TILE, aligned, hopper, with_lines};
use crate::device::Device;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::routines::linear::tiling::Hardware;
use crate::source::File;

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
    let operands = problem.main.iter().chain([&cotangent]).map(|operand| (operand, TILE));
    let maps = problem.fits(16, NARROW).then(|| problem.tensor_maps(operands)).flatten();
    let (module, held, layers, threads, shared) = if maps.is_some() {
        // Panels of 64 features, for the two pairs of tiles that are held and for each stage.
        let pair: usize = problem.features.iter().map(|features| features.div_ceil(64) * TILE * 128).sum();
        let shared = (2 + STAGES) * pair + STAGES * TILE * ROW * size_of::<f32>();
        (problem.module(File::AttentionGradientHopper), HOPPER_TILE, 1, hopper::THREADS, shared)
    } else {
        let tiles = Tiles::backward(Hardware::of(on.device), result.dtype, problem.features)
            .expect("it is supported");
        let module = tiles.module(problem.module(File::AttentionGradient), problem.is_exact());
        (module, tiles.rows, 1 + usize::from(tiles.apart), tiles.threads(), tiles.shared)
    };
    let forward = problem.arguments(maps.unwrap_or_default(), None, None);
    // A structure with tensor maps is a multiple of their alignment long.
    let arguments = [&result, &cotangent]
        .map(Some)
        .into_iter()
        .fold(forward, with_lines)
        .words(outputs.iter().chain([&rows]).map(address))
        .words([0; 8]);
    let pass =
        |name, blocks| on.start(on.device.hand_written(&module, name)?, blocks, threads, shared, &arguments);
    pass(c"dq_pass", [problem.bands(held), 1])?;
    pass(c"dkdv_pass", [problem.batch * problem.groups * problem.keys.div_ceil(held), layers])
}
