//! A small program for each family of kernels, at odd sizes that reach the paths of large arrays.

use unipool::fast::{self, AttentionOptions, Frequencies, Mask, Rope};
use unipool::ops::{self, ConvOptions, Index, ScanOrder, Update};
use unipool::quantized::{self, Format, Mode};
use unipool::transforms::vjp;
use unipool::{Array, Device, Dtype, Result, fft, random, s};

pub(super) struct Case {
    pub(super) family: &'static str,
    pub(super) dtypes: &'static [Dtype],
    shapes: &'static [&'static [usize]],
    pub(super) run: fn(&[Array]) -> Result<Vec<Array>>,
}

impl Case {
    /// The same normal numbers at every run.
    pub(super) fn inputs(&self, dtype: Dtype) -> Result<Vec<Array>> {
        let draw = |(shape, seed): (&&[usize], u64)| random::normal(shape, dtype, Some(&random::key(seed)?));
        self.shapes.iter().zip(0..).map(draw).collect()
    }
}

const FLOATS: &[Dtype] = &[Dtype::F32, Dtype::F16, Dtype::BF16];
const WIDE_AND_NARROW: &[Dtype] = &[Dtype::F32, Dtype::BF16];
const WIDE: &[Dtype] = &[Dtype::F32];

macro_rules! cases {
    ($($family:literal, $dtypes:ident, [$($shape:expr),*], $run:expr;)*) => {
        pub(super) const CASES: &[Case] = &[$(Case { family: $family, dtypes: $dtypes, shapes: &[$(&$shape),*], run: $run }),*];
    };
}

cases! {
    "elementwise", FLOATS, [[301, 517], [517]], elementwise;
    "integers", WIDE, [[70_001]], integers;
    "copies", WIDE_AND_NARROW, [[67, 130, 9]], copies;
    "horizontal fusion", WIDE_AND_NARROW, [[40, 520]], horizontal;
    "reductions", WIDE_AND_NARROW, [[1031, 259]], reductions;
    "norms and rotations", WIDE_AND_NARROW, [[2, 3, 17, 128], [128]], norms;
    "GEMV", FLOATS, [[1, 1024], [515, 1024]], product;
    "skinny GEMM", WIDE_AND_NARROW, [[7, 1024], [515, 1024]], product;
    "GEMM", FLOATS, [[2, 259, 200], [131, 200]], product;
    "quantized GEMV", WIDE_AND_NARROW, [[1, 1024], [520, 1024]], quantized_product;
    "quantized GEMM", WIDE_AND_NARROW, [[40, 512], [264, 512]], quantized_product;
    "grouped GEMM", WIDE_AND_NARROW, [[90, 1, 256], [5, 136, 256]], experts;
    "attention, decoding", FLOATS, [[2, 8, 1, 64], [2, 2, 700, 64], [2, 2, 700, 64]], attention;
    "attention, prompts", WIDE_AND_NARROW, [[1, 4, 150, 64], [1, 2, 170, 64], [1, 2, 170, 64]], attention;
    "convolutions", WIDE_AND_NARROW, [[2, 21, 19, 12], [20, 3, 3, 12]], convolutions;
    "indexing", WIDE, [[500, 33]], indexing;
    "scans", WIDE, [[3, 20_011]], scans;
    "sorts", WIDE_AND_NARROW, [[3, 5003]], sorts;
    "random numbers", WIDE, [], random_numbers;
    "Fourier transforms", WIDE, [[5, 360]], |x| Ok(vec![fft::rfft(&x[0], None, -1, fft::Scaling::default())?]);
}

fn elementwise(x: &[Array]) -> Result<Vec<Array>> {
    let mish = ops::multiply(&x[0], ops::tanh(ops::logaddexp(&x[0], 0)?)?)?;
    let waves = ops::add(ops::sin(&x[0])?, ops::erf(&x[1])?)?;
    Ok(vec![mish, ops::select(ops::less(&x[0], &x[1])?, waves, ops::sqrt(ops::abs(&x[0])?)?)?])
}

fn integers(x: &[Array]) -> Result<Vec<Array>> {
    let whole = ops::astype(ops::multiply(&x[0], 1024)?, Dtype::I32)?;
    let mixed = ops::bitwise_xor(ops::floor_divide(&whole, 7)?, ops::left_shift(&whole, 3)?)?;
    Ok(vec![ops::astype(&mixed, Dtype::U8)?, ops::sum(&mixed, .., false)?])
}

fn copies(x: &[Array]) -> Result<Vec<Array>> {
    let turned = ops::contiguous(&ops::transpose(&x[0], [1, 2, 0])?, false)?;
    Ok(vec![turned, ops::concatenate(&[x[0].clone(), ops::flip(&x[0], 1)?], -1)?])
}

/// Many small kernels of one form, as in an optimizer's step.
fn horizontal(x: &[Array]) -> Result<Vec<Array>> {
    let mut results = Vec::new();
    for row in 0..40 {
        let part = x[0].index(s![row, ..500 - 3 * row])?;
        results.extend([part.multiply(row + 1)?.tanh()?, part.square()?.sum(.., false)?]);
    }
    Ok(results)
}

fn reductions(x: &[Array]) -> Result<Vec<Array>> {
    let x = &x[0];
    let all = ops::mean(&ops::abs(x)?, .., false)?;
    Ok(vec![all, ops::sum(x, 0, false)?, ops::argmax(x, Some(1), false)?, ops::softmax(x, -1)?])
}

fn norms(x: &[Array]) -> Result<Vec<Array>> {
    let rope = Rope { dims: 128, traditional: false, frequencies: Frequencies::Base(1e4), scale: 1.0 };
    let layer = fast::layer_norm(&x[0], Some(&x[1]), Some(&x[1]), 1e-5)?;
    Ok(vec![layer, fast::rope(&fast::rms_norm(&x[0], Some(&x[1]), 1e-5)?, rope, 3)?])
}

fn product(x: &[Array]) -> Result<Vec<Array>> {
    Ok(vec![ops::matmul(&x[0], &ops::matrix_transpose(&x[1])?)?])
}

/// On the CPU, so that both sides have the same codes.
fn packed(weights: &Array, mode: Mode, bits: usize) -> Result<quantized::Quantized> {
    Device::Cpu.run(|| quantized::quantize(weights, Format::new(mode, None, Some(bits))?, None))
}

fn quantized_product(x: &[Array]) -> Result<Vec<Array>> {
    let product = |(mode, bits)| quantized::quantized_matmul(&x[0], &packed(&x[1], mode, bits)?, true);
    [(Mode::Affine, 4), (Mode::Affine, 8), (Mode::Mxfp4, 4)].into_iter().map(product).collect()
}

/// `count` indices below `length`, in no order.
fn indices(count: usize, length: usize) -> Result<Array> {
    let values: Vec<u32> = (0..count).map(|place| (place * place % 1009 % length) as u32).collect();
    Array::from_slice(&values, &[count])
}

fn experts(x: &[Array]) -> Result<Vec<Array>> {
    let chosen = indices(x[0].shape()[0], x[1].shape()[0])?;
    let plain = ops::gather_mm(&x[0], &ops::matrix_transpose(&x[1])?, None, Some(&chosen))?;
    Ok(vec![
        plain,
        quantized::gather_qmm(&x[0], &packed(&x[1], Mode::Affine, 4)?, None, Some(&chosen), true)?,
    ])
}

fn attention(x: &[Array]) -> Result<Vec<Array>> {
    let options = AttentionOptions { mask: Mask::Causal, ..AttentionOptions::default() };
    Ok(vec![fast::scaled_dot_product_attention(&x[0], &x[1], &x[2], 0.125, options)?])
}

fn convolutions(x: &[Array]) -> Result<Vec<Array>> {
    let options = ConvOptions { stride: &[2], padding: &[1], ..ConvOptions::default() };
    let convolve = |x: &Vec<Array>| ops::conv(&x[0], &x[1], options);
    let result = convolve(&x.to_vec())?;
    Ok([vjp(convolve, &x.to_vec(), &result)?.1, vec![result]].concat())
}

fn indexing(x: &[Array]) -> Result<Vec<Array>> {
    let chosen = indices(3000, x[0].shape()[0])?;
    let rows = ops::take(&x[0], &chosen, Some(0))?;
    Ok(vec![ops::update(&x[0], &[Index::Array(chosen)], &rows, Update::Add)?, rows])
}

fn scans(x: &[Array]) -> Result<Vec<Array>> {
    let backward = ScanOrder { reverse: true, inclusive: true };
    Ok(vec![ops::cumsum(&x[0], Some(1), ScanOrder::default())?, ops::cummax(&x[0], Some(0), backward)?])
}

fn sorts(x: &[Array]) -> Result<Vec<Array>> {
    Ok(vec![ops::argsort(&x[0], Some(1))?, ops::sort(&ops::topk(&x[0], 9, Some(1))?, Some(1))?])
}

fn random_numbers(_: &[Array]) -> Result<Vec<Array>> {
    let key = random::key(7)?;
    Ok(vec![random::bits(&[10_001], Some(&key))?, random::normal(&[10_001], Dtype::F32, Some(&key))?])
}
