//! The product of a few rows with quantized weights, which are read as they are stored.
//!
//! A vector holds sixteen words. Its first codes are multiplied, then its second ones, and so on, against
//! rows that were rearranged to match; so nothing is ever shuffled between lanes.

use unipool_ir::{Dtype, Format, Mode, Result};
use unipool_runtime::{Launch, Scratch};

use crate::convert::convert_operand;
use crate::matmul::Converter;
use crate::memory::Address;
use crate::simd::vectorized;
use crate::strided::Grid;
use crate::threads::share_ranges;

const LANES: usize = 16;
/// The columns whose scales are widened, and whose results are narrowed, at a time.
const BATCH: usize = 32;

type Lanes<T> = [T; LANES];

/// The left side, ready for the kernel.
struct Rows {
    /// For each row and each vector of words, the factors of each code of a word.
    spread: Vec<Lanes<f32>>,
    /// For each row, the sum over each group: what the biases multiply.
    group_sums: Vec<f32>,
}

impl Rows {
    fn new(x: &[f32], depth: usize, per_word: usize, group_size: usize) -> Self {
        let vectors = depth.div_ceil(LANES * per_word);
        let mut spread = vec![[0.0; LANES]; x.len() / depth * vectors * per_word];
        for (row, spread) in x.chunks(depth).zip(spread.chunks_mut(vectors * per_word)) {
            for (word, factors) in row.chunks(per_word).enumerate() {
                let places = spread[word / LANES * per_word..].iter_mut();
                places.zip(factors).for_each(|(lanes, &factor)| lanes[word % LANES] = factor);
            }
        }
        Self { spread, group_sums: x.chunks(group_size).map(|group| group.iter().sum()).collect() }
    }
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn multiply(format: Format, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    let ([x, packed, per_group @ ..], output) = (launch.inputs, &launch.outputs[0]) else {
        unreachable!("checked by shape inference")
    };
    let (height, depth, width, words) =
        (x.layout.shape[0], x.layout.shape[1], packed.layout.shape[0], packed.layout.shape[1]);
    // Codes that straddle words are first spread to the next power of two.
    let (bits, groups) = (format.bits().next_power_of_two(), depth / format.group_size());
    let (vectors, group_words) = ((depth * bits / 32).div_ceil(LANES), format.group_size() * bits / 32);
    // SAFETY: the operand is contiguous.
    let values = unsafe { convert_operand(x, Dtype::F32, scratch)?.slice(0, height * depth) };
    let (rows, dot) = (Rows::new(values, depth, 32 / bits, format.group_size()), kernel(format.mode(), bits));
    let (packed, out, dtype) = (Address::of(packed), Grid::rows(Address::of(output), width), output.dtype);
    let parts: Vec<Address> = per_group.iter().map(Address::of).collect();
    share_ranges(width.div_ceil(BATCH), BATCH * height * depth / 6, &|batches| {
        let (mut line, mut line_scales) = (vec![0u32; vectors * LANES], vec![0.0; vectors * LANES]);
        let (mut factors, mut results) =
            ([vec![0.0; BATCH * groups], vec![0.0; BATCH * groups]], vec![0.0; height * BATCH]);
        for first in batches.map(|batch| batch * BATCH) {
            let count = BATCH.min(width - first);
            for (&part, factors) in parts.iter().zip(&mut factors) {
                // SAFETY: scales and biases have a row for each column of the result.
                unsafe { widen(format.mode(), dtype, part, first * groups, &mut factors[..count * groups]) };
            }
            for column in 0..count {
                let [scales, biases] = factors.each_ref().map(|all| &all[column * groups..][..groups]);
                // SAFETY: so have the weights.
                let stored = unsafe { packed.slice::<u32>((first + column) * words, words) };
                let whole = stored.len().is_multiple_of(LANES) && bits == format.bits();
                if !whole {
                    widen_codes(stored, format.bits(), &mut line);
                }
                spread_scales(scales, group_words, &mut line_scales);
                let codes = if whole { stored } else { &line }.as_chunks().0;
                for (row, (spread, sums)) in
                    rows.spread.chunks(vectors * 32 / bits).zip(rows.group_sums.chunks(groups)).enumerate()
                {
                    results[row * BATCH + column] =
                        dot(codes, line_scales.as_chunks().0, spread, [biases, sums]);
                }
            }
            let results = Grid::rows(Address::new(results.as_ptr()), BATCH);
            // SAFETY: these columns of the result are this thread's.
            unsafe {
                Converter::new(Dtype::F32, dtype).copy(
                    results,
                    out.from(0, first, dtype.size()),
                    height,
                    count,
                )
            };
        }
        Ok(())
    })
}

/// Scales or biases as `f32`.
///
/// # Safety
/// `part` must have that many elements from `start` on.
unsafe fn widen(mode: Mode, dtype: Dtype, part: Address, start: usize, wide: &mut [f32]) {
    let count = wide.len();
    // SAFETY: the caller's promise.
    unsafe {
        if mode == Mode::Affine {
            let (from, to) = (part.step(start as isize, dtype.size()), Address::new(wide.as_mut_ptr()));
            return Converter::new(dtype, Dtype::F32).copy(
                Grid::rows(from, count),
                Grid::rows(to, count),
                1,
                count,
            );
        }
        let value = |byte: u32| {
            if mode == Mode::Nvfp4 { minifloat::<8>(byte) } else { f32::from_bits((byte << 23).max(1 << 22)) }
        };
        wide.iter_mut()
            .zip(part.slice::<u8>(start, count))
            .for_each(|(wide, &byte)| *wide = value(byte.into()));
    }
}

/// One scale for each word.
fn spread_scales(scales: &[f32], group_words: usize, spread: &mut [f32]) {
    fn each<const WORDS: usize>(scales: &[f32], spread: &mut [f32]) {
        spread
            .as_chunks_mut::<WORDS>()
            .0
            .iter_mut()
            .zip(scales)
            .for_each(|(words, &scale)| *words = [scale; WORDS]);
    }
    [each::<1>, each::<2>, each::<4>, each::<8>, each::<16>, each::<32>][group_words.ilog2() as usize](
        scales, spread,
    );
}

/// Copies a row's codes to the start of `line`, each in a field whose width is a power of two.
fn widen_codes(stored: &[u32], bits: usize, line: &mut [u32]) {
    fn each<const BITS: usize, const WIDE: usize>(stored: &[u32], line: &mut [u32]) {
        // Eight codes at a time: `BITS` bytes become `WIDE`.
        let (stored, line) = (
            bytemuck::cast_slice(stored).as_chunks::<BITS>().0,
            bytemuck::cast_slice_mut(line).as_chunks_mut::<WIDE>().0,
        );
        for (narrow, wide) in stored.iter().zip(line) {
            let codes = narrow.iter().rev().fold(0u64, |codes, &byte: &u8| codes << 8 | u64::from(byte));
            let spread = (0..8).fold(0u64, |spread, code| {
                spread | (codes >> (code * BITS) & ((1 << BITS) - 1)) << (code * WIDE)
            });
            wide.copy_from_slice(&spread.to_le_bytes()[..WIDE]);
        }
    }
    match bits {
        3 => each::<3, 4>(stored, line),
        5 => each::<5, 8>(stored, line),
        6 => each::<6, 8>(stored, line),
        _ => line[..stored.len()].copy_from_slice(stored),
    }
}

/// The value of an E2M1 or E4M3 code. Subnormal `f32` are avoided, since x86 is slow on them.
#[inline(always)]
fn minifloat<const BITS: usize>(code: u32) -> f32 {
    let (mantissa, bias, unit) = if BITS == 4 { (1, 1, 0.5) } else { (3, 7, 1.0 / 512.0) };
    let (sign, magnitude) = (code >> (BITS - 1) << 31, code & ((1 << (BITS - 1)) - 1));
    let normal = f32::from_bits((magnitude << (23 - mantissa)) + ((127 - bias) << 23));
    let value = if magnitude < 1 << mantissa { magnitude as i32 as f32 * unit } else { normal };
    f32::from_bits(if magnitude == 127 { f32::NAN } else { value }.to_bits() | sign)
}

type Dot = fn(&[Lanes<u32>], &[Lanes<f32>], &[Lanes<f32>], [&[f32]; 2]) -> f32;

fn kernel(mode: Mode, bits: usize) -> Dot {
    match (mode, bits) {
        (Mode::Affine, 1) => dot::<1, true>,
        (Mode::Affine, 2) => dot::<2, true>,
        (Mode::Affine, 4) => dot::<4, true>,
        (Mode::Affine, _) => dot::<8, true>,
        (_, 4) => dot::<4, false>,
        _ => dot::<8, false>,
    }
}

fn dot<const BITS: usize, const AFFINE: bool>(
    words: &[Lanes<u32>],
    scales: &[Lanes<f32>],
    spread: &[Lanes<f32>],
    [biases, sums]: [&[f32]; 2],
) -> f32 {
    vectorized(
        #[inline(always)]
        || {
            let mut totals = [0.0f32; LANES];
            for ((words, scales), factors) in words.iter().zip(scales).zip(spread.chunks_exact(32 / BITS)) {
                crate::simd::prefetch(words.as_ptr().wrapping_add(32 * LANES));
                for lane in 0..LANES {
                    let mut part = 0.0f32;
                    for (place, factors) in factors.iter().enumerate() {
                        let code = words[lane] >> (place * BITS) & ((1 << BITS) - 1);
                        part = factors[lane]
                            .mul_add(if AFFINE { code as i32 as f32 } else { minifloat::<BITS>(code) }, part);
                    }
                    totals[lane] = part.mul_add(scales[lane], totals[lane]);
                }
            }
            if AFFINE {
                for (biases, sums) in biases.chunks(LANES).zip(sums.chunks(LANES)) {
                    totals
                        .iter_mut()
                        .zip(biases.iter().zip(sums))
                        .for_each(|(total, (bias, &sum))| *total = bias.mul_add(sum, *total));
                }
            }
            let halves: [f32; 8] = std::array::from_fn(|lane| totals[lane] + totals[lane + 8]);
            (0..4).map(|lane| halves[lane] + halves[lane + 4]).sum()
        },
    )
}
