//! The kernels of a decoder layer, against their prologues, products and epilogues as kernels of their own.

use unipool_ir::{
    AxisSet, BinaryOp, Branch, Dtype, Expr, Format, Fused, Kernel, Layout, Linear, Mode, ProgramBuilder,
    ReduceOp, Routine, Scalar, Spec, Tap, UnaryOp,
};
use unipool_runtime::Operand;

use super::harness::{Buffers, open, values};
use crate::device::Device;
use crate::profile::Profile;
use crate::routines::linear::supports;

/// `x` is a weight times a sum less its greatest element. The sum, and the total of that difference, are stored too.
fn prologue(shape: &[usize], dtype: Dtype) -> Fused {
    let mut builder = ProgramBuilder::default();
    let [a, b, weight] = [0, 1, 2].map(|input| builder.load(input, dtype, input == 1));
    let sum = builder.push(Expr::Binary(BinaryOp::Add, a, b), dtype);
    let (mut x, mut total) = (sum, sum);
    for op in [ReduceOp::Max, ReduceOp::Sum] {
        let wide = builder.cast(x, Dtype::F32);
        total = builder.push(Expr::Reduce(op, wide), Dtype::F32);
        let narrow = builder.cast(total, dtype);
        x = if op == ReduceOp::Max {
            builder.push(Expr::Binary(BinaryOp::Subtract, x, narrow), dtype)
        } else {
            x
        };
    }
    let x = builder.push(Expr::Binary(BinaryOp::Multiply, x, weight), dtype);
    [(x, false), (sum, false), (total, true)]
        .into_iter()
        .for_each(|(value, per_row)| builder.store(value, per_row));
    builder.finish(shape, AxisSet::EMPTY.with(1))
}

/// One tap is stored as it is. Two are mixed with an input and a constant, and give two results.
fn epilogue(shape: &[usize], dtype: Dtype, taps: usize, constant: f64) -> Fused {
    if taps == 1 {
        return Fused::copy(shape, dtype, dtype);
    }
    let mut builder = ProgramBuilder::default();
    let [a, b, other] = [0, 1, 2].map(|input| builder.load(input, dtype, false));
    let constant = builder.constant(Scalar::from_f64(constant, dtype));
    let cosine = builder.push(Expr::Unary(UnaryOp::Cos, other), dtype);
    for (first, second, factor) in [(a, b, cosine), (b, a, constant)] {
        let scaled = builder.push(Expr::Binary(BinaryOp::Multiply, second, factor), dtype);
        let mixed = builder.push(Expr::Binary(BinaryOp::Subtract, first, scaled), dtype);
        builder.store(mixed, false);
    }
    builder.finish(shape, AxisSet::EMPTY)
}

fn viewed<'a>(operand: &Operand<'a>, shape: &[usize], strides: &[usize], first: usize) -> Operand<'a> {
    let strides = strides.iter().map(|&stride| stride as isize).collect();
    Operand {
        layout: Layout { shape: shape.into(), strides, offset: operand.layout.offset + first },
        ..*operand
    }
}

/// The values are multiples of powers of two, so their sums are exact in any order.
fn check_layer(
    device: &'static Device,
    dtype: Dtype,
    format: Option<Format>,
    [rows, depth, heads, half]: [usize; 4],
    staged: bool,
) {
    let buffers = Buffers::in_a_slab(device);
    let small = |shape: &[usize]| buffers.small(shape, dtype);
    let blank = |shape: &[usize], dtype| buffers.filled(&Spec::new(shape, dtype), |_| 7.0);
    let (mut inputs, mut outputs, mut wanted) = (vec![small(&[rows, depth])], Vec::new(), Vec::new());
    let mut x = inputs[0].clone();
    let prologue = staged.then(|| prologue(&[rows, depth], dtype));
    if let Some(prologue) = &prologue {
        inputs.push(viewed(&small(&[rows]), &[rows, depth], &[1, 0], 0));
        inputs.push(viewed(&small(&[2 * depth]), &[rows, depth], &[0, 2], 1));
        let stored = || {
            vec![
                blank(&[rows, depth], dtype),
                viewed(&blank(&[rows], Dtype::F32), &[rows, depth], &[1, 0], 0),
            ]
        };
        (x, outputs, wanted) = (blank(&[rows, depth], dtype), stored(), stored());
        buffers
            .run(&Kernel::Fused(prologue.clone()), &inputs, &[&[x.clone()], &wanted[..]].concat())
            .unwrap();
    }

    let lines = 2 * heads * half;
    let products = [(); 3].map(|()| {
        let product = [blank(&[rows, lines], dtype)];
        let (routine, parts) = match format {
            None => (
                Routine::Matmul { tf32: false },
                vec![viewed(&small(&[lines, depth + 8]), &[lines, depth], &[depth + 8, 1], 0)],
            ),
            Some(format) => {
                (Routine::QuantizedMatmul(format), buffers.quantized(format, &[lines], depth, dtype))
            }
        };
        let mut operands = [std::slice::from_ref(&x), &parts].concat();
        if format.is_none() {
            operands[1].layout = operands[1].layout.pick([1, 0]);
        }
        buffers.run(&Kernel::Routine(routine), &operands, &product).unwrap();
        inputs.extend(parts);
        product
    });

    // The halves of each head, neighbours, a whole matrix, and two matrices.
    let kinds: [(&[(usize, usize)], _, _); 4] = [
        (&[(0, 0), (0, half)], [2 * half, 1], [heads, half]),
        (&[(1, 0), (1, 1)], [2 * half, 2], [heads, half]),
        (&[(2, 0)], [2 * half, 1], [heads, 2 * half]),
        (&[(2, 1), (0, 0)], [0, 1], [1, lines - 1]),
    ];
    let branches = kinds.into_iter().enumerate().map(|(index, (taps, steps, [outer, inner]))| {
        let shape = [rows, outer, inner];
        let taps: Vec<_> = taps.iter().map(|&(matrix, first)| Tap { matrix, first, steps }).collect();
        let product =
            |tap: &Tap| viewed(&products[tap.matrix][0], &shape, &[lines, steps[0], steps[1]], tap.first);
        let others = (1..taps.len()).map(|_| viewed(&small(&[rows, inner]), &shape, &[inner, 0, 1], 0));
        let loaded: Vec<_> = taps.iter().map(product).chain(others).collect();
        // As in a cache, with both results side by side in each head.
        let [got, expected] = [(); 2].map(|()| {
            let cache = blank(&[outer, rows + 1, 2, inner], dtype);
            let strides = [2 * inner, (rows + 1) * 2 * inner, 1];
            let stores = (0..taps.len()).map(|store| viewed(&cache, &shape, &strides, (2 + store) * inner));
            (stores.collect::<Vec<_>>(), cache)
        });
        let epilogue = epilogue(&shape, dtype, taps.len(), index as f64 + 0.5);
        buffers.run(&Kernel::Fused(epilogue.clone()), &loaded, &expected.0).unwrap();
        inputs.extend_from_slice(&loaded[taps.len()..]);
        ((Branch { taps: taps.into(), epilogue }, got.0), (got.1, expected.1))
    });
    let ((branches, stores), (caches, wanted_caches)): ((_, Vec<_>), (Vec<_>, Vec<_>)) = branches.unzip();
    let linear = Linear { rows, depth, dtype, format, prologue, matrices: 3, branches };
    let all_outputs = [outputs.clone(), stores.concat()].concat();
    let layouts: Vec<_> =
        inputs.iter().chain(&all_outputs).map(|operand| (operand.dtype, &operand.layout)).collect();
    assert!(supports(device, &linear, &layouts), "{linear:?}");
    buffers.run(&Kernel::Linear(Box::new(linear)), &inputs, &all_outputs).unwrap();
    for (index, (got, wanted)) in
        outputs.iter().chain(&caches).zip(wanted.iter().chain(&wanted_caches)).enumerate()
    {
        let fault = values(got).iter().zip(values(wanted)).position(|(got, wanted)| *got != wanted);
        assert_eq!(fault, None, "result {index} of {rows}×{depth} {dtype} {format:?}");
    }
}

#[test]
fn layers_match_their_parts() {
    let Some(full) = open(|profile| profile) else { return };
    let plain = open(Profile::plain).unwrap();
    let format = |mode, size, bits| Some(Format::new(mode, size, bits).unwrap());
    check_layer(full, Dtype::BF16, None, [1, 1096, 3, 23], true);
    check_layer(plain, Dtype::F32, None, [7, 37, 2, 5], false);
    check_layer(plain, Dtype::F16, None, [5, 1536, 1, 3], true);
    check_layer(full, Dtype::BF16, format(Mode::Affine, None, None), [1, 2048, 4, 32], true);
    check_layer(full, Dtype::F32, format(Mode::Affine, Some(32), Some(3)), [2, 96, 3, 7], false);
    check_layer(full, Dtype::F16, format(Mode::Nvfp4, None, None), [3, 48, 2, 9], true);
    check_layer(plain, Dtype::BF16, format(Mode::Mxfp8, None, None), [1, 64, 2, 9], false);

    // Other sizes and constants are only other arguments.
    let compiled = || full.pipelines.compiled.keys().iter().filter(|key| key.bindings().len() > 12).count();
    let before = compiled();
    check_layer(full, Dtype::BF16, None, [1, 1200, 5, 8], true);
    assert_eq!(compiled(), before);
    full.pipelines.compiled.keys().iter().for_each(super::check);
}
