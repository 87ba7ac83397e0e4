//! Launches on a GPU, if there is one.

use std::slice::from_ref;

use unipool_codegen::{Nowhere, schedule};
use unipool_ir::{Dtype, Expr, Fused, Kernel, Layout, Linear, Routine, Tap};
use unipool_runtime::{Launch, Memo, Operand};

use super::layers::{Shape, formats};
use super::rig::Rig;
use crate::arguments::Arguments;
use crate::device::Device;
use crate::event::Stream;
use crate::graph::Grid;
use crate::sequence::Sequence;

/// An operand of a program. Every third is misaligned, and the lines of every other have gaps between them.
fn track<'a>(rig: &'a Rig, fused: &Fused, number: usize, dtype: Dtype, per_row: bool) -> Operand<'a> {
    let mut shape = fused.shape.clone();
    let last = shape.len() - 1;
    let length = if per_row { 1 } else { shape[last] };
    shape[last] = length + number % 2 * 8;
    let mut operand = rig.uniform(dtype, &shape, usize::from(number % 3 == 2), 1.0);
    operand.layout.shape[last] = length;
    Operand { layout: operand.layout.broadcast(&fused.shape), ..operand }
}

fn loaded<'a>(rig: &'a Rig, fused: &Fused, skipped: usize) -> Vec<Operand<'a>> {
    let loads = fused.program.instructions.iter().filter(|step| matches!(step.expr, Expr::Load(_)));
    loads
        .enumerate()
        .skip(skipped)
        .map(|(number, step)| track(rig, fused, number, step.dtype, step.per_row))
        .collect()
}

fn stored<'a>(rig: &'a Rig, fused: &Fused, skipped: usize) -> Vec<Operand<'a>> {
    let stores = fused.program.stores.iter().enumerate().skip(skipped);
    stores
        .map(|(number, store)| {
            track(rig, fused, number, fused.program.instructions[store.value].dtype, store.per_row)
        })
        .collect()
}

fn outputs<'a>(rig: &'a Rig, linear: &Linear) -> Vec<Operand<'a>> {
    let of_prologue = linear.prologue.iter().flat_map(|fused| stored(rig, fused, 1));
    of_prologue.chain(linear.branches.iter().flat_map(|branch| stored(rig, &branch.epilogue, 0))).collect()
}

fn inputs<'a>(rig: &'a Rig, linear: &Linear) -> Vec<Operand<'a>> {
    let mut inputs = match &linear.prologue {
        Some(fused) => loaded(rig, fused, 0),
        None => vec![rig.uniform(linear.dtype, &[linear.rows, linear.depth], 0, 1.0)],
    };
    for matrix in 0..linear.matrices {
        let ends = linear.branches.iter().flat_map(|branch| {
            let shape = &branch.epilogue.shape;
            let taps = branch.taps.iter().filter(|tap| tap.matrix == matrix);
            taps.map(|tap| tap.first + (shape[1] - 1) * tap.steps[0] + (shape[2] - 1) * tap.steps[1] + 1)
        });
        inputs.extend(rig.weights(linear.dtype, linear.format, [ends.max().unwrap(), linear.depth]));
    }
    inputs.extend(linear.branches.iter().flat_map(|branch| loaded(rig, &branch.epilogue, branch.taps.len())));
    inputs
}

/// Runs the prologue, each product and each epilogue as a launch of its own.
fn run_apart(rig: &Rig, linear: &Linear, inputs: &[Operand], outputs: &[Operand]) {
    let own = linear.prologue_operands();
    let mut x = inputs[0].clone();
    if let Some(fused) = &linear.prologue {
        x = rig.uniform(linear.dtype, &fused.shape, 0, 1.0);
        let stored = [from_ref(&x), &outputs[own.outputs]].concat();
        rig.launch(Launch::new(&Kernel::Fused(fused.clone()), &inputs[own.inputs], &stored));
    }
    let product = |matrix| {
        let mut factors = [from_ref(&x), &inputs[linear.matrix(matrix)]].concat();
        let product = rig.uniform(linear.dtype, &[linear.rows, factors[1].layout.shape[0]], 0, 1.0);
        if linear.format.is_none() {
            factors[1].layout = factors[1].layout.pick([1, 0]);
        }
        let routine = linear.format.map_or(Routine::Matmul { tf32: false }, Routine::QuantizedMatmul);
        rig.launch(Launch::new(&Kernel::Routine(routine), &factors, from_ref(&product)));
        product
    };
    let products: Vec<_> = (0..linear.matrices).map(product).collect();
    for (branch, own) in linear.operands() {
        let tapped = |&Tap { matrix, first, steps }: &Tap| {
            let strides = [products[matrix].layout.shape[1], steps[0], steps[1]].map(|step| step as isize);
            let layout =
                Layout { shape: branch.epilogue.shape.clone(), strides: strides[..].into(), offset: first };
            Operand { layout, ..products[matrix] }
        };
        let loaded: Vec<_> =
            branch.taps.iter().map(tapped).chain(inputs[own.inputs].iter().cloned()).collect();
        rig.launch(Launch::new(&Kernel::Fused(branch.epilogue.clone()), &loaded, &outputs[own.outputs]));
    }
}

fn check(rig: &Rig, linear: &Linear) {
    let inputs = inputs(rig, linear);
    let [apart, early, late] = [(); 3].map(|()| outputs(rig, linear));
    run_apart(rig, linear, &inputs, &apart);
    rig.finish();
    let kernel = Kernel::Linear(Box::new(linear.clone()));
    rig.launch(Launch { settled: !0, ..Launch::new(&kernel, &inputs, &early) });
    rig.launch(Launch::new(&kernel, &inputs, &late));
    let rounding = linear.dtype.float_limits().unwrap().1.max(2e-6) as f32;
    for ((apart, early), late) in apart.iter().zip(&early).zip(&late) {
        let [apart, early, late] = [apart, early, late].map(|output| rig.read(output));
        assert_eq!(early, late, "{linear:?}");
        let largest = apart.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 3.0 * rounding * largest;
        assert!(
            largest > 0.0 && apart.iter().zip(&early).all(is_close),
            "{linear:?}\n{:?}\n{:?}",
            apart.first(),
            early.first()
        );
    }
}

#[test]
fn fused_products_match_their_parts() {
    let Some(rig) = Rig::new() else { return };
    let cases = [
        (Dtype::BF16, 1, 2048),
        (Dtype::F16, 1, 4224),
        (Dtype::F32, 1, 384),
        (Dtype::BF16, 3, 1152),
        (Dtype::F16, 37, 512),
    ];
    std::thread::scope(|scope| {
        for format in formats() {
            let rig = Rig::new().unwrap();
            scope.spawn(move || {
                for (dtype, rows, depth) in cases.into_iter().filter(|case| format.is_some() || case.1 <= 16)
                {
                    let shape = Shape { dtype, format, rows, depth };
                    check(&rig, &shape.attention_input([14, 2], 80, 7.0));
                    check(&rig, &shape.mixed(77));
                }
            });
        }
    });
    for format in formats().step_by(4) {
        let shape = Shape { dtype: Dtype::BF16, format, rows: 1, depth: 256 };
        check(&rig, &shape.gated(40_001));
        check(&rig, &Shape { depth: 14336, ..shape }.residual(1001));
    }
}

#[test]
fn a_replayed_launch_sees_its_new_operands() {
    let Some(rig) = Rig::new() else { return };
    let copy = Kernel::Fused(Fused::copy(&[1 << 16], Dtype::F32, Dtype::F32));
    let memo = Memo::default();
    let sources = [0, 0, 1].map(|offset| rig.uniform(Dtype::F32, &[1 << 16], offset, 1.0));
    let target = [rig.uniform(Dtype::F32, &[1 << 16], 0, 1.0)];
    for source in [0, 1, 0, 1, 2, 0, 2, 1].map(|source| &sources[source]) {
        rig.launch(Launch { memo: Some(&memo), ..Launch::new(&copy, from_ref(source), &target) });
        assert_eq!(rig.read(&target[0]), rig.read(source));
    }
}

#[test]
fn a_refused_kernel_fails_only_its_own_launch() {
    let Some(rig) = Rig::new() else { return };
    let device = Device::get().unwrap();
    let _context = device.enter();
    let fill = Fused::fill(&[2], 7u32.into());
    let mut sequence = Sequence::new(Stream::new(device).unwrap());
    // The batch repeats until it is a graph, before and after it has a kernel with too many threads.
    for refused in [None, None, None, None, Some(7), Some(7), Some(7), Some(7), Some(7), None] {
        let outputs = [(); 24].map(|()| rig.array(Dtype::U32, &[2], 0, |_| 0.0));
        rig.finish();
        for (kernel, output) in outputs.iter().enumerate() {
            if kernel % 2 == 0 {
                sequence.begin_launch();
            }
            let threads = if refused.map(|launch| 2 * launch) == Some(kernel) { 2048 } else { 32 };
            schedule(&fill, &[], from_ref(output), &device.machine, &Nowhere, &mut |dispatch| {
                let (function, arguments) =
                    (device.generated(&dispatch.variant)?, Arguments::of_dispatch(&dispatch));
                // SAFETY: these are the kernel's arguments, and no memory is ever freed.
                unsafe { sequence.push(function, Grid::new([1, 1], threads, 0)?, arguments.as_words()) }
            })
            .unwrap();
        }
        assert!(sequence.refusals().iter().map(|(launch, _)| *launch).eq(refused));
        sequence.end_batch();
        sequence.flushed().mark().unwrap().block().unwrap();
        for (kernel, output) in outputs.iter().enumerate() {
            assert_eq!(rig.read(output) == [0.0; 2], refused == Some(kernel / 2));
        }
    }
}
