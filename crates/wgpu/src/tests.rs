//! Checks that shaders are valid for every kind of device, and that all kinds compute alike. With the feature
//! `check-msl` each is also translated to Metal's language, which needs no Mac.

use parking_lot::Mutex;
use unipool_codegen::{Machine, WORKGROUP, samples};
use unipool_ir::{
    Attention, AxisSet, BinaryOp, Conv, ConvAxis, ConvRole, Dtype, ErrorKind, Format, Fused, Kernel, Layout,
    Mode, Primitive, ReduceOp, Result, Routine, Scalar, Spec,
};
use unipool_runtime::{Launch, Memory, Operand, Queue, Scratch};

use crate::device::Device;
use crate::memory::{Allocation, Placement};
use crate::operand::Binding;
use crate::pipeline::{Source, validate};
use crate::profile::{Matrices, Profile};
use crate::queue::Recorder;

const DISCRETE: Profile = Profile {
    software: false,
    subgroups: true,
    halves: true,
    matrices: Some(Matrices { side: 16, dtype: Dtype::F16, subgroups: 4 }),
    immediate_bytes: 256,
    page: 1 << 30,
};

fn check(source: &Source) {
    for profile in [DISCRETE, DISCRETE.plain()] {
        validate(&source.text(&profile)).unwrap_or_else(|fault| panic!("{fault}"));
    }
    #[cfg(feature = "check-msl")]
    crate::text::check_metal(source).unwrap_or_else(|fault| panic!("{fault}"));
}

fn open(reduce: fn(Profile) -> Profile) -> Option<&'static Device> {
    let strict = std::env::var("UNIPOOL_TEST_STRICT").is_ok_and(|value| value == "1");
    let skip = |cause: &_| if strict { panic!("{cause}") } else { eprintln!("skipped: {cause}") };
    Device::open_as(true, reduce).inspect_err(skip).ok()
}

#[test]
fn generated_shaders_are_valid() {
    let machine = Machine {
        resident: 1 << 16,
        threads: WORKGROUP,
        unroll: 4,
        window: Some(1 << 30),
        alignment: 256,
        address: |_| 0,
    };
    let all = samples::variants(&machine, |_, _| true).unwrap();
    let on_metal = samples::variants(&machine, |_, dtypes| !dtypes.contains(&Dtype::F64)).unwrap();
    for variant in all.iter().chain(on_metal.iter().filter(|variant| !all.contains(variant))) {
        let bindings = (0..variant.operands().len()).map(|track| Binding::of_track(variant, track));
        check(&Source::Generated(variant.clone(), bindings.collect(), WORKGROUP));
    }
}

/// Shared memory that lasts as long as this does.
struct Buffers(&'static Device, Mutex<Vec<Box<dyn Memory>>>);

impl Scratch for Buffers {
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory> {
        let mut all = self.1.lock();
        all.push(Box::new(Allocation::new(self.0, bytes.next_multiple_of(64), Placement::Shared)?));
        // SAFETY: the memory is boxed, and no box is dropped before `self`.
        Ok(unsafe { &*std::ptr::from_ref(&*all[all.len() - 1]) })
    }
}

impl Buffers {
    /// An array of scattered numbers from zero to seven, or for floats eighths of those.
    fn sample(&self, spec: &Spec) -> Operand<'_> {
        let (memory, size) = (self.allocate(spec.bytes()).unwrap(), spec.dtype.size());
        for place in 0..spec.bytes() / size {
            let number = (place + spec.bytes()).wrapping_mul(2_654_435_761) >> 13 & 7;
            let value =
                Scalar::from_f64(number as f64 / if spec.dtype.is_float() { 8.0 } else { 1.0 }, spec.dtype);
            let (start, bytes) = (memory.host_address().unwrap(), value.bits().to_le_bytes());
            // SAFETY: the element lies in the memory, which no work uses yet.
            unsafe { start.add(place * size).as_ptr().copy_from(bytes.as_ptr(), size) };
        }
        Operand { memory, dtype: spec.dtype, layout: Layout::contiguous(&spec.shape) }
    }
}

/// The result of a routine on sample inputs. A product's right side is stored by columns.
fn result(device: &'static Device, routine: &Routine, inputs: &[Spec]) -> Vec<f32> {
    let (buffers, mut recorder) = (Buffers(device, Mutex::default()), Recorder::new(device));
    let spec =
        Primitive::Routine(routine.clone()).infer(&inputs.iter().collect::<Vec<_>>()).unwrap().remove(0);
    let in_place = usize::from(matches!(routine, Routine::Scatter { .. }));
    let mut inputs: Vec<_> = inputs[in_place..].iter().map(|input| buffers.sample(input)).collect();
    if let (Routine::Matmul { .. }, [_, Operand { layout, .. }]) = (routine, &mut inputs[..]) {
        *layout = Layout::contiguous(&[layout.shape[1], layout.shape[0]]).pick([1, 0]);
    }
    let (output, floats) = ([buffers.sample(&spec)], [buffers.sample(&Spec::new(&spec.shape, Dtype::F32))]);
    let kernel = Kernel::Routine(routine.clone());
    let launch = Launch::new(&kernel, &inputs, &output);
    // SAFETY: each operand lies within a buffer of its own, which outlives the wait.
    let verdict = unsafe { recorder.launch(launch, &buffers) }.unwrap();
    recorder.fused(&Fused::copy(&spec.shape, spec.dtype, Dtype::F32), &output, &floats, &buffers).unwrap();
    assert!(device.wait(recorder.flush().unwrap(), None).unwrap());
    verdict.map_or(Ok(()), |verdict| verdict()).unwrap();
    let start = floats[0].memory.host_address().unwrap().cast();
    // SAFETY: the memory holds so many floats, and their writer has ended.
    unsafe { std::slice::from_raw_parts(start.as_ptr(), floats[0].layout.size()) }.to_vec()
}

fn routines() -> Vec<(Routine, Vec<Spec>)> {
    let (half, index) =
        (|shape: &[usize]| Spec::new(shape, Dtype::F16), |shape: &[usize]| Spec::new(shape, Dtype::U32));
    let axis = ConvAxis { input: 1500, window: 3, output: 1500, stride: 1, dilation: 1, padding: 1 };
    let (first, scale) = (AxisSet::EMPTY.with(0), Scalar::from_f64(0.5, Dtype::F32));
    let attention =
        Routine::Attention(Attention { scale, before: None, after: Some(0), masked: false, sinks: false });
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
            Routine::Conv(Conv { role: ConvRole::Output, axes: vec![axis], groups: 1, tf32: false }),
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
        (Routine::RandomBits(9001), vec![index(&[2])]),
    ]
}

/// The Python tests compare the device as it is with the CPU. This one takes its features away, and makes its
/// bindings so small that operands span several.
#[test]
fn routines_compute_alike_without_features_and_in_pages() {
    let Some(full) = open(|profile| profile) else { return };
    let reduced = open(|profile| Profile { page: 1 << 14, ..profile.plain() }).unwrap();
    for (routine, inputs) in routines() {
        let [wanted, got] = [full, reduced].map(|device| result(device, &routine, &inputs));
        let close = |(a, b): (&f32, &f32)| (a - b).abs() <= a.abs() / 1024.0;
        assert!(wanted.iter().zip(&got).all(close), "{routine:?} of {inputs:?}");
    }
    full.pipelines.compiled.keys().iter().for_each(check);
}

#[test]
fn dispatches_share_a_submission_a_pipeline_and_bind_groups() {
    let Some(device) = open(|profile| profile) else { return };
    let (buffers, mut recorder) = (Buffers(device, Mutex::default()), Recorder::new(device));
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
    let fault = device.compile("fn main() { missing(); }").err().unwrap().to_string();
    assert!(fault.contains("failed to compile") && fault.contains("missing"), "{fault}");
    assert_eq!(Allocation::new(device, 1 << 50, Placement::Private).err().unwrap().kind(), ErrorKind::Memory);
    let sorted = result(device, &Routine::Sort { indices: false }, &[Spec::new(&[20], Dtype::U32)]);
    assert!(sorted.is_sorted() && sorted[0] < sorted[19]);
}
