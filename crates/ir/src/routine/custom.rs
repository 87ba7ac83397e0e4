//! Kernels that users write.

use std::sync::Arc;

use crate::{Scalar, Spec};

/// The code of a [`CustomKernel`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CustomCode {
    /// CUDA C++.
    Source(Arc<str>),
    /// PTX or a cubin.
    Image(Arc<[u8]>),
}

/// What a [`CustomKernel`] is passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Parameter {
    /// The address of an input's first element.
    Input(usize),
    /// An input's lengths, as [`CustomKernel::MAX_RANK`] 32-bit integers.
    Shape(usize),
    /// Its strides, as that many 64-bit integers.
    Strides(usize),
    /// The address of an output.
    Output(usize),
    /// A number.
    Scalar(Scalar),
}

/// One run of a user's CUDA kernel. Nothing checks what it reads and writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CustomKernel {
    /// The code.
    pub code: CustomCode,
    /// The name of the kernel within it.
    pub entry: String,
    /// What it is passed, in order.
    pub parameters: Vec<Parameter>,
    /// Its results.
    pub outputs: Vec<Spec>,
    /// The blocks of the grid.
    pub blocks: [u32; 3],
    /// The threads of a block.
    pub threads: [u32; 3],
    /// The bytes of dynamic shared memory.
    pub shared_memory: u32,
    /// What the outputs hold when it starts.
    pub initial: Option<Scalar>,
    /// Whether its inputs must be contiguous. If not, they have any strides.
    pub contiguous: bool,
}

impl CustomKernel {
    /// The most axes of an input whose shape or strides are passed.
    pub const MAX_RANK: usize = 10;
}
