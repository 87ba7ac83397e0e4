//! The vocabulary of unipool: dtypes, layouts, primitives and kernels.
//!
//! A graph is made of [`Primitive`]s. The planner turns them into [`Kernel`]s, which is all that a
//! back end sees: a [`Fused`] scalar program, or one of a few fixed [`Routine`]s. Nothing here does
//! I/O or starts a thread.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.
#![forbid(unsafe_code)]

mod attention;
mod collective;
mod conv;
mod custom;
mod dtype;
mod error;
mod layout;
mod linalg;
mod op;
mod packing;
mod primitive;
mod program;
mod routine;
mod scalar;
mod shape;
mod space;
mod view;

pub use attention::Attention;
pub use collective::{Collective, CollectiveOp};
pub use conv::{Conv, ConvAxis, ConvRole};
pub use custom::{CustomCode, CustomKernel, Parameter};
pub use dtype::{Category, Dtype, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use layout::{Layout, MatrixOrder, Strides};
pub use linalg::Linalg;
pub use num_complex::Complex32;
pub use op::{BinaryOp, ReduceOp, UnaryOp};
pub use packing::{Format, Mode};
pub use primitive::{Primitive, Reduction, StorageMode};
pub use program::{Expr, Fused, Instruction, Kernel, Program, ProgramBuilder, Store, Value};
pub use routine::{Fft, Routine, index_error};
pub use scalar::Scalar;
pub use shape::{AxisSet, MAX_RANK, Shape, Spec, Specs, Tuple, broadcast_shapes};
pub use space::{Space, Walk};
pub use view::{Slice, View};
