//! Attention: tensor cores for many queries, and a split over the keys for few.

use unipool_codegen::temporary;
use unipool_ir::{Attention, Dtype, Layout, Result};
use unipool_runtime::Operand;

use crate::device::Device;
use crate::memory::address;
use crate::queue::{Arguments, Launcher};
use crate::source::{File, Module, element_type};

/// Up to this many queries, reading the keys once for each costs less than filling a tile.
const FEW_QUERIES: usize = 4;
const TILE: usize = 64;
const ROW_THREADS: usize = 256;
/// The fewest keys that are worth a block of their own.
const KEYS_A_SPLIT: usize = 128;

fn fits_tiles(device: &Device, dtype: Dtype, q: &Layout, v: &Layout) -> bool {
    let fits = |features: usize| features.is_multiple_of(16) && features <= 128;
    device.capability >= 80 && dtype.is_half() && fits(q.shape[3]) && fits(v.shape[3])
}

pub(super) fn supports(device: &Device, operands: &[(Dtype, &Layout)]) -> bool {
    let ((dtype, q), (_, v)) = (operands[0], operands[2]);
    q.shape[2] <= FEW_QUERIES || fits_tiles(device, dtype, q, v)
}

pub(crate) fn module(file: File, dtype: Dtype, [depth, width]: [usize; 2], mask: Option<Dtype>) -> Module {
    let module = Module::new(file, []).of(dtype).with("DEPTH", depth).with("WIDTH", width);
    module.with("MASK", element_type(mask.unwrap_or(Dtype::Bool))).with("MASKED", u8::from(mask.is_some()))
}

/// Whether each line of `operand` starts at a multiple of so many elements.
fn is_aligned(operand: &Operand, elements: usize) -> bool {
    let evenly =
        |(length, stride): (usize, isize)| length == 1 || stride.unsigned_abs().is_multiple_of(elements);
    address(operand).is_multiple_of((elements * operand.dtype.size()) as u64)
        && operand.layout.axes().take(3).all(evenly)
}

pub(super) fn attend(on: Launcher, settings: &Attention, inputs: &[Operand], output: &Operand) -> Result<()> {
    let (mut main, [mask, sinks]) =
        ([0, 1, 2].map(|input| inputs[input].clone()), settings.extras(&inputs[3..]));
    let (q, v, dtype) = (&inputs[0].layout.shape, &inputs[2].layout.shape, output.dtype);
    let (heads, queries, keys, features) = (q[1], q[2], v[2], [q[3], v[3]]);
    let (tiled, rows) = (queries > FEW_QUERIES, q[0] * heads * queries);
    for operand in main.iter_mut().filter(|operand| tiled && !is_aligned(operand, 8)) {
        let aligned = temporary(on.scratch, dtype, &operand.layout.shape)?;
        on.copy(operand, &aligned)?;
        *operand = aligned;
    }
    let blocks_at_once = on.stream.device.machine.resident / ROW_THREADS;
    let splits =
        if tiled { 1 } else { (blocks_at_once / 2).div_ceil(rows).min(keys.div_ceil(KEYS_A_SPLIT)).min(64) };
    let partial = (splits > 1)
        .then(|| temporary(on.scratch, Dtype::F32, &[rows, splits, features[1] + 2]))
        .transpose()?;
    let lines = |arguments: Arguments, operand: Option<&Operand>| {
        arguments
            .arrays([operand])
            .words((0..4).map(|axis| operand.map_or(0, |operand| operand.layout.strides[axis] as u64)))
    };
    let reach = [settings.before, settings.after].map(|reach| reach.unwrap_or(u32::MAX) as usize);
    let arguments = main
        .iter()
        .map(Some)
        .chain([mask])
        .fold(Arguments::default(), lines)
        .arrays([sinks, Some(output), partial.as_ref()])
        .sizes([heads, heads / v[1], queries, keys, reach[0], reach[1], splits])
        .words([settings.scale.cast(Dtype::F32).bits()]);
    let module = |file| module(file, dtype, features, mask.map(|mask| mask.dtype));
    if tiled {
        return on.blocks(
            &module(File::AttentionTiles),
            c"attend_tiles",
            q[0] * heads * queries.div_ceil(TILE),
            128,
            &arguments,
        );
    }
    let fills_lanes = |pack: &usize| features.iter().all(|features| features.is_multiple_of(32 * pack));
    let pack = [4, 2]
        .into_iter()
        .filter(fills_lanes)
        .find(|&pack| main.iter().all(|operand| is_aligned(operand, pack)));
    let module = module(File::AttentionRows).with("PACK", pack.unwrap_or(1));
    on.blocks(&module, c"attend_rows", rows * splits, ROW_THREADS, &arguments)?;
    if splits > 1 { on.blocks(&module, c"join_splits", rows, features[1], &arguments) } else { Ok(()) }
}
