//! What the back ends of unipool that write code share.
//!
//! [`schedule`] turns a fused launch into [`Dispatch`]es for a [`Machine`]: it chooses how threads
//! share the points, splits long rows and cuts what one binding cannot hold. A dispatch names its
//! code by a [`Variant`], which holds no size, and [`emit`] writes that code in a [`Dialect`].
//! [`custom`] completes the kernels that users write.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.
#![forbid(unsafe_code)]

mod cache;
pub mod custom;
mod dialect;
mod dispatch;
mod emit;
mod held;
mod operands;
mod product;
pub mod samples;
mod split;
mod strategy;
mod task;

pub use cache::{DiskCache, KernelCache, cache_dir};
pub use dialect::Dialect;
pub use dispatch::{Access, Argument, Dispatch, Divisor, Machine, Strategy, Variant, WORKGROUP, Window};
pub use emit::{Body, emit};
pub use held::SUMMED_COLUMNS;
pub use operands::{Nowhere, as_bits, merged, reported_index, sink_terms, sum_into, temporary};
pub use product::{ConvProduct, Product, by_part, product_as_map, product_as_reduction};
pub use split::schedule;
pub use strategy::CHAIN;
