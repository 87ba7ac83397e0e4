//! The first integers, of which a short `arange` that a routine reads is a view.

use std::sync::LazyLock;

use unipool_ir::{Layout, Spec};
use unipool_runtime::Buffer;

use super::lower::Value;

const LENGTH: usize = 1 << 15;

/// The first regions of every executable.
pub(super) static TABLES: LazyLock<[Buffer; 2]> = LazyLock::new(|| {
    let narrow: &[u32] = (0..LENGTH as u32).collect::<Vec<_>>().leak();
    let wide: &[u64] = (0..LENGTH as u64).collect::<Vec<_>>().leak();
    [bytemuck::cast_slice(narrow), bytemuck::cast_slice(wide)].map(Buffer::constant)
});

/// An `arange` in a table, unless it is too long.
pub(super) fn view(spec: &Spec) -> Option<Value> {
    let region = usize::from(spec.dtype.size() == 8);
    (spec.size() <= LENGTH).then(|| Value {
        region,
        dtype: spec.dtype,
        layout: Layout::contiguous(&spec.shape),
    })
}
