//! Runs of kernels, and the two ways to start them: one by one, or as a CUDA graph.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null, null_mut};

use unipool_ir::{Result, ensure};

use crate::driver::Handle;
use crate::event::Stream;
use crate::library::functions;

functions! {
    /// Drivers have all of these from CUDA 12.3 on.
    struct Graphs in ["libcuda.so.1"], after [];
    fn cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const u64, *const c_void) -> i32;
    fn cuGraphCreate(*mut Handle, u32) -> i32;
    fn cuGraphDestroy(Handle) -> i32;
    fn cuGraphAddKernelNode_v2(*mut Handle, Handle, *const Handle, usize, *const NodeSettings) -> i32;
    fn cuGraphAddDependencies_v2(Handle, *const Handle, *const Handle, *const Edge, usize) -> i32;
    fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> i32;
    fn cuGraphExecDestroy(Handle) -> i32;
    fn cuGraphExecKernelNodeSetParams_v2(Handle, Handle, *const NodeSettings) -> i32;
    fn cuGraphLaunch(Handle, Handle) -> i32;
}

/// `CUlaunchAttribute`.
#[repr(C)]
struct LaunchAttribute {
    id: i32,
    value: AttributeValue,
}

/// `CUlaunchAttributeValue`, a union of 64 bytes, where it is a switch.
#[repr(C, align(8))]
struct AttributeValue {
    enabled: i32,
    unused: [u8; 60],
}

const PROGRAMMATIC_STREAM_SERIALIZATION: i32 = 6;
const PDL_ATTRIBUTE: LaunchAttribute = LaunchAttribute {
    id: PROGRAMMATIC_STREAM_SERIALIZATION,
    value: AttributeValue { enabled: 1, unused: [0; 60] },
};

/// `CUgraphEdgeData`. The default waits for the end of the kernel before.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Edge {
    from_port: u8,
    to_port: u8,
    kind: u8,
    reserved: [u8; 5],
}

const PROGRAMMATIC_PORT: u8 = 1;
const PROGRAMMATIC_DEPENDENCY: u8 = 1;
const PDL_EDGE: Edge =
    Edge { from_port: PROGRAMMATIC_PORT, to_port: 0, kind: PROGRAMMATIC_DEPENDENCY, reserved: [0; 5] };

/// How many threads a kernel has, laid out as the driver's structures have it.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct Grid {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    /// The bytes of dynamic shared memory.
    pub shared: u32,
}

impl Grid {
    pub(crate) fn new([x, y]: [usize; 2], threads: usize, shared: usize) -> Result<Self> {
        ensure!(
            i32::try_from(x).is_ok() && u16::try_from(y).is_ok(),
            "[cuda] A kernel cannot have {x} by {y} blocks."
        );
        Ok(Self { blocks: [x as u32, y as u32, 1], threads: [threads as u32, 1, 1], shared: shared as u32 })
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    grid: Grid,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct NodeSettings {
    function: Handle,
    grid: Grid,
    parameters: *const *const u64,
    extra: *const c_void,
    kernel: Handle,
    context: Handle,
}

/// Whether kernels for this capability can start while the one before is running: programmatic dependent launch.
pub(crate) fn has_pdl(capability: i32) -> bool {
    capability >= 90 && Graphs::get().is_ok()
}

/// The most that a kernel's parameter should hold. From Volta and CUDA 12.1 on, the limit is 32 KiB.
pub(crate) fn parameter_bytes(capability: i32) -> usize {
    if capability >= 70 && Graphs::get().is_ok() { 16 << 10 } else { 4 << 10 }
}

/// A loaded kernel, whose one parameter is a structure of 64-bit words.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Function {
    pub handle: Handle,
    /// Whether it waits for the kernel before it by itself.
    pub pdl: bool,
}

impl Function {
    /// # Safety
    /// The words must be its parameter, and the memory that they name must stay valid until it has run.
    pub(crate) unsafe fn launch(self, on: &Stream, grid: Grid, words: &[u64]) -> Result<()> {
        let (driver, stream) = (on.device.driver, on.handle);
        let parameters = &words.as_ptr();
        let Grid { blocks: [x, y, z], threads: [across, down, deep], shared } = grid;
        // SAFETY: the driver copies the one parameter, for which the caller vouches, before it returns.
        let status = unsafe {
            match self.pdl.then(Graphs::get) {
                Some(Ok(api)) => {
                    let config =
                        LaunchConfig { grid, stream, attributes: &PDL_ATTRIBUTE, attribute_count: 1 };
                    (api.cuLaunchKernelEx)(&config, self.handle, parameters, null_mut())
                }
                _ => (driver.cuLaunchKernel)(
                    self.handle,
                    x,
                    y,
                    z,
                    across,
                    down,
                    deep,
                    shared,
                    stream,
                    parameters,
                    null(),
                ),
            }
        };
        driver.check(status, "launch a kernel")
    }
}

/// Kernels in order.
#[derive(Clone, Default)]
pub(crate) struct Run {
    pub functions: Vec<Function>,
    launches: Vec<(Grid, Range<usize>)>,
    words: Vec<u64>,
}

impl Run {
    pub(crate) fn push(&mut self, function: Function, grid: Grid, words: &[u64]) {
        self.functions.push(function);
        self.launches.push((grid, self.words.len()..self.words.len() + words.len()));
        self.words.extend_from_slice(words);
    }

    pub(crate) fn clear(&mut self) {
        self.functions.clear();
        self.launches.clear();
        self.words.clear();
    }

    pub(crate) fn kernels(&self) -> impl Iterator<Item = (Function, Grid, &[u64])> {
        let launches = self.functions.iter().zip(&self.launches);
        launches.map(|(&function, (grid, words))| (function, *grid, &self.words[words.clone()]))
    }
}

fn with_settings<T>(
    (function, grid, words): (Function, Grid, &[u64]),
    call: impl FnOnce(&NodeSettings) -> T,
) -> T {
    call(&NodeSettings {
        function: function.handle,
        grid,
        parameters: &words.as_ptr(),
        extra: null(),
        kernel: 0,
        context: 0,
    })
}

pub(crate) struct Graph {
    api: &'static Graphs,
    /// The nodes belong to this, and name those of the executable.
    template: Handle,
    executable: Handle,
    nodes: Vec<Handle>,
    /// What the executable holds now.
    run: Run,
}

impl Graph {
    pub(crate) fn new(run: &Run) -> Option<Self> {
        let api = Graphs::get().ok()?;
        let mut graph = Self { api, template: 0, executable: 0, nodes: Vec::new(), run: run.clone() };
        let accepted = |status: i32| (status == 0).then_some(());
        // SAFETY: each call gets the structures that it documents, and handles of this graph.
        unsafe {
            accepted((api.cuGraphCreate)(&mut graph.template, 0))?;
            for kernel in run.kernels() {
                let mut node = 0;
                let add = |settings: &_| {
                    (api.cuGraphAddKernelNode_v2)(&mut node, graph.template, null(), 0, settings)
                };
                accepted(with_settings(kernel, add))?;
                if let Some(before) = graph.nodes.last() {
                    let edge = if kernel.0.pdl { PDL_EDGE } else { Edge::default() };
                    accepted((api.cuGraphAddDependencies_v2)(graph.template, before, &node, &edge, 1))?;
                }
                graph.nodes.push(node);
            }
            accepted((api.cuGraphInstantiateWithFlags)(&mut graph.executable, graph.template, 0))?;
        }
        Some(graph)
    }

    /// Starts `run`, which has the graph's functions, with its changed arguments patched in. Launches that are
    /// under way keep theirs. If this is refused, nothing has started and the graph is of no more use.
    ///
    /// # Safety
    /// Each kernel of the run must be fit for [`Function::launch`].
    pub(crate) unsafe fn launch(&mut self, on: &Stream, run: &Run) -> bool {
        let Self { api, executable, .. } = *self;
        let nodes = self.nodes.iter().zip(run.kernels().zip(self.run.kernels()));
        let patched = nodes.filter(|(_, (new, old))| new != old).all(|(&node, (new, _))| {
            // SAFETY: the node is of this graph, and the settings are for its function.
            with_settings(new, |settings| unsafe {
                (api.cuGraphExecKernelNodeSetParams_v2)(executable, node, settings) == 0
            })
        });
        self.run.launches.clone_from(&run.launches);
        self.run.words.clone_from(&run.words);
        // SAFETY: the graph now holds the run, for which the caller vouches.
        patched && unsafe { (api.cuGraphLaunch)(executable, on.handle) } == 0
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handles are ours, or null and refused. The driver lets launches finish.
        unsafe {
            (self.api.cuGraphExecDestroy)(self.executable);
            (self.api.cuGraphDestroy)(self.template);
        }
    }
}
