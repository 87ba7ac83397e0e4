//! The dispatches of horizontal launches. `tests/test_horizontal.py` checks their results.

use std::sync::Arc;

use unipool_ir::{AxisSet, BinaryOp, Dtype, Expr, Fused, Horizontal, Kernel, ProgramBuilder, Spec};

use super::DISCRETE;
use super::harness::{Buffers, pose};
use crate::pipeline::Source;
use crate::profile::Profile;

/// The members of each dispatch, when a card adds to `state` arrays of each length in place, as an optimizer does.
fn dispatches(profile: Profile, lengths: &[usize], state: u16, dtype: Dtype) -> Option<Vec<usize>> {
    let device = pose(profile)?;
    let mut builder = ProgramBuilder::default();
    let step = builder.load(0, dtype, false);
    for input in 1..=state {
        let old = builder.load(input.into(), dtype, false);
        let new = builder.push(Expr::Binary(BinaryOp::Add, old, step), dtype);
        builder.store(new, false);
    }
    let program = builder.finish(&[1], AxisSet::EMPTY).program;
    let (buffers, mut members, mut inputs, mut outputs) = (Buffers::new(device), vec![], vec![], vec![]);
    for &length in lengths {
        members.push(Fused { program: Arc::clone(&program), ..Fused::copy(&[length], dtype, dtype) });
        inputs.extend((0..=state).map(|_| buffers.sample(&Spec::new(&[length], dtype))));
        outputs.extend_from_slice(&inputs[inputs.len() - usize::from(state)..]);
    }
    buffers.run(&Kernel::Horizontal(Horizontal { members }), &inputs, &outputs).unwrap();
    let sources = std::mem::take(&mut *device.posed.as_ref().unwrap().lock());
    let members = |source: &Source| match source {
        Source::Generated(shader) => shader.members,
        Source::Written(_) => unreachable!("its kernels are all generated"),
    };
    sources.iter().filter(|source| members(source) > 1).for_each(check);
    Some(sources.iter().map(members).collect())
}

fn check(source: &Source) {
    super::check(source);
    // wgpu has the shader check bounds where the device does not.
    #[cfg(not(target_vendor = "apple"))]
    for buffer in [naga::proc::BoundsCheckPolicy::Unchecked, naga::proc::BoundsCheckPolicy::Restrict] {
        let (module, info) = crate::pipeline::validate(&source.text(&DISCRETE)).unwrap();
        let bounds_check_policies = naga::proc::BoundsCheckPolicies { buffer, ..Default::default() };
        let options =
            naga::back::spv::Options { lang_version: (1, 6), bounds_check_policies, ..Default::default() };
        super::harness::check_spirv(&naga::back::spv::write_vec(&module, &info, &options, None).unwrap());
    }
}

#[test]
fn a_hundred_updates_are_one_dispatch() {
    let lengths: Vec<_> = (0..100).map(|at| 7 * at + 2).collect();
    for dtype in [Dtype::F32, Dtype::BF16] {
        let Some(members) = dispatches(DISCRETE, &lengths, 3, dtype) else { return };
        assert_eq!(members, [128]);
    }
}

#[test]
fn dispatches_keep_to_what_the_device_can_bind() {
    let members = |arrayed_buffers, count| {
        dispatches(Profile { arrayed_buffers, ..DISCRETE }, &vec![64; count], 3, Dtype::F32)
    };
    let Some(few) = members(1000, 4) else { return };
    assert_eq!(few, [1; 4]);
    assert_eq!(members(1000, 9).unwrap(), [16]);
    assert_eq!(members(160, 100).unwrap(), [40; 3]);
    assert_eq!(members(160, 82).unwrap(), [40, 40, 1, 1]);
    assert_eq!(members(0, 20).unwrap(), [1; 20]);
}
