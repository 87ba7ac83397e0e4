//! Attention: tiles for many queries, and a split over the keys for few.

mod gradient;
pub(crate) mod hopper;
pub(crate) mod tiles;

use unipool_codegen::temporary;
use unipool_ir::{Attention, Dtype, Format, Layout, Result};
use unipool_runtime::Operand;

pub(super) use self::gradient::{gradient, supports_gradient};
use self::tiles::Tiles;
use super::gains_from_tf32;
use super::linear::tiling::Hardware;
use crate::arguments::{self, Lines, PackMask};
use crate::device::Device;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{File, Module, element_type};

/// Without tensor cores the keys are read again for each query, of which there may be this many.
const FEW_QUERIES: usize = 4;
/// With them, the keys are split for up to this many queries.
const SOME_QUERIES: usize = 16;
const TILE: usize = 64;
const HOPPER_TILE: usize = 128;
/// The most features for kernels that hold two or more rows of them in registers.
const NARROW: usize = 128;
/// The most for kernels that hold one.
const WIDE: usize = 256;
/// The most where the warps of a block share them, as for the keys of latent attention.
const LATENT: usize = 640;

/// A block joins them, with a warp for each eight.
const MOST_SPLITS: usize = 256;
/// The dtype of a mask that has a bit for each key.
const PACKED_MASK: Dtype = Dtype::U32;

fn has_tensor_cores(device: &Device, dtype: Dtype) -> bool {
    device.capability >= 80 && dtype.is_half()
}

/// Whether tensor cores can take features in runs of `step`, up to `most`.
fn fits(device: &Device, dtype: Dtype, features: [usize; 2], step: usize, most: usize) -> bool {
    let fit = features.iter().all(|&features| features.is_multiple_of(step) && features <= most);
    has_tensor_cores(device, dtype) && fit
}

/// The features of the queries and of the result.
fn features(operands: &[(Dtype, &Layout)]) -> [usize; 2] {
    [0, operands.len() - 1].map(|place| operands[place].1.shape[3])
}

pub(super) fn supports(device: &Device, operands: &[(Dtype, &Layout)]) -> bool {
    let (dtype, q) = operands[0];
    let (queries, features) = (q.shape[2], features(operands));
    // Many wide heads that share their keys, as in sparse latent attention, are bound by arithmetic. cuBLASLt does
    // that on tensor cores, and their scores take less room than their keys.
    let sharing = q.shape[1] / operands[1].1.shape[1].max(1) * queries;
    let is_batch_of_products = dtype == Dtype::F32
        && features[0] > WIDE
        && (16..=features[0]).contains(&sharing)
        && q.shape[0] * operands[1].1.shape[1] >= device.multiprocessors;
    queries <= FEW_QUERIES && !is_batch_of_products
        || queries <= SOME_QUERIES && fits(device, dtype, features, 8, LATENT)
        || Tiles::forward(Hardware::of(device), dtype, features).is_some()
}

pub(super) fn supports_packed(device: &Device, operands: &[(Dtype, &Layout)]) -> bool {
    fits(device, operands[0].0, features(operands), 8, LATENT)
}

pub(crate) fn module(
    file: File,
    dtype: Dtype,
    [depth, width]: [usize; 2],
    mask: Option<Dtype>,
    scale: f64,
) -> Module {
    let module = Module::new(file, []).of(dtype).with("DEPTH", depth).with("WIDTH", width);
    let element =
        if mask == Some(PACKED_MASK) { "MaskWord" } else { element_type(mask.unwrap_or(Dtype::Bool)) };
    module.with("MASK", element).with("MASKED", mask.is_some()).with("POSITIVE", scale > 0.0)
}

/// Whether each line of `operand` starts at a multiple of so many elements, and 32 bits reach the next.
fn is_aligned(operand: &Operand, elements: usize) -> bool {
    let evenly =
        |(length, stride): (usize, isize)| length == 1 || stride.unsigned_abs().is_multiple_of(elements);
    address(operand).is_multiple_of((elements * operand.dtype.size()) as u64)
        && operand.layout.axes().take(3).all(evenly)
        && i32::try_from(operand.layout.strides[2]).is_ok()
}

/// The operand, or a copy whose lines can be read 16 bytes at a time.
fn aligned<'a>(on: Launcher<'a>, operand: &Operand<'a>) -> Result<Operand<'a>> {
    if is_aligned(operand, 16 / operand.dtype.size()) {
        return Ok(operand.clone());
    }
    let copy = temporary(on.scratch, operand.dtype, &operand.layout.shape)?;
    on.copy(operand, &copy).map(|()| copy)
}

struct Problem<'a> {
    on: Launcher<'a>,
    settings: &'a Attention,
    /// Queries, keys and values.
    main: [Operand<'a>; 3],
    /// The mask and the sinks.
    extras: [Option<Operand<'a>>; 2],
    /// If the keys and values are quantized: their format, and the scales and biases of each.
    packing: Option<(Format, &'a [Operand<'a>])>,
    batch: usize,
    heads: usize,
    queries: usize,
    groups: usize,
    keys: usize,
    features: [usize; 2],
}

impl<'a> Problem<'a> {
    fn new(on: Launcher<'a>, settings: &'a Attention, main: &[Operand<'a>], rest: &'a [Operand<'a>]) -> Self {
        let (&[batch, heads, queries, depth], &[_, groups, keys, width]) =
            (&main[0].layout.shape[..], &main[2].layout.shape[..])
        else {
            unreachable!("checked by shape inference")
        };
        let (main, extras) =
            ([0, 1, 2].map(|input| main[input].clone()), settings.extras(rest).map(Option::<&_>::cloned));
        Self {
            on,
            settings,
            main,
            extras,
            packing: None,
            batch,
            heads,
            queries,
            groups,
            keys,
            features: [depth, width],
        }
    }

    fn fits(&self, step: usize, most: usize) -> bool {
        fits(self.on.device, self.main[0].dtype, self.features, step, most)
    }

    /// Whether `float32` keeps all its digits on tensor cores.
    fn is_exact(&self) -> bool {
        let multiplications = (2 * self.main[0].layout.size()).saturating_mul(self.keys);
        self.main[0].dtype == Dtype::F32 && !(self.settings.tf32 && gains_from_tf32(multiplications))
    }

    fn align(&mut self) -> Result<()> {
        self.main
            .iter_mut()
            .try_for_each(|operand| aligned(self.on, operand).map(|aligned| *operand = aligned))
    }

    fn module(&self, file: File) -> Module {
        let mask = self.extras[0].as_ref().map(|mask| mask.dtype);
        module(file, self.main[0].dtype, self.features, mask, self.settings.scale.to_f64())
    }

    /// The structure that all the kernels take.
    fn arguments(&self, output: Option<&Operand>, partial: Option<&Operand>) -> arguments::Attention {
        let [q, k, v] = self.main.each_ref().map(Lines::of);
        let [before, after] =
            [self.settings.before, self.settings.after].map(|reach| reach.unwrap_or(u32::MAX) as usize);
        arguments::Attention {
            q,
            k,
            v,
            mask: self.extras[0].as_ref().map_or(Lines::NULL, Lines::of),
            sinks: self.extras[1].as_ref().map_or(0, address),
            out: output.map_or(0, address),
            partial: partial.map_or(0, address),
            heads: self.heads,
            sharing: self.heads / self.groups,
            queries: self.queries,
            keys: self.keys,
            before,
            after,
            splits: partial.map_or(1, |partial| partial.layout.shape[1]),
            scale_bits: self.settings.scale.cast(Dtype::F32).bits(),
            factors: self
                .packing
                .map(|(_, factors)| [[0, 1], [2, 3]].map(|pair| pair.map(|at| Lines::of(&factors[at])))),
        }
    }

    fn bands(&self, queries: usize) -> usize {
        self.batch * self.heads * self.queries.div_ceil(queries)
    }

    /// Runs a kernel with `units` blocks for each split of the keys, and then joins the splits.
    fn split(&self, kernel: SplitKernel, units: usize, output: &Operand) -> Result<()> {
        let SplitKernel { module, name, threads, shared, fewest_keys } = kernel;
        let (on, rows, width) = (self.on, self.bands(1), self.features[1]);
        let blocks_to_fill = on.device.machine.resident / 1024 * (threads / 128).pow(2);
        let splits = (blocks_to_fill / units).min(self.keys.div_ceil(fewest_keys)).clamp(1, MOST_SPLITS);
        let partial = (splits > 1)
            .then(|| temporary(on.scratch, Dtype::F32, &[rows, splits, width + 2]))
            .transpose()?;
        let arguments = self.arguments(Some(output), partial.as_ref());
        on.grid(&module, name, [units * splits, 1], threads, shared, &arguments)?;
        if splits > 1 {
            on.blocks(&module, c"join_splits", rows * width.div_ceil(32), 32 * splits.div_ceil(8), &arguments)
        } else {
            Ok(())
        }
    }

    fn by_rows(&self, output: &Operand) -> Result<()> {
        let fills_lanes =
            |pack: &usize| self.features.iter().all(|features| features.is_multiple_of(32 * pack));
        let pack = ([4, 2].into_iter().filter(fills_lanes))
            .find(|&pack| self.main.iter().all(|operand| is_aligned(operand, pack)));
        // Heads that share their keys also share a warp, and then a block, as long as that leaves enough blocks.
        let fewest_keys = 128;
        let spare = self.bands(1) * self.keys.div_ceil(fewest_keys) / self.on.device.multiprocessors;
        let together = (1 << (self.heads / self.groups).trailing_zeros()).min(1 << spare.max(1).ilog2());
        let in_registers = 512 / self.features[0].max(self.features[1]).next_power_of_two();
        let heads = together.min(in_registers.clamp(1, 4));
        let abreast = (together / heads).min(8);
        let module = self.module(File::AttentionRows).with("PACK", pack.unwrap_or(1));
        let module = module.with("HEADS", heads).with("ABREAST", abreast);
        let kernel = SplitKernel { module, name: c"attend_rows", threads: 256, shared: 0, fewest_keys };
        self.split(kernel, self.bands(1) / (heads * abreast), output)
    }

    fn by_groups(&self, output: &Operand) -> Result<()> {
        let (rows, mut module) =
            (self.heads / self.groups * self.queries, self.module(File::AttentionGroups));
        if let Some((format, _)) = self.packing {
            module = module.with("BITS", format.bits()).with("GROUP", format.group_size());
        }
        let team = team(self.features);
        let module = module.with("TEAM", team);
        let shared = 4 / team * rows.min(16) * (self.features[1] + 2) * size_of::<f32>();
        let kernel = SplitKernel {
            module,
            name: c"attend_groups",
            threads: 128,
            shared,
            fewest_keys: if team == 1 { 64 } else { 32 },
        };
        self.split(kernel, self.batch * self.groups * rows.div_ceil(16), output)
    }

    /// Replaces a `bool` mask with its bits, as `mask.cu` lays them out.
    fn pack_mask(&mut self) -> Result<()> {
        let Some(mask) = self.extras[0].take_if(|mask| mask.dtype == Dtype::Bool) else { return Ok(()) };
        let own = |axis: usize| if mask.layout.strides[axis] == 0 { 1 } else { mask.layout.shape[axis] };
        // The last tile may start at the last key, and reads one more word than it has.
        let pitch = 2 + (self.keys + HOPPER_TILE).div_ceil(32) + 1;
        let mut packed = temporary(self.on.scratch, PACKED_MASK, &[own(0), own(1), own(2), pitch])?;
        let rows = packed.layout.size() / pitch;
        let arguments = PackMask {
            mask: address(&mask),
            strides: Lines::of(&mask).strides,
            out: address(&packed),
            heads: own(1),
            queries: own(2),
            keys: self.keys,
            rows,
            pitch,
        };
        self.on.threads(&Module::new(File::AttentionMask, []), c"pack_mask", 32 * rows, &arguments)?;
        (0..3).filter(|&axis| own(axis) == 1).for_each(|axis| packed.layout.strides[axis] = 0);
        self.extras[0] = Some(packed);
        Ok(())
    }

    fn by_tiles(mut self, output: &Operand) -> Result<()> {
        let on = self.on;
        self.pack_mask()?;
        if self.on_hopper(output)? {
            return Ok(());
        }
        if self.features.iter().any(|features| !features.is_multiple_of(16)) {
            // Features that are zero change nothing.
            self.features = self.features.map(|features| features.next_multiple_of(16));
            self.main
                .iter_mut()
                .try_for_each(|operand| on.padded(operand, 16).map(|padded| *operand = padded))?;
            let wide = temporary(
                on.scratch,
                output.dtype,
                &[self.batch, self.queries, self.heads, self.features[1]],
            )?;
            self.by_tiles(&wide)?;
            return on.copy(
                &Operand { layout: Layout { shape: output.layout.shape.clone(), ..wide.layout }, ..wide },
                output,
            );
        }
        self.align()?;
        if self.on_hopper_in_tf32(output)? {
            return Ok(());
        }
        let tiles =
            Tiles::forward(Hardware::of(on.device), output.dtype, self.features).expect("it is supported");
        let module = tiles.module(self.module(File::AttentionTiles), self.is_exact());
        let arguments = self.arguments(Some(output), None);
        on.grid(
            &module,
            c"attend_tiles",
            [self.bands(tiles.rows), 1],
            tiles.threads(),
            tiles.shared,
            &arguments,
        )
    }
}

/// The warps that share the features of a key, so that each has registers for its part.
pub(crate) fn team([depth, width]: [usize; 2]) -> usize {
    depth.max(width).div_ceil(NARROW).next_power_of_two().min(4)
}

struct SplitKernel {
    module: Module,
    name: &'static std::ffi::CStr,
    threads: usize,
    shared: usize,
    /// The fewest keys that are worth a block of their own.
    fewest_keys: usize,
}

pub(super) fn attend(on: Launcher, settings: &Attention, inputs: &[Operand], output: &Operand) -> Result<()> {
    let mut problem = Problem::new(on, settings, inputs, &inputs[3..]);
    if problem.features.iter().any(|&features| features > WIDE) {
        problem.align()?;
    }
    let in_packs = problem.fits(8, LATENT) && problem.main.iter().all(|operand| is_aligned(operand, 8));
    // Only splitting the keys fills the GPU where there are few tiles of queries.
    let is_sparse =
        problem.keys >= 16 * problem.queries && problem.bands(TILE) < on.device.machine.resident / 4096;
    if in_packs && (problem.queries <= SOME_QUERIES || is_sparse) {
        problem.by_groups(output)
    } else if problem.queries <= FEW_QUERIES || problem.queries <= SOME_QUERIES && is_sparse {
        problem.by_rows(output)
    } else {
        problem.by_tiles(output)
    }
}

pub(super) fn attend_packed(
    on: Launcher,
    settings: &Attention,
    format: Format,
    inputs: &[Operand],
    output: &Operand,
) -> Result<()> {
    let (inputs, factors) = inputs.split_at(inputs.len() - 4);
    let mut problem = Problem::new(on, settings, inputs, &inputs[3..]);
    problem.features[1] = output.layout.shape[3];
    problem.packing = Some((format, factors));
    for (operand, elements) in problem.main.iter_mut().zip([8, 2, 2]) {
        if !is_aligned(operand, elements) {
            *operand = aligned(on, operand)?;
        }
    }
    problem.by_groups(output)
}
