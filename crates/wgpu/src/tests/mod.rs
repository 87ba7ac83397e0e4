//! Checks that shaders are valid for every kind of device, and that all kinds compute alike. With the feature
//! `check-msl` each is also translated to Metal's language, which needs no Mac.

mod aborts;
mod grouped;
mod harness;
mod horizontal;
mod linear;
mod matrices;
mod replays;
mod slabs;

use unipool_codegen::{Machine, WORKGROUP, samples};
use unipool_ir::{
    Attention, AxisSet, BinaryOp, Conv, ConvAxis, ConvRole, Dtype, ErrorKind, Format, Fused, Kernel, Layout,
    Mode, Primitive, ReduceOp, Routine, Scalar, Spec,
};
use unipool_runtime::Operand;

use self::harness::{Buffers, open, values};
use crate::generated::Generated;
use crate::memory::{Allocation, Placement};
use crate::operand::Binding;
use crate::pipeline::{Source, validate};
use crate::profile::Profile;
use crate::queue::Recorder;

const DISCRETE: Profile = Profile {
    software: false,
    subgroups: true,
    halves: true,
    matrices: [None; 3],
    workgroup_bytes: 48 << 10,
    immediate_bytes: 256,
    arrayed_buffers: 1000,
    page: 1 << 30,
    submission_bytes: None,
};

fn check(source: &Source) {
    for profile in [DISCRETE, DISCRETE.plain()] {
        validate(&source.text(&profile)).unwrap_or_else(|fault| panic!("{fault}"));
    }
    #[cfg(feature = "check-msl")]
    crate::text::check_metal(source).unwrap_or_else(|fault| panic!("{fault}"));
}

#[test]
fn generated_shaders_are_valid() {
    let machine = Machine {
        resident: 1 << 16,
        cores: None,
        threads: WORKGROUP,
        unroll: 4,
        window: Some(1 << 30),
        alignment: 256,
        address: |_| 0,
    };
    let all =
        samples::variants(&machine, |expr, [_, result]| crate::backend::has_function(expr, result)).unwrap();
    let on_metal = samples::variants(&machine, |_, dtypes| !dtypes.contains(&Dtype::F64)).unwrap();
    for variant in all.iter().chain(on_metal.iter().filter(|variant| !all.contains(variant))) {
        let bindings = (0..variant.operands().len()).map(|track| Binding::of_track(variant, track));
        let shader = Generated {
            variant: variant.clone(),
            bindings: bindings.collect(),
            threads: WORKGROUP,
            members: 1,
        };
        check(&Source::Generated(shader));
    }
}

/// The result of a routine on sample inputs. A product's right side is stored by columns.
fn result(buffers: &Buffers, routine: &Routine, inputs: &[Spec]) -> Vec<f32> {
    let spec =
        Primitive::Routine(routine.clone()).infer(&inputs.iter().collect::<Vec<_>>()).unwrap().remove(0);
    let in_place = usize::from(matches!(routine, Routine::Scatter { .. }));
    let mut inputs: Vec<_> = inputs[in_place..].iter().map(|input| buffers.sample(input)).collect();
    if let (Routine::Matmul { .. }, [_, Operand { layout, .. }]) = (routine, &mut inputs[..]) {
        *layout = Layout { offset: layout.offset, ..Layout::contiguous(&[layout.shape[1], layout.shape[0]]) };
        *layout = layout.pick([1, 0]);
    }
    let output = [buffers.sample(&spec)];
    buffers.run(&Kernel::Routine(routine.clone()), &inputs, &output).unwrap();
    values(&output[0])
}

fn routines() -> Vec<(Routine, Vec<Spec>)> {
    let (half, index) =
        (|shape: &[usize]| Spec::new(shape, Dtype::F16), |shape: &[usize]| Spec::new(shape, Dtype::U32));
    let axis = ConvAxis { input: 1500, window: 3, output: 1500, stride: 1, dilation: 1, padding: 1 };
    let (first, scale) = (AxisSet::EMPTY.with(0), Scalar::from_f64(0.5, Dtype::F32));
    let attention = Routine::Attention(Attention {
        scale,
        before: None,
        after: Some(0),
        masked: false,
        sinks: false,
        tf32: false,
    });
    let quantized = |mode| Routine::QuantizedMatmul(Format::new(mode, Some(32), None).unwrap());
    let keys = half(&[1, 1, 300, 64]);
    vec![
        (Routine::Matmul { tf32: false }, vec![half(&[260, 40]), half(&[40, 260])]),
        (Routine::Matmul { tf32: false }, vec![half(&[9, 2001]), half(&[2001, 7])]),
        (Routine::Matmul { tf32: false }, vec![half(&[2, 512]), half(&[512, 40])]),
        (
            Routine::GatherMatmul { tf32: false },
            vec![half(&[8, 40, 40]), half(&[8, 40, 40]), index(&[3]), index(&[3])],
        ),
        (Routine::SegmentedMatmul { tf32: false }, vec![half(&[60, 8]), half(&[8, 60]), index(&[6, 2])]),
        (
            Routine::Conv(Conv {
                role: ConvRole::Output,
                axes: vec![axis],
                groups: 1,
                tf32: false,
                padding_after: Vec::new(),
            }),
            vec![half(&[1, 1500, 8]), half(&[8, 3, 8])],
        ),
        (
            quantized(Mode::Affine),
            vec![half(&[1, 1024]), index(&[50, 128]), half(&[50, 32]), half(&[50, 32])],
        ),
        (quantized(Mode::Mxfp4), vec![half(&[3, 64]), index(&[5, 8]), Spec::new(&[5, 2], Dtype::U8)]),
        (attention.clone(), vec![half(&[1, 2, 1, 64]), keys.clone(), keys.clone()]),
        (attention, vec![half(&[1, 2, 70, 64]), keys.clone(), keys]),
        (Routine::Gather(first), vec![half(&[8, 3000]), index(&[5])]),
        (
            Routine::Scatter { axes: first, combine: Some(ReduceOp::Sum) },
            vec![half(&[8, 3000]), half(&[9, 3000]), index(&[9])],
        ),
        (Routine::Scan { op: BinaryOp::Add, axis: 0, reverse: false, inclusive: true }, vec![index(&[9000])]),
        (Routine::Sort { indices: false }, vec![half(&[9000])]),
        (Routine::SearchSorted { right: false }, vec![half(&[1]), half(&[9000])]),
    ]
}

/// The Python tests compare the device as it is with the CPU. This one takes its features away, and makes its
/// bindings so small that operands span several.
#[test]
fn routines_compute_alike_without_features_in_pages_and_in_a_slab() {
    let Some(full) = open(|profile| profile) else { return };
    let reduced = open(|profile| Profile { page: 1 << 14, ..profile.plain() }).unwrap();
    for (routine, inputs) in routines() {
        let [wanted, got] = [full, reduced].map(|device| result(&Buffers::new(device), &routine, &inputs));
        let close = |(a, b): (&f32, &f32)| (a - b).abs() <= a.abs() / 1024.0;
        assert!(wanted.iter().zip(&got).all(close), "{routine:?} of {inputs:?}");
        for (device, apart) in [(full, wanted), (reduced, got)] {
            assert_eq!(
                result(&Buffers::in_a_slab(device), &routine, &inputs),
                apart,
                "{routine:?} in a slab"
            );
        }
    }
    full.pipelines.compiled.keys().iter().for_each(check);
}

#[test]
fn dispatches_share_a_submission_a_pipeline_and_bind_groups() {
    let Some(device) = open(|profile| profile) else { return };
    let (buffers, mut recorder) = (Buffers::new(device), Recorder::new(device));
    let arrays = [Dtype::F32; 2].map(|dtype| buffers.sample(&Spec::new(&[200], dtype)));
    for length in 100..200 {
        let part = |side: usize| [Operand { layout: Layout::contiguous(&[length]), ..arrays[side % 2] }];
        let copy = Fused::copy(&[length], Dtype::F32, Dtype::F32);
        recorder.fused(&copy, &part(length), &part(length + 1), &buffers).unwrap();
    }
    assert_eq!(recorder.flush().unwrap(), 1);
    assert_eq!((device.pipelines.compiled.keys().len(), recorder.cached_groups()), (1, 2));
}

#[test]
fn a_bad_shader_and_a_huge_buffer_are_errors_that_leave_the_device_usable() {
    let Some(device) = open(|profile| profile) else { return };
    let fault = device.compile("fn main() { missing(); }", None).err().unwrap().to_string();
    assert!(fault.contains("failed to compile") && fault.contains("missing"), "{fault}");
    assert_eq!(Allocation::new(device, 1 << 50, Placement::Private).err().unwrap().kind(), ErrorKind::Memory);
    let sorted =
        result(&Buffers::new(device), &Routine::Sort { indices: false }, &[Spec::new(&[20], Dtype::U32)]);
    assert!(sorted.is_sorted() && sorted[0] < sorted[19]);
}
