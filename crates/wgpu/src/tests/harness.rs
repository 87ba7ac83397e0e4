//! Operands in shared memory, and a way to launch a kernel on them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use unipool_ir::{Dtype, Format, Kernel, Layout, Mode, Result, Scalar, Spec};
use unipool_runtime::{Launch, Memory, Operand, Queue, Scratch};

use crate::device::Device;
use crate::memory::{Allocation, Placement};
use crate::profile::Profile;
use crate::queue::Recorder;

const SLAB_BYTES: usize = 2 << 20;

pub(super) fn open(reduce: fn(Profile) -> Profile) -> Option<&'static Device> {
    open_alone(reduce).map(|device| &*device)
}

/// A device that notes the shaders which a card with `profile` would run.
pub(super) fn pose(profile: Profile) -> Option<&'static Device> {
    let device = open_alone(|profile| profile)?;
    (device.profile, device.posed) = (profile, Some(Mutex::default()));
    Some(device)
}

fn open_alone(reduce: fn(Profile) -> Profile) -> Option<&'static mut Device> {
    let strict = std::env::var("UNIPOOL_TEST_STRICT").is_ok_and(|value| value == "1");
    let skip = |cause: &_| if strict { panic!("{cause}") } else { eprintln!("skipped: {cause}") };
    Device::open_as(true, reduce).inspect_err(skip).ok()
}

/// Shared memory that lasts as long as this does.
pub(super) struct Buffers {
    device: &'static Device,
    lent: Mutex<Vec<Box<dyn Memory>>>,
    /// The memory of all samples, if they share one, and its bytes in use.
    slab: Option<(Allocation, Mutex<usize>)>,
    seed: AtomicU64,
}

impl Scratch for Buffers {
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory> {
        let mut all = self.lent.lock();
        all.push(Box::new(Allocation::new(self.device, bytes.next_multiple_of(64), Placement::Shared)?));
        // SAFETY: the memory is boxed, and no box is dropped before `self`.
        Ok(unsafe { &*std::ptr::from_ref(&*all[all.len() - 1]) })
    }
}

impl Buffers {
    pub(super) fn new(device: &'static Device) -> Self {
        Self { device, lent: Mutex::default(), slab: None, seed: AtomicU64::new(0) }
    }

    pub(super) fn in_a_slab(device: &'static Device) -> Self {
        let slab = Allocation::new(device, SLAB_BYTES, Placement::Shared).unwrap();
        Self { slab: Some((slab, Mutex::new(256))), ..Self::new(device) }
    }

    /// A contiguous array with `value` of each place.
    pub(super) fn filled(&self, spec: &Spec, value: impl Fn(usize) -> f64) -> Operand<'_> {
        let (memory, first): (&dyn Memory, _) = match &self.slab {
            Some((slab, used)) => {
                let first = *used.lock();
                *used.lock() += spec.bytes().next_multiple_of(256);
                assert!(first + spec.bytes() <= SLAB_BYTES);
                (slab, first)
            }
            None => (self.allocate(spec.bytes()).unwrap(), 0),
        };
        let (start, size) = (memory.host_address().unwrap(), spec.dtype.size());
        for place in 0..spec.bytes() / size {
            let bytes = Scalar::from_f64(value(place), spec.dtype).bits().to_le_bytes();
            // SAFETY: the element lies in the memory, and no work uses it yet.
            unsafe { start.add(first + place * size).as_ptr().copy_from(bytes.as_ptr(), size) };
        }
        Operand {
            memory,
            dtype: spec.dtype,
            layout: Layout { offset: first / size, ..Layout::contiguous(&spec.shape) },
        }
    }

    /// An array of scattered numbers from zero to seven, or for floats eighths of those.
    pub(super) fn sample(&self, spec: &Spec) -> Operand<'_> {
        let unit = if spec.dtype.is_float() { 0.125 } else { 1.0 };
        self.filled(spec, |place| {
            ((place + spec.bytes()).wrapping_mul(2_654_435_761) >> 13 & 7) as f64 * unit
        })
    }

    /// An array with `value` of 32 random bits at each place.
    fn random(&self, shape: &[usize], dtype: Dtype, value: impl Fn(u64) -> f64) -> Operand<'_> {
        let seed = self.seed.fetch_add(1 << 24, Relaxed);
        let mix = |bits: u64| (bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        self.filled(&Spec::new(shape, dtype), |place| value(mix(mix(seed + place as u64)) >> 32))
    }

    /// Random quarters, whose products sum exactly in any order.
    pub(super) fn small(&self, shape: &[usize], dtype: Dtype) -> Operand<'_> {
        self.random(shape, dtype, |bits| (bits % 4) as f64 / 4.0 - 0.25)
    }

    /// The parts of such weights, for so many `lines` of `depth` terms.
    pub(super) fn quantized(
        &self,
        format: Format,
        lines: &[usize],
        depth: usize,
        dtype: Dtype,
    ) -> Vec<Operand<'_>> {
        let [words, groups] =
            [depth * format.bits() / 32, depth / format.group_size()].map(|last| [lines, &[last]].concat());
        // E4M3 codes keep to a few exponents.
        let (kept, set) = if format.mode() == Mode::Mxfp8 { (0x8f8f_8f8f, 0x3030_3030) } else { (!0, 0) };
        let packed = self.random(&words, Dtype::U32, |bits| (bits & kept | set) as f64);
        match format.mode() {
            Mode::Affine => vec![packed, self.small(&groups, dtype), self.small(&groups, dtype)],
            Mode::Nvfp4 => vec![packed, self.random(&groups, Dtype::U8, |bits| (48 + bits % 2 * 8) as f64)],
            _ => vec![packed, self.random(&groups, Dtype::U8, |bits| (126 + bits % 2) as f64)],
        }
    }

    /// Runs a kernel on operands from these buffers, to its end.
    pub(super) fn run(&self, kernel: &Kernel, inputs: &[Operand], outputs: &[Operand]) -> Result<()> {
        let mut recorder = Recorder::new(self.device);
        // SAFETY: each operand lies within a buffer, which outlives the wait.
        let verdict = unsafe { recorder.launch(Launch::new(kernel, inputs, outputs), self) }?;
        assert!(self.device.wait(recorder.flush()?, None)?);
        verdict.map_or(Ok(()), |verdict| verdict())
    }
}

/// The elements of an operand that no work writes, in row-major order.
pub(super) fn values(Operand { memory, dtype, layout }: &Operand) -> Vec<f32> {
    let start = memory.host_address().unwrap().as_ptr();
    // SAFETY: the layout lies within the memory.
    let bytes = |at: usize| unsafe { std::slice::from_raw_parts(start.add(at * dtype.size()), dtype.size()) };
    (0..layout.size())
        .map(|place| Scalar::from_bytes(*dtype, bytes(layout.locate(place))).to_f64() as f32)
        .collect()
}

/// Holds SPIR-V to the specification, if `UNIPOOL_TEST_MESA` names a prefix with a recent `spirv-val`.
#[cfg(not(target_vendor = "apple"))]
pub(super) fn check_spirv(words: &[u32]) {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let Ok(prefix) = std::env::var("UNIPOOL_TEST_MESA") else { return };
    let mut command = Command::new(format!("{prefix}/bin/spirv-val"));
    let mut validator =
        command.args(["--target-env", "vulkan1.3", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    validator.stdin.take().unwrap().write_all(bytemuck::cast_slice(words)).unwrap();
    assert!(validator.wait().unwrap().success());
}
