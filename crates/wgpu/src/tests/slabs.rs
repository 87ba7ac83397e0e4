//! Operands that share their memory, and views as indices.

use unipool_ir::{
    AxisSet, BinaryOp, Dtype, Expr, Format, Fused, Kernel, Layout, Mode, ProgramBuilder, Routine, Spec,
};
use unipool_runtime::Operand;

use super::harness::{Buffers, open, values};
use crate::queue::Recorder;

#[test]
fn only_overlapping_parts_of_a_slab_are_ordered_and_sharing_compiles_nothing() {
    let Some(device) = open(|profile| profile) else { return };
    let spec = Spec::new(&[101], Dtype::BF16);
    let copy = Fused::copy(&spec.shape, spec.dtype, spec.dtype);
    for buffers in [Buffers::new(device), Buffers::in_a_slab(device)] {
        let parts = [1.0, 2.0, 3.0, 4.0].map(|value| [buffers.filled(&spec, |_| value)]);
        let mut recorder = Recorder::new(device);
        // Apart, apart, a read after a write, a write after a read, and a write after a write.
        for (from, to, side_by_side) in [(0, 1, 1), (2, 3, 2), (1, 2, 1), (3, 1, 1), (0, 1, 1)] {
            recorder.fused(&copy, &parts[from], &parts[to], &buffers).unwrap();
            assert_eq!(recorder.dispatches_since_barrier(), side_by_side);
        }
        recorder.drain();
        assert_eq!(parts.map(|part| values(&part[0])), [1.0, 1.0, 1.0, 3.0].map(|value| vec![value; 101]));
    }
    assert_eq!(device.pipelines.compiled.keys().len(), 1);
}

#[test]
fn outputs_replace_inputs_that_other_outputs_need() {
    let Some(device) = open(|profile| profile) else { return };
    // Single elements, packs, and tiles with a transposed input.
    for (dtype, side, turned) in [(Dtype::U8, 7, false), (Dtype::BF16, 200, false), (Dtype::F16, 199, true)] {
        let buffers = Buffers::in_a_slab(device);
        let spec = Spec::new(&[side, side], dtype);
        let mut operands = [buffers.sample(&spec), buffers.filled(&spec, |place| (place % 5) as f64)];
        if turned {
            operands[1].layout = operands[1].layout.pick([1, 0]);
        }
        let mut builder = ProgramBuilder::default();
        let [a, b] = [0, 1].map(|input| builder.load(input, dtype, false));
        let sum = builder.push(Expr::Binary(BinaryOp::Add, a, b), dtype);
        builder.store(b, false);
        builder.store(sum, false);
        let [a, b] = operands.each_ref().map(values);
        buffers
            .run(&Kernel::Fused(builder.finish(&spec.shape, AxisSet::EMPTY)), &operands, &operands)
            .unwrap();
        let sums = a.iter().zip(&b).map(|(a, b)| a + b).collect();
        assert!(operands.each_ref().map(values) == [b, sums], "{dtype}");
    }
    device.pipelines.compiled.keys().iter().for_each(super::check);
}

#[test]
fn gathered_products_take_indices_with_any_strides() {
    let Some(device) = open(|profile| profile) else { return };
    let buffers = Buffers::in_a_slab(device);
    let float = |shape: &[usize]| buffers.sample(&Spec::new(shape, Dtype::F32));
    let table = buffers.filled(&Spec::new(&[8], Dtype::U32), |place| place as f64);
    let view = |strides: [isize; 2], first: usize| {
        let offset = table.layout.offset + first;
        Operand { layout: Layout { shape: [3, 2][..].into(), strides: strides[..].into(), offset }, ..table }
    };
    let views = [view([2, 0], 1), view([-1, 3], 2)];
    let copies = views.each_ref().map(|view| {
        let indices = values(view);
        buffers.filled(&Spec::new(&[3, 2], Dtype::U32), |place| indices[place].into())
    });
    let (x, dense) = (float(&[6, 2, 64]), float(&[6, 64, 5]));
    let packed = [buffers.sample(&Spec::new(&[6, 5, 8], Dtype::U32)), float(&[6, 5, 1]), float(&[6, 5, 1])];
    let quantized = Routine::GatherQuantizedMatmul(Format::new(Mode::Affine, None, None).unwrap());
    for routine in [Routine::GatherMatmul { tf32: false }, quantized] {
        let [strided, contiguous] = [&views, &copies].map(|indices| {
            let inputs = match routine {
                Routine::GatherMatmul { .. } => [&[x.clone(), dense.clone()], &indices[..]].concat(),
                _ => [std::slice::from_ref(&x), indices, &packed].concat(),
            };
            let output = [float(&[3, 2, 2, 5])];
            buffers.run(&Kernel::Routine(routine.clone()), &inputs, &output).unwrap();
            values(&output[0])
        });
        assert_eq!(strided, contiguous, "{routine:?}");
        assert_ne!(strided[..10], strided[10..20]);
    }
}
