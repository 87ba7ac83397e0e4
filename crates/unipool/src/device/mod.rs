//! Who runs the next operation: devices, streams and the defaults.

mod gpu;
mod lease;

use std::cell::Cell;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

pub use gpu::{
    GpuInfo, free_gpu_memory, gpu_info, gpu_runs_metal, open_if_present as has_gpu, set_wired_limit,
};
pub use lease::StreamLease;
use unipool_ir::Result;
use unipool_runtime::{self as runtime, Batch};

use crate::inspect::speed;

/// A processor. It says who runs an operation, never where an array lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// All cores of the CPU.
    Cpu,
    /// The GPU: CUDA, else Metal or Vulkan, unless `UNIPOOL_GPU` chooses.
    Gpu,
    /// Whichever of the two the planner expects to finish first.
    Auto,
}

impl Device {
    const ALL: [Self; 3] = [Self::Cpu, Self::Gpu, Self::Auto];

    /// Whether this machine has it. Asking about the GPU opens it.
    pub fn is_available(self) -> bool {
        self != Self::Gpu || gpu::open().is_ok()
    }

    /// Records the operations of `work` on this device's default stream.
    pub fn run<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        default_stream(self)?.run(work)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, 0)", ["cpu", "gpu", "auto"][*self as usize])
    }
}

/// A sequence of operations on one device. Work on different streams overlaps, unless one needs the
/// other's result. Any thread can use any stream.
#[derive(Clone, Copy)]
pub struct Stream(&'static Identity);

struct Identity {
    /// It changes with each [`StreamLease`].
    index: AtomicUsize,
    device: Device,
    /// An automatic stream has none: it borrows the first stream of each processor.
    runtime_stream: Option<&'static runtime::Stream>,
}

/// The default device as its place in [`Device::ALL`], or beyond that while undecided.
static DEFAULT_DEVICE: AtomicU8 = AtomicU8::new(u8::MAX);

thread_local! {
    static DEFAULT_STREAMS: [Cell<Option<Stream>>; 3] = const { [const { Cell::new(None) }; 3] };
    /// The device of the innermost [`StreamScope`].
    static SCOPED_DEVICE: Cell<Option<Device>> = const { Cell::new(None) };
}

impl Stream {
    /// The stream that this thread records operations on now.
    #[inline]
    pub fn current() -> Result<Self> {
        default_stream(default_device()?)
    }

    /// Its device.
    #[inline]
    pub fn device(self) -> Device {
        self.0.device
    }

    /// Its number, unique in the process.
    pub fn index(self) -> usize {
        self.0.index.load(Relaxed)
    }

    /// Makes it this thread's current stream until the result is dropped.
    pub fn enter(self) -> StreamScope {
        let stream = DEFAULT_STREAMS.with(|streams| streams[self.device() as usize].replace(Some(self)));
        let device = SCOPED_DEVICE.replace(Some(self.device()));
        StreamScope { entered: self.device(), stream, device, not_send: PhantomData }
    }

    /// Records the operations of `work` on this stream.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let _scope = self.enter();
        work()
    }

    /// Calls `function` on the stream's own thread, after the work that has been started on it and
    /// before any later. The function must not wait for this stream.
    pub fn enqueue(self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        Batch::default()
            .call(self.0.runtime_stream.map_or_else(|| first_runtime_stream(Device::Cpu), Ok)?, function);
        Ok(())
    }

    pub(crate) fn runtime_stream(self) -> Option<&'static runtime::Stream> {
        self.0.runtime_stream
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({}, {})", self.device(), self.index())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Restores this thread's default device and stream when dropped; see [`Stream::enter`].
#[must_use = "the stream is current only while this lives"]
pub struct StreamScope {
    entered: Device,
    stream: Option<Stream>,
    device: Option<Device>,
    not_send: PhantomData<*const ()>,
}

impl Drop for StreamScope {
    fn drop(&mut self) {
        DEFAULT_STREAMS.with(|streams| streams[self.entered as usize].set(self.stream));
        SCOPED_DEVICE.set(self.device);
    }
}

/// The device that runs operations unless told otherwise: at first the GPU, if there is one.
///
/// It fails if `UNIPOOL_GPU` asks for a GPU that is not there. In a fork of a process that had opened the GPU it
/// is the CPU.
#[inline]
pub fn default_device() -> Result<Device> {
    if runtime::has_lost_gpu() {
        return Ok(Device::Cpu);
    }
    let chosen = SCOPED_DEVICE.get().or(Device::ALL.get(DEFAULT_DEVICE.load(Relaxed) as usize).copied());
    chosen.map_or_else(choose_default_device, Ok)
}

#[cold]
fn choose_default_device() -> Result<Device> {
    let device = if gpu::open_if_present()? { Device::Gpu } else { Device::Cpu };
    let chosen = DEFAULT_DEVICE.compare_exchange(u8::MAX, device as u8, Relaxed, Relaxed);
    Ok(chosen.map_or_else(|other| Device::ALL[other as usize], |_| device))
}

/// Sets the process's default device or, within a [`StreamScope`], that scope's.
pub fn set_default_device(device: Device) -> Result<()> {
    if device == Device::Gpu {
        gpu::open()?;
    }
    match SCOPED_DEVICE.get() {
        Some(_) => SCOPED_DEVICE.set(Some(device)),
        None => DEFAULT_DEVICE.store(device as u8, Relaxed),
    }
    Ok(())
}

/// This thread's default stream for `device`. All threads start with the same one.
#[inline]
pub fn default_stream(device: Device) -> Result<Stream> {
    DEFAULT_STREAMS.with(|streams| streams[device as usize].get()).map_or_else(|| first_stream(device), Ok)
}

/// Makes `stream` this thread's default for its device.
pub fn set_default_stream(stream: Stream) {
    DEFAULT_STREAMS.with(|streams| streams[stream.device() as usize].set(Some(stream)));
}

/// A new stream on `device`.
pub fn new_stream(device: Device) -> Result<Stream> {
    first_stream(device)?;
    make_stream(device)
}

/// Waits for all work that has been started on `stream`.
pub fn synchronize(stream: Stream) -> Result<()> {
    match stream.runtime_stream() {
        Some(stream) => stream.end().wait(),
        None => FIRST_STREAMS
            .iter()
            .filter_map(|first| first.get()?.runtime_stream())
            .try_for_each(|stream| stream.end().wait()),
    }
}

/// Facts about the CPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CpuInfo {
    /// The threads that share one kernel.
    pub threads: usize,
    /// The vector instructions in use.
    pub simd: &'static str,
    /// The bytes of RAM, or what a container allows if that is less.
    pub memory: usize,
}

/// Describes the CPU.
pub fn cpu_info() -> CpuInfo {
    CpuInfo {
        threads: unipool_cpu::threads(),
        simd: unipool_cpu::simd_name(),
        memory: runtime::host_memory_size(),
    }
}

/// Abandons the work that has not begun and waits for the rest, before the process exits.
pub fn shut_down() -> Result<()> {
    if !runtime::is_forked() {
        unipool_comm::leave();
    }
    runtime::Stream::all().into_iter().try_for_each(runtime::Stream::abandon)
}

static FIRST_STREAMS: [OnceLock<Stream>; 3] = [const { OnceLock::new() }; 3];

#[inline]
fn first_stream(device: Device) -> Result<Stream> {
    let first = &FIRST_STREAMS[device as usize];
    match first.get() {
        Some(&stream) => Ok(stream),
        None => make_stream(device).map(|stream| *first.get_or_init(|| stream)),
    }
}

/// The first stream of the CPU or the GPU. The CPU stands in for a GPU that was lost in a fork.
pub(crate) fn first_runtime_stream(device: Device) -> Result<&'static runtime::Stream> {
    let device = if runtime::has_lost_gpu() { Device::Cpu } else { device };
    Ok(first_stream(device)?.runtime_stream().expect("only automatic streams have none"))
}

fn next_index() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    COUNT.fetch_add(1, Relaxed)
}

fn make_stream(device: Device) -> Result<Stream> {
    let gpu = (device == Device::Gpu).then(gpu::open).transpose()?;
    // Here rather than when planning, which holds the graph's lock.
    if device == Device::Auto && gpu::open_if_present()? {
        speed::rates(Device::Cpu)?;
        speed::rates(Device::Gpu)?;
    }
    let index = next_index();
    let runtime_stream =
        (device != Device::Auto).then(|| runtime::Stream::new(index, gpu, unipool_cpu::run)).transpose()?;
    Ok(Stream(Box::leak(Box::new(Identity { index: index.into(), device, runtime_stream }))))
}
