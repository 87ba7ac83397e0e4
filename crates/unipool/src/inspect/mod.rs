//! Seeing what happens: plans, profiles, graphs and the speed of this machine.
//!
//! ```
//! use unipool::{Array, inspect, ops};
//!
//! let x = Array::from_slice(&[1.0f32; 64], &[8, 8])?;
//! let y = ops::softmax(&(&x * 2.0), -1)?;
//! assert!(inspect::explain([&y])?.starts_with("1 kernel"));
//! # Ok::<(), unipool::Error>(())
//! ```

mod dot;
mod profile;
pub(crate) mod speed;

pub use dot::to_dot;
pub use profile::{Profile, Profiler};
pub use speed::bandwidth;

pub use crate::plan::explain;

/// A number of bytes, for people.
pub(crate) fn readable_size(bytes: usize) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    let unit = units.into_iter().find(|&(size, _)| bytes as f64 >= size);
    unit.map_or_else(|| format!("{bytes} B"), |(size, name)| format!("{:.1} {name}", bytes as f64 / size))
}
