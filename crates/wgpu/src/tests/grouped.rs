//! Grouped GEMM against one product for each pair, on values whose sums are exact in any order.

use unipool_ir::{Dtype, ErrorKind, Format, Kernel, Layout, Mode, Routine, Spec};
use unipool_runtime::Operand;

use super::harness::{Buffers, open, values};
use crate::device::Device;
use crate::profile::Profile;
use crate::routines::supports;

const EXPERTS: usize = 5;
const TOKENS: usize = 4;

/// One matrix of a stack.
fn matrix<'a>(stack: &Operand<'a>, index: usize) -> Operand<'a> {
    let offset = stack.layout.offset + index * stack.layout.strides[0] as usize;
    Operand { layout: Layout { offset, ..stack.layout.pick(1..3) }, ..*stack }
}

/// The first and the fourth expert are empty, the second has several tiles, and the last one pair.
fn check_experts(
    device: &'static Device,
    dtype: Dtype,
    format: Option<Format>,
    [m, n, k]: [usize; 3],
    turned: bool,
) {
    let buffers = Buffers::in_a_slab(device);
    let x = buffers.small(&[TOKENS, m, k], dtype);
    let (gathered, single, weights) = if let Some(format) = format {
        let weights = buffers.quantized(format, &[EXPERTS, n], k, dtype);
        (Routine::GatherQuantizedMatmul(format), Routine::QuantizedMatmul(format), weights)
    } else {
        let mut stack = buffers.small(&if turned { [EXPERTS, n, k] } else { [EXPERTS, k, n] }, dtype);
        stack.layout = stack.layout.pick(if turned { [0, 2, 1] } else { [0, 1, 2] });
        (Routine::GatherMatmul { tf32: false }, Routine::Matmul { tf32: false }, vec![stack])
    };
    let product = |pair: usize| {
        let mut inputs = vec![matrix(&x, pair % TOKENS)];
        inputs.extend(weights.iter().map(|part| matrix(part, pair / TOKENS)));
        let output = [buffers.small(&[m, n], dtype)];
        buffers.run(&Kernel::Routine(single.clone()), &inputs, &output).unwrap();
        values(&output[0])
    };
    let products: Vec<_> = (0..EXPERTS * TOKENS).map(product).collect();

    let pairs = 200;
    let expert = |pair: usize| if pair == 77 { 4 } else { 1 + usize::from(pair % 7 == 3) };
    let indices = |value: &dyn Fn(usize) -> usize| {
        buffers.filled(&Spec::new(&[pairs], Dtype::U32), |pair| value(pair) as f64)
    };
    let output = [buffers.small(&[pairs, m, n], dtype)];
    let run = |right: Operand| {
        let indices = [indices(&|pair| pair / 3 % TOKENS), right];
        let [second, third] =
            if format.is_some() { [&indices[..], &weights] } else { [&weights, &indices[..]] };
        let inputs = [std::slice::from_ref(&x), second, third].concat();
        let layouts: Vec<_> =
            inputs.iter().chain(&output).map(|operand| (operand.dtype, &operand.layout)).collect();
        assert!(supports(device, &gathered, &layouts));
        buffers.run(&Kernel::Routine(gathered.clone()), &inputs, &output)
    };
    run(indices(&expert)).unwrap();
    for (pair, got) in values(&output[0]).chunks(m * n).enumerate() {
        assert_eq!(
            got,
            products[expert(pair) * TOKENS + pair / 3 % TOKENS],
            "pair {pair} of {dtype} {format:?}"
        );
    }
    assert_eq!(run(indices(&|pair| pair % (EXPERTS + 1))).unwrap_err().kind(), ErrorKind::Index);
}

#[test]
fn groups_match_single_products() {
    let Some(full) = open(|profile| profile) else { return };
    let plain = open(Profile::plain).unwrap();
    let format = |mode, size, bits| Some(Format::new(mode, size, bits).unwrap());
    check_experts(full, Dtype::F16, None, [1, 70, 520], true);
    check_experts(plain, Dtype::F32, None, [3, 9, 37], false);
    check_experts(full, Dtype::BF16, format(Mode::Affine, None, None), [1, 68, 128], true);
    check_experts(plain, Dtype::F32, format(Mode::Affine, Some(32), Some(5)), [2, 7, 96], true);
    check_experts(full, Dtype::F16, format(Mode::Nvfp4, None, None), [1, 7, 48], true);
    check_experts(full, Dtype::F32, format(Mode::Mxfp8, None, None), [1, 7, 64], true);
    full.pipelines.compiled.keys().iter().for_each(super::check);
}
