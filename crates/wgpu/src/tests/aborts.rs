//! On a device that aborts submissions, as Metal does.

use unipool_ir::{Dtype, ErrorKind, Fused, Horizontal, Kernel, Spec, error};
use unipool_runtime::{Launch, Operand, Queue, Verdict};

use super::harness::{Buffers, open, values};
use crate::profile::Profile;
use crate::queue::Recorder;

const BYTES: usize = 1 << 12;

fn copy(recorder: &mut Recorder, buffers: &Buffers, [from, to]: &[Operand; 2]) -> Verdict {
    let kernel = Kernel::Fused(Fused::copy(&from.layout.shape, from.dtype, to.dtype));
    let launch = Launch::new(&kernel, std::slice::from_ref(from), std::slice::from_ref(to));
    // SAFETY: each operand lies within a buffer, and the recorder is dropped, and so drained, before those.
    unsafe { recorder.launch(launch, buffers) }.unwrap().expect("every launch has a verdict")
}

#[test]
fn submissions_are_cut_by_their_bytes_and_an_aborted_one_fails_its_launches() {
    let Some(device) = open(|profile| Profile { submission_bytes: Some(4 * BYTES), ..profile }) else {
        return;
    };
    let buffers = Buffers::new(device);
    let operands = [(); 2].map(|()| buffers.sample(&Spec::new(&[BYTES / 4], Dtype::F32)));
    let mut recorder = Recorder::new(device);
    let mut verdicts = Vec::new();
    for launch in 0..5 {
        verdicts.push(copy(&mut recorder, &buffers, &operands));
        if launch == 2 {
            recorder.commands(0).unwrap().fate.set(error!(Memory, "aborted")).unwrap();
        }
    }
    assert_eq!(recorder.flush().unwrap(), 3);
    recorder.drain();
    let kinds: Vec<_> =
        verdicts.into_iter().map(|verdict| verdict().err().map(|error| error.kind())).collect();
    assert_eq!(kinds, [None, None, Some(ErrorKind::Memory), Some(ErrorKind::Memory), None]);
}

#[test]
fn a_horizontal_launch_is_cut_between_its_members() {
    let Some(device) = open(|profile| Profile { submission_bytes: Some(4 * BYTES), ..profile }) else {
        return;
    };
    let (buffers, spec) = (Buffers::new(device), Spec::new(&[BYTES / 4], Dtype::F32));
    let [from, to] = [(); 2].map(|()| [(); 7].map(|()| buffers.sample(&spec)));
    let members = vec![Fused::copy(&spec.shape, Dtype::F32, Dtype::F32); from.len()];
    let (kernel, mut recorder) = (Kernel::Horizontal(Horizontal { members }), Recorder::new(device));
    // SAFETY: as in `copy`.
    unsafe { recorder.launch(Launch::new(&kernel, &from, &to), &buffers) }.unwrap();
    assert_eq!(recorder.flush().unwrap(), 4);
    recorder.drain();
    from.iter().zip(&to).for_each(|(from, to)| assert_eq!(values(from), values(to)));
}
