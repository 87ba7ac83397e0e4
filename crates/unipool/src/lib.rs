//! Lazy arrays in one memory pool that CPU and GPU share.
//!
//! An [`Array`] has no location. Operations record a graph, a [`Device`] or [`Stream`] only says who
//! runs the next one, and nothing is computed until a value is asked for.
//!
//! ```
//! use unipool::{Array, Device, s};
//!
//! let a = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
//! let b = Device::Cpu.run(|| a.matmul(&a))?;
//! let total = (b + 1.0).index(s![.., -1])?.sum(.., false)?;
//! assert_eq!(total.item::<f32>()?, 34.0);
//! # Ok::<(), unipool::Error>(())
//! ```
//!
//! Named operations return a [`Result`] that tells of bad shapes and dtypes at the call; operators
//! panic instead. A failure while computing is the permanent state of that array and its dependents.
#![deny(unsafe_code)]

mod array;
mod deferred;
mod device;
pub mod distributed;
pub mod fast;
pub mod fft;
mod graph;
pub mod inspect;
pub mod io;
pub mod linalg;
pub mod ops;
mod plan;
pub mod pool;
pub mod quantized;
pub mod random;
mod rules;
mod settings;
pub mod transforms;

pub use array::{Arg, Array, HostView, Number, Operand, print_precision, set_print_precision};
pub use device::{
    CpuInfo, Device, GpuInfo, Stream, StreamScope, cpu_info, default_device, default_stream, gpu_info,
    new_stream, set_default_device, set_default_stream, synchronize,
};
pub use plan::{async_eval, eval};
pub use settings::{set_tf32, tf32};
pub use unipool_ir::{
    Category, Complex32, Dtype, Element, Error, ErrorKind, MAX_RANK, Result, Scalar, Shape, bf16, f16,
};

/// What a bridge to another language needs. It is not covered by any promise of stability.
#[doc(hidden)]
pub mod bridge {
    pub use unipool_codegen::cache_dir;
    #[cfg(feature = "cuda")]
    pub use unipool_cuda as cuda;
    pub use unipool_ir::{Layout, Spec, Strides, Tuple, bail, ensure, error};
    pub use unipool_runtime::{
        Export, ForeignMemory, Residence, count_copy, host_ceiling, host_memory_size, is_forked,
        set_wait_hook,
    };

    pub use crate::array::{Exported, ForeignArray};
    pub use crate::device::{StreamLease, gpu_runs_metal, has_gpu, shut_down};
    #[cfg(feature = "cuda")]
    pub use crate::fast::kernels::compile_for_cuda;
    pub use crate::graph::{Kept, keep_while_traced, kept_by_trace};
    pub use crate::plan::{Pending, schedule};
    pub use crate::transforms::compile::TraceCache;
}

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
