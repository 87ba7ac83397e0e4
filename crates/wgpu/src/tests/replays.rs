//! Launches that come again with their memo.

use unipool_ir::{AxisSet, Dtype, ErrorKind, Fused, Kernel, Layout, Routine, Spec};
use unipool_runtime::{Launch, Memo, Operand, Queue};

use super::harness::{Buffers, open, values};
use crate::queue::Recorder;

#[test]
fn a_replay_takes_new_memory_scratch_and_a_report_of_its_own() {
    let Some(device) = open(|profile| profile) else { return };
    let (buffers, memo, mut recorder) = (Buffers::new(device), Memo::default(), Recorder::new(device));
    let kernel = Kernel::Routine(Routine::Scatter { axes: AxisSet::EMPTY.with(0), combine: None });
    let mut scatter = |index: f64| {
        let updates = buffers.filled(&Spec::new(&[1], Dtype::F32), |_| 9.0);
        let inputs = [updates, buffers.filled(&Spec::new(&[1], Dtype::I32), |_| index)];
        let target = [buffers.filled(&Spec::new(&[3], Dtype::F32), |_| 0.0)];
        let launch = Launch { memo: Some(&memo), ..Launch::new(&kernel, &inputs, &target) };
        // SAFETY: each operand lies within a buffer, which outlives the wait.
        let verdict = unsafe { recorder.launch(launch, &buffers) }.unwrap().unwrap();
        recorder.drain();
        let kept = memo.lock().as_deref().map(|kept| std::ptr::from_ref(kept).addr());
        (verdict().map(|()| values(&target[0])).map_err(|error| error.kind()), kept.unwrap())
    };
    let (first, recording) = scatter(0.0);
    assert_eq!(first, Ok(vec![9.0, 0.0, 0.0]));
    assert_eq!(scatter(3.0), (Err(ErrorKind::Index), recording));
    assert_eq!(scatter(-1.0), (Ok(vec![0.0, 0.0, 9.0]), recording));
}

#[test]
fn other_offsets_and_other_sharing_are_lowered_again() {
    let Some(device) = open(|profile| profile) else { return };
    let (buffers, memo, mut recorder) = (Buffers::new(device), Memo::default(), Recorder::new(device));
    let kernel = Kernel::Fused(Fused::copy(&[4], Dtype::F32, Dtype::F32));
    for (from, target, to) in [(0, 0, 4), (0, 1, 4), (1, 1, 4), (1, 1, 8), (1, 0, 8), (1, 0, 8)] {
        let spec = Spec::new(&[12], Dtype::F32);
        let arrays = [0, 100].map(|first| buffers.filled(&spec, |place| (first + place) as f64));
        let part = |array: usize, offset| {
            [Operand { layout: Layout { offset, ..Layout::contiguous(&[4]) }, ..arrays[array] }]
        };
        let mut wanted = arrays.each_ref().map(values);
        let (input, output) = (part(0, from), part(target, to));
        wanted[target][to..to + 4].copy_from_slice(&values(&input[0]));
        // SAFETY: each operand lies within a buffer, which outlives the wait.
        unsafe {
            recorder.launch(Launch { memo: Some(&memo), ..Launch::new(&kernel, &input, &output) }, &buffers)
        }
        .unwrap();
        recorder.drain();
        assert_eq!(arrays.each_ref().map(values), wanted);
    }
}
