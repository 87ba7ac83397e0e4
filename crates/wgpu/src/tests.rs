//! Checks that shaders are valid WGSL and, with the feature `check-msl`, that they translate to Metal's
//! language, which needs no Mac.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use unipool_codegen::{Machine, WORKGROUP, samples};
use unipool_ir::{
    AxisSet, BinaryOp, Conv, ConvAxis, ConvRole, Dtype, Kernel, Layout, Primitive, ReduceOp, Result, Routine,
    Spec,
};
use unipool_runtime::{Launch, Memory, Operand, Queue, Scratch};

use crate::device::{Device, validate};
use crate::memory::Allocation;
use crate::queue::Recorder;
use crate::wgsl;

fn check(source: &str) {
    let _valid = validate(source).unwrap_or_else(|fault| panic!("{fault}"));
    #[cfg(feature = "check-msl")]
    if !source.contains("f64") {
        let options = naga::back::msl::Options { lang_version: (2, 3), ..Default::default() };
        naga::back::msl::write_string(&_valid.0, &_valid.1, &options, &Default::default()).unwrap();
    }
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
    let all = samples::variants(&machine, |expr, [from, _]| wgsl::knows(expr, from)).unwrap();
    let on_metal = samples::variants(&machine, |_, dtypes| !dtypes.contains(&Dtype::F64)).unwrap();
    all.iter()
        .chain(on_metal.iter().filter(|variant| !all.contains(variant)))
        .for_each(|variant| check(&wgsl::generated(variant, false)));
}

/// Lends a few small buffers in turn.
struct Buffers(Vec<Allocation>, Mutex<usize>);

impl Scratch for Buffers {
    fn allocate(&self, _: usize) -> Result<&dyn Memory> {
        let mut used = self.1.lock();
        *used += 1;
        Ok(&self.0[*used % self.0.len()])
    }
}

/// The text of a routine's shaders depends on how it is called, so this takes a device.
#[test]
fn hand_written_shaders_are_valid() {
    let device = match Device::open(true) {
        Ok(device) => Arc::new(device),
        Err(cause) if std::env::var("UNIPOOL_TEST_STRICT").is_ok_and(|value| value == "1") => {
            panic!("{cause}")
        }
        Err(cause) => return eprintln!("skipped: {cause}"),
    };
    let buffers =
        Buffers((0..16).map(|_| Allocation::private(&device, 1 << 16).unwrap()).collect(), Mutex::new(0));
    let mut recorder = Recorder::new(device.clone()).unwrap();
    let (half, index) =
        (|shape: &[usize]| Spec::new(shape, Dtype::BF16), |shape: &[usize]| Spec::new(shape, Dtype::U32));
    let axis = ConvAxis { input: 8, window: 1, output: 8, stride: 1, dilation: 1, padding: 0 };
    let first = AxisSet::EMPTY.with(0);
    for (routine, inputs) in [
        (Routine::Matmul { tf32: false }, vec![half(&[8, 8]), half(&[8, 8])]),
        (
            Routine::GatherMatmul { tf32: false },
            vec![half(&[1, 8, 8]), half(&[1, 8, 8]), index(&[2]), index(&[2])],
        ),
        (Routine::SegmentedMatmul { tf32: false }, vec![half(&[8, 8]), half(&[8, 8]), index(&[2])]),
        (
            Routine::Conv(Conv { role: ConvRole::Output, axes: vec![axis], groups: 1, tf32: false }),
            vec![half(&[1, 8, 2]), half(&[2, 1, 2])],
        ),
        (Routine::Gather(first), vec![half(&[8]), index(&[8])]),
        (
            Routine::Scatter { axes: first, combine: Some(ReduceOp::Sum) },
            vec![half(&[8]), half(&[8]), index(&[8])],
        ),
        (Routine::Scan { op: BinaryOp::Add, axis: 0, reverse: false, inclusive: true }, vec![half(&[300])]),
        (Routine::Sort { indices: false }, vec![half(&[40])]),
        (Routine::SearchSorted { right: false }, vec![half(&[8]), half(&[8])]),
        (Routine::RandomBits(3), vec![index(&[2])]),
    ] {
        let operand = |spec: &Spec| Operand {
            memory: buffers.allocate(0).unwrap(),
            dtype: spec.dtype,
            layout: Layout::contiguous(&spec.shape),
        };
        let output = Primitive::Routine(routine.clone()).infer(&inputs.iter().collect::<Vec<_>>()).unwrap();
        let in_place = usize::from(matches!(routine, Routine::Scatter { .. }));
        let inputs: Vec<_> = inputs[in_place..].iter().map(operand).collect();
        let launch =
            Launch { kernel: &Kernel::Routine(routine), inputs: &inputs, outputs: &[operand(&output[0])] };
        // SAFETY: each operand lies within a buffer of its own, which outlives the fence.
        let _verdict = unsafe { recorder.launch(launch, &buffers) }.unwrap();
        assert!(recorder.fence().unwrap().wait(Duration::from_secs(60)).unwrap());
    }
    let shaders = device.routines.keys();
    assert!(shaders.len() >= 13);
    shaders.iter().for_each(|shader| check(&shader.text(false)));
}
