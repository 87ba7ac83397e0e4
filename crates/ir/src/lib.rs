//! The vocabulary of unipool: dtypes, layouts, primitives and kernels.
//!
//! A graph is made of [`Primitive`]s. The planner turns them into [`Kernel`]s, which is all that a
//! back end sees: a [`Fused`] scalar program or a [`Horizontal`] set of them, one of a few fixed [`Routine`]s,
//! or a [`Linear`] product between such programs. Nothing here does I/O or starts a thread.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.
#![forbid(unsafe_code)]

mod collective;
mod dtype;
mod error;
mod horizontal;
mod layout;
mod linear;
mod op;
mod primitive;
mod program;
mod routine;
mod scalar;
mod shape;
mod view;
mod walk;

pub use collective::{Collective, CollectiveOp};
pub use dtype::{Category, Dtype, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use horizontal::Horizontal;
pub use layout::{Layout, MatrixOrder, Strides};
pub use linear::{Branch, Linear, Operands, Tap};
pub use num_complex::Complex32;
pub use op::{BinaryOp, ReduceOp, UnaryOp, variant_name};
pub use primitive::{Primitive, Reduction, StorageMode};
pub use program::{Counters, Expr, Fused, Instruction, Kernel, Program, ProgramBuilder, Store, Value};
pub use routine::{
    Attention, Breakdown, Conv, ConvAxis, ConvRole, CustomCode, CustomInput, CustomKernel, Fft, Format,
    INDEX_CHECK, InternedCode, KernelSource, Language, Linalg, MathMode, Mode, Routine, TemplateValue,
    index_error,
};
pub use scalar::Scalar;
pub use shape::{
    AxisSet, MAX_RANK, Shape, Spec, Specs, Tuple, broadcast_shapes, broadcasts_to, small_copy, small_from_fn,
};
pub use view::{Slice, View};
pub use walk::Walk;
