//! The first few thousand integers, of which a short `arange` that a routine reads is a view.

use std::sync::LazyLock;

use unipool_ir::Dtype;
use unipool_runtime::Buffer;

pub(super) const LENGTH: usize = 4096;

/// The first regions of every executable.
pub(super) static TABLES: LazyLock<[Buffer; 2]> = LazyLock::new(|| {
    let narrow: &[u32] = (0..LENGTH as u32).collect::<Vec<_>>().leak();
    let wide: &[u64] = (0..LENGTH as u64).collect::<Vec<_>>().leak();
    [bytemuck::cast_slice(narrow), bytemuck::cast_slice(wide)].map(Buffer::constant)
});

pub(super) fn region(dtype: Dtype) -> usize {
    usize::from(dtype.size() == 8)
}
