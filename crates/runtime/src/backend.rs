//! What the runtime asks of a back end.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use unipool_ir::{Dtype, Error, Kernel, Layout, Result, error};

/// One allocation, freed when dropped. The runtime drops it only once no work on it is in flight.
///
/// A back end finds its own type again with [`Operand::memory_as`].
pub trait Memory: Any + Send + Sync {
    /// Its first byte, if the CPU can address it.
    fn host_address(&self) -> Option<NonNull<u8>>;

    /// Its first byte as CUDA addresses it, for sharing with other libraries.
    fn cuda_address(&self) -> Option<u64> {
        None
    }
}

/// An input or output of a launch. The layout lies within the memory, whose start is aligned to the
/// dtype, and to 64 bytes unless it was adopted. Operands may be different parts of one memory, a slab.
#[derive(Clone)]
pub struct Operand<'a> {
    /// The bytes, in a form that the launch's processor can address.
    pub memory: &'a dyn Memory,
    /// The type of the elements.
    pub dtype: Dtype,
    /// Where they lie.
    pub layout: Layout,
}

impl<'a> Operand<'a> {
    /// The memory as the type that the back end allocated.
    ///
    /// # Panics
    /// If it is another back end's, which would be a fault of the runtime.
    pub fn memory_as<M: Memory>(&self) -> &'a M {
        (self.memory as &dyn Any).downcast_ref().expect("operands are in the memory of their back end")
    }
}

/// One kernel with its operands. Nothing else touches the outputs while it runs, but a part of one
/// may already hold results, so bytes outside an output's layout must keep their values.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// What to run.
    pub kernel: &'a Kernel,
    /// What it reads.
    pub inputs: &'a [Operand<'a>],
    /// What it writes.
    pub outputs: &'a [Operand<'a>],
    /// Present if it is replayed: every launch with this memo has the same kernel, dtypes, shapes and
    /// strides, though perhaps other memory and offsets.
    pub memo: Option<&'a Memo>,
    /// A bit for each of the first 64 inputs whose writer is known to have ended, so that a kernel may read
    /// it while earlier ones are still running. This depends on timing, so no result may depend on it.
    pub settled: u64,
}

impl<'a> Launch<'a> {
    /// A launch that happens once.
    pub fn new(kernel: &'a Kernel, inputs: &'a [Operand<'a>], outputs: &'a [Operand<'a>]) -> Self {
        Self { kernel, inputs, outputs, memo: None, settled: 0 }
    }
}

/// A kernel that is about to be launched, with the dtypes and layouts of its inputs and of its outputs.
pub type Upcoming<'a> = (&'a Kernel, [&'a [(Dtype, Layout)]; 2]);

/// What a back end keeps of a launch for its replays. It must keep no memory of the pool alive.
pub type Memo = Mutex<Option<Box<dyn Any + Send>>>;

/// Runs a launch on the CPU, to its end.
///
/// # Safety
/// The launch must keep the promises of [`Operand`], [`Launch`] and its kernel, in host memory.
pub type HostKernels = unsafe fn(Launch<'_>, &dyn Scratch) -> Result<()>;

/// Lends uninitialised memory from the pool for the length of one launch.
pub trait Scratch: Sync {
    /// At least `bytes` bytes that the launch's processor can address.
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory>;
}

/// Who can address an allocation of a GPU back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Visibility {
    /// The GPU, and the CPU at a fixed address with no flushing.
    Shared,
    /// The GPU alone.
    Private,
}

/// Memory that a GPU back end did not allocate.
#[derive(Clone, Copy, Debug)]
pub enum Foreign {
    /// Ordinary host memory, at any alignment. Its pages may overlap those of other imports.
    Host(NonNull<u8>),
    /// An allocation of another library on the same CUDA device.
    Cuda(u64),
}

/// The most that one fused kernel may hold, and other bounds on what a back end is given.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Inputs and outputs together.
    pub operands: usize,
    /// Instructions, roughly: the planner adds a few casts around reductions.
    pub instructions: usize,
    /// The rows of a product that is offered to the back end as a [`Linear`](unipool_ir::Linear).
    pub linear_rows: usize,
    /// The length of the rows of a kernel that also [sums its columns](unipool_ir::Store::per_column).
    pub summed_columns: usize,
    /// A strided transposed convolution to fewer channels than this is lowered as one without strides.
    pub subpixel_channels: usize,
}

/// Facts about a GPU.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// The product's name.
    pub name: String,
    /// `cuda`, `vulkan` or `metal`.
    pub api: &'static str,
    /// Such as `sm_90`.
    pub architecture: String,
    /// Whether it works in the CPU's memory at full speed.
    pub unified: bool,
    /// The bytes of memory that it has, if known.
    pub memory: Option<usize>,
    /// The bytes that it can use at once, if it lets more be allocated, as Metal does.
    pub working_set: Option<usize>,
    /// Metal's bound on the bytes of one buffer.
    pub largest_buffer: Option<usize>,
    /// As `nvidia-smi -L` has it.
    pub uuid: Option<String>,
    /// Such as `0000:3b:00.0`.
    pub pci_bus_id: Option<String>,
    /// The bounds on fusion.
    pub limits: Limits,
}

/// A GPU. Any thread may call it.
pub trait Backend: Send + Sync {
    /// What it is.
    fn info(&self) -> &GpuInfo;

    /// Whether it can run `kernel` on inputs and then outputs of these dtypes and layouts. If not,
    /// the CPU does, and that is counted; but a [`Linear`](unipool_ir::Linear) is offered again without its
    /// prologue, and then taken apart. An offset may yet grow by a multiple of 256 bytes, below 16 MiB.
    fn supports(&self, kernel: &Kernel, operands: &[(Dtype, &Layout)]) -> bool;

    /// Compiles what these launches will need, all at once. It is a hint, given when one before them had to compile.
    fn compile_ahead(&self, _launches: &[Upcoming]) {}

    /// `bytes` uninitialised bytes, a positive multiple of 64. Exhaustion is an
    /// [`ErrorKind::Memory`](unipool_ir::ErrorKind::Memory) error that leaves the GPU usable.
    fn allocate(&self, bytes: usize, visibility: Visibility) -> Result<Box<dyn Memory>>;

    /// Lets kernels read foreign memory in place. If this fails for host memory, it is copied.
    ///
    /// # Safety
    /// The `bytes` bytes must stay valid until the result is dropped.
    unsafe fn import(&self, memory: Foreign, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Copies the start of `from`, whose writer has finished, to the host. It blocks until then, and
    /// should not wait for work in any queue.
    fn download(&self, from: &dyn Memory, to: &mut [u8]) -> Result<()>;

    /// The bytes of its memory that no process has taken, if it can tell.
    fn free_memory(&self) -> Option<usize> {
        None
    }

    /// Keeps up to so many bytes of its buffers resident, where the system would not. Returns the limit before.
    fn set_wired_limit(&self, _bytes: usize) -> usize {
        0
    }

    /// A new queue, for one stream.
    fn queue(&self) -> Result<Box<dyn Queue>>;
}

/// Runs work on a GPU in order, without waiting for it. Successive calls may come from different
/// threads, and work need not start before the next [`Queue::fence`].
pub trait Queue: Send {
    /// Copies host bytes to the start of private memory, after the work so far. `from` is not read
    /// once this returns.
    fn upload(&mut self, from: &[u8], to: &dyn Memory) -> Result<()>;

    /// Adds a kernel. One that checks indices, or that the system may abort, returns a [`Verdict`].
    ///
    /// # Safety
    /// The launch must keep the promises of [`Operand`], [`Launch`] and its kernel, and its memory
    /// must live until a later fence has passed.
    unsafe fn launch(&mut self, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<Option<Verdict>>;

    /// The launches that were accepted and have since been refused, each once, by the number of calls of
    /// [`Queue::launch`] before it in its batch. Those so far that it does not name will run.
    fn refusals(&mut self) -> Vec<(usize, Error)> {
        Vec::new()
    }

    /// Ends a batch of launches, whose refusals have been heard; in a loop the next one is much the same.
    fn end_batch(&mut self) {}

    /// Starts all the work so far, and marks its end.
    fn fence(&mut self) -> Result<Arc<dyn Fence>>;

    /// The CUDA stream that it is, for another library's work to follow the work so far.
    fn cuda_stream(&mut self) -> Result<usize> {
        Err(error!(Runtime, "[gpu] This needs a CUDA stream."))
    }
}

/// Says whether a launch met bad data, or was aborted. It is called or dropped only after the launch has ended, and
/// must be cheap: it reads a word of host-visible memory.
pub type Verdict = Box<dyn FnOnce() -> Result<()> + Send>;

/// A point in a queue. Once it has passed, the CPU sees what was written to shared memory before it.
pub trait Fence: Send + Sync {
    /// Whether it has passed, waiting up to `timeout` for that. Short waits must end promptly, and
    /// long ones must not keep a core busy. An error means that the device is lost.
    fn wait(&self, timeout: Duration) -> Result<bool>;
}
