//! What the text of a shader, and the size of a submission, depend on in a device.

use unipool_ir::Dtype;
use wgpu_hal::ExposedAdapter;
use wgpu_types::{DeviceType, Features};

use crate::matrices::{Factors, Matrices};
use crate::native::{self, Api};

/// Set to `1`, it keeps shaders to what every device has. Set to `0`, it lets a software device use its cooperative
/// matrices, whose shaders take it many seconds each to compile.
const PLAIN: &str = "UNIPOOL_WGPU_PLAIN";

/// Fewer multiplications than this would gain nothing by TF32, and keep their digits.
const LEAST_TF32_WORK: usize = 1 << 24;

/// wgpu hands Metal four times the bytes of immediate data, and Metal takes up to 4 KiB.
const MAX_IMMEDIATE: usize = 1024;

/// wgpu hands Metal the size of each buffer in a word, and those must stay under 4 KiB too.
const MAX_ARRAYED_BUFFERS: usize = 1000;

const BINDING_ARRAYS: Features = Features::BUFFER_BINDING_ARRAY
    .union(Features::STORAGE_RESOURCE_BINDING_ARRAY)
    .union(Features::SAMPLED_TEXTURE_AND_STORAGE_BUFFER_ARRAY_NON_UNIFORM_INDEXING);

/// The shapes of cooperative matrices that shaders can use, best first: NVIDIA's and AMD's, Intel's two, and Apple's.
const SHAPES: [[u8; 3]; 4] = [[16, 16, 16], [8, 16, 16], [8, 8, 16], [8, 8, 8]];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    /// Whether the CPU stands in for a GPU. Its shaders leave their loops after 65,535 turns in all.
    pub software: bool,
    pub subgroups: bool,
    /// Whether it has `float16` in hardware.
    pub halves: bool,
    /// The cooperative matrices of `float32`, `float16` and `bfloat16`, in any order.
    pub matrices: [Option<Matrices>; 3],
    pub workgroup_bytes: usize,
    /// The most bytes of arguments that go with a dispatch itself rather than through a buffer.
    pub immediate_bytes: usize,
    /// The most buffers in the binding arrays of one shader, or none if it has no such arrays.
    pub arrayed_buffers: usize,
    /// The bytes that one binding reaches, a power of two.
    pub page: usize,
    /// Present if the system aborts submissions that take too long or too much memory, as macOS does. One then ends
    /// once its operands add up to so many bytes, and each launch waits to hear whether it ran.
    pub submission_bytes: Option<usize>,
}

impl Profile {
    #[cfg(any(test, feature = "check-msl"))]
    pub(crate) const APPLE: Self = Self {
        software: false,
        subgroups: true,
        halves: true,
        matrices: [Some(Matrices { shape: [8; 3], dtype: Dtype::F32, widths: (32, 32) }), None, None],
        workgroup_bytes: 32 << 10,
        immediate_bytes: 1024,
        arrayed_buffers: MAX_ARRAYED_BUFFERS,
        page: 1 << 30,
        submission_bytes: None,
    };

    pub(crate) fn of(adapter: &ExposedAdapter<Api>) -> Self {
        let (limits, has) = (&adapter.capabilities.limits, |wanted| adapter.features.contains(wanted));
        let (narrowest, widest) = native::subgroup_sizes(&adapter.info);
        let subgroups = has(Features::SUBGROUP) && narrowest >= 4;
        let usable = subgroups && widest <= 64 && has(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
        let offered = if usable { native::matrices(adapter) } else { Vec::new() };
        let best = |dtype: Dtype| {
            let shape = SHAPES.into_iter().find(|&shape| offered.contains(&(shape, dtype)))?;
            let matrices = Matrices { shape, dtype, widths: (narrowest as u8, widest as u8) };
            (dtype == Dtype::F32 || has(Features::SHADER_F16)).then_some(matrices)
        };
        let full = Self {
            software: adapter.info.device_type == DeviceType::Cpu,
            subgroups,
            halves: has(Features::SHADER_F16),
            matrices: [Dtype::F32, Dtype::F16, Dtype::BF16].map(best),
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            immediate_bytes: if has(Features::IMMEDIATES) {
                MAX_IMMEDIATE.min(limits.max_immediate_size as usize)
            } else {
                0
            },
            arrayed_buffers: if has(BINDING_ARRAYS) && native::checks_binding_arrays(adapter) {
                MAX_ARRAYED_BUFFERS.min(limits.max_binding_array_elements_per_shader_stage as usize)
            } else {
                0
            },
            page: 1 << limits.max_storage_buffer_binding_size.min(1 << 30).ilog2(),
            submission_bytes: native::ABORTS.then_some(256 << 20),
        };
        match std::env::var(PLAIN).as_deref() {
            Ok("1") => full.plain(),
            Ok("0") => full,
            _ if full.software => Self { matrices: [None; 3], ..full },
            _ => full,
        }
    }

    /// Without what only some devices have.
    pub(crate) fn plain(self) -> Self {
        Self {
            subgroups: false,
            halves: false,
            matrices: [None; 3],
            immediate_bytes: 0,
            arrayed_buffers: 0,
            ..self
        }
    }

    /// What a device must be opened with for these shaders.
    pub(crate) fn features(&self) -> Features {
        let wanted = [
            (self.subgroups, Features::SUBGROUP),
            (self.halves, Features::SHADER_F16),
            (self.matrices != [None; 3], Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
            (self.immediate_bytes > 0, Features::IMMEDIATES),
            (self.arrayed_buffers > 0, BINDING_ARRAYS),
        ];
        wanted
            .into_iter()
            .filter(|&(used, _)| used)
            .fold(Features::empty(), |all, (_, feature)| all | feature)
    }

    pub(crate) fn matrices_of(&self, dtype: Dtype) -> Option<Matrices> {
        self.matrices.into_iter().flatten().find(|matrices| matrices.dtype == dtype)
    }

    /// Factors that hold every value of `dtype`, or with `tf32` as much of one as that does. The product of `sizes` is
    /// the number of multiplications.
    pub(crate) fn factors(&self, dtype: Dtype, tf32: bool, sizes: &[usize]) -> Option<Factors> {
        let exact = self.matrices_of(dtype).or_else(|| self.matrices_of(dtype.widened()));
        let work = sizes.iter().copied().fold(1, usize::saturating_mul);
        let may_round = tf32 && dtype == Dtype::F32 && work >= LEAST_TF32_WORK;
        let parts = self.matrices_of(Dtype::BF16).filter(|_| may_round);
        Some(Factors { matrices: exact.or(parts)?, split: exact.is_none() })
    }
}
