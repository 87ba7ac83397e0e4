//! The shaders with cooperative matrices, for cards that are not there. `tests/test_wgpu_tiles.py` checks their results.

use unipool_ir::{
    Attention, Conv, ConvAxis, ConvRole, Dtype, Format, Kernel, Layout, Mode, Primitive, Routine, Scalar,
    Spec,
};
use unipool_runtime::{Operand, Scratch};

use super::DISCRETE;
use super::harness::{Buffers, pose};
use crate::matrices::Matrices;
use crate::pipeline::{Source, validate, workgroup_bytes};
use crate::profile::Profile;

/// A Vulkan card with `float16` and `bfloat16` matrices.
fn card(shape: [u8; 3], widths: (u8, u8), kib: usize) -> Profile {
    let of = |dtype| Some(Matrices { shape, dtype, widths });
    Profile { matrices: [of(Dtype::F16), of(Dtype::BF16), None], workgroup_bytes: kib << 10, ..DISCRETE }
}

/// One of each kind that takes tiles.
fn routines(dtype: Dtype) -> Vec<(Routine, Vec<Spec>)> {
    let (floats, words) =
        (|shape: &[usize]| Spec::new(shape, dtype), |shape: &[usize]| Spec::new(shape, Dtype::U32));
    let (tf32, axis) =
        (true, ConvAxis { input: 32, window: 3, output: 16, stride: 2, dilation: 1, padding: 1 });
    let conv =
        |role| Routine::Conv(Conv { role, axes: vec![axis; 2], groups: 1, tf32, padding_after: Vec::new() });
    let attention = |depth, masked, is_backward| {
        let scale = Scalar::from_f64(0.5, Dtype::F32);
        let settings = Attention { scale, before: None, after: Some(0), masked, sinks: false, tf32 };
        let mut inputs = vec![floats(&[16, 2, 200, depth]); 3];
        inputs.extend(vec![floats(&[16, 200, 2, depth]); if is_backward { 2 } else { 0 }]);
        inputs.extend(masked.then(|| floats(&[16, 2, 200, 200])));
        (
            if is_backward { Routine::AttentionGradient(settings) } else { Routine::Attention(settings) },
            inputs,
        )
    };
    let mut all = vec![
        (Routine::Matmul { tf32 }, vec![floats(&[512, 64]), floats(&[64, 512])]),
        (Routine::Matmul { tf32 }, vec![floats(&[60, 21, 2001]), floats(&[60, 2001, 7])]),
        (
            Routine::GatherMatmul { tf32 },
            vec![floats(&[9, 1, 40]), floats(&[2, 40, 40]), words(&[11000]), words(&[11000])],
        ),
        (Routine::SegmentedMatmul { tf32 }, vec![floats(&[60, 8]), floats(&[8, 60]), words(&[600, 2])]),
        (conv(ConvRole::Output), vec![floats(&[400, 32, 32, 3]), floats(&[8, 3, 3, 3])]),
        (conv(ConvRole::Input), vec![floats(&[400, 16, 16, 8]), floats(&[8, 3, 3, 8])]),
        (conv(ConvRole::Weight), vec![floats(&[400, 32, 32, 8]), floats(&[400, 16, 16, 8])]),
        attention(128, false, false),
        attention(20, true, false),
        attention(32, true, true),
    ];
    if dtype.is_half() {
        let [affine, small] = [Mode::Affine, Mode::Nvfp4].map(|mode| Format::new(mode, None, None).unwrap());
        let stack = [words(&[2, 64, 8]), Spec::new(&[2, 64, 4], Dtype::U8)];
        all.push((
            Routine::QuantizedMatmul(affine),
            vec![floats(&[200, 64]), words(&[200, 8]), floats(&[200, 1]), floats(&[200, 1])],
        ));
        all.push((
            Routine::GatherQuantizedMatmulUntransposed(small),
            [&[floats(&[9, 1, 64]), words(&[99]), words(&[99])][..], &stack].concat(),
        ));
    }
    all
}

fn check(source: &Source, profile: &Profile) {
    let (module, info) = validate(&source.text(profile)).unwrap_or_else(|fault| panic!("{fault}"));
    assert!(workgroup_bytes(&module, &info) <= profile.workgroup_bytes);
    #[cfg(not(target_vendor = "apple"))]
    if let Some(matrices) = source.matrices() {
        let words = crate::spirv::write(&module, &info, matrices).unwrap();
        let is_bfloat16 =
            |(op, operands): (_, &[u32])| op == spirv::Op::TypeFloat && operands[1..] == [16, 0];
        assert_eq!(crate::spirv::instructions(&words).any(is_bfloat16), matrices.dtype == Dtype::BF16);
        super::harness::check_spirv(&words);
    }
    #[cfg(feature = "check-msl")]
    crate::text::check_metal(source).unwrap_or_else(|fault| panic!("{fault}"));
}

fn check_card(profile: Profile, dtypes: &[Dtype]) {
    let Some(device) = pose(profile) else { return };
    let buffers = Buffers::new(device);
    let unwritten = |spec: &Spec| Operand {
        memory: buffers.allocate(spec.bytes()).unwrap(),
        dtype: spec.dtype,
        layout: Layout::contiguous(&spec.shape),
    };
    for (routine, inputs) in dtypes.iter().copied().flat_map(routines) {
        let results = Primitive::Routine(routine.clone()).infer(&inputs.iter().collect::<Vec<_>>()).unwrap();
        let [inputs, outputs] =
            [&inputs[..], &results].map(|specs| specs.iter().map(unwritten).collect::<Vec<_>>());
        buffers.run(&Kernel::Routine(routine.clone()), &inputs, &outputs).unwrap();
        let mut sources = std::mem::take(&mut *device.posed.as_ref().unwrap().lock());
        sources.retain(|source| source.matrices().is_some());
        assert!(!sources.is_empty(), "{routine:?} of {} has no matrices", inputs[0].dtype);
        sources.iter().for_each(|source| check(source, &profile));
    }
}

#[test]
fn nvidia_multiplies_every_float_with_matrices() {
    check_card(card([16; 3], (32, 32), 48), &[Dtype::F16, Dtype::BF16, Dtype::F32]);
}

#[test]
fn amd_and_intel_get_shaders_for_any_width_of_their_subgroups() {
    check_card(card([16; 3], (32, 64), 64), &[Dtype::BF16]);
    check_card(card([8, 16, 16], (16, 32), 48), &[Dtype::BF16]);
    check_card(card([8, 8, 16], (8, 32), 32), &[Dtype::F16]);
}

#[test]
fn apple_multiplies_in_float32() {
    check_card(Profile::APPLE, &[Dtype::BF16, Dtype::F32]);
}

#[test]
fn factors_never_have_less_range_than_their_values() {
    let large = &[1 << 12; 2];
    let mut older = card([16; 3], (32, 32), 48);
    assert!(
        older.factors(Dtype::F32, false, large).is_none() && older.factors(Dtype::F64, true, large).is_none()
    );
    assert!(
        older.factors(Dtype::F32, true, large).is_some() && older.factors(Dtype::F32, true, &[99]).is_none()
    );
    older.matrices[1] = None;
    assert_eq!(
        [Dtype::F16, Dtype::BF16, Dtype::F32].map(|dtype| older.factors(dtype, true, large).is_some()),
        [true, false, false]
    );
}
