//! Hands kernels to a stream in runs.
//!
//! A launch costs the host more than a small kernel costs the GPU. So kernels are held back until the next
//! fence, and a run that has been seen before goes as one CUDA graph, with the changed arguments patched in.
//! From Hopper on, a kernel that calls `follow` also starts while the one before it is still running.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null, null_mut};

use rustc_hash::FxHashMap;
use unipool_ir::{Error, Result, ensure};

use crate::bundle::{Bundle, Member};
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
    fn cuGraphAddDependencies_v2(Handle, *const Handle, *const Handle, *const [u8; 8], usize) -> i32;
    fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> i32;
    fn cuGraphExecDestroy(Handle) -> i32;
    fn cuGraphExecKernelNodeSetParams_v2(Handle, Handle, *const NodeSettings) -> i32;
    fn cuGraphLaunch(Handle, Handle) -> i32;
}

/// So many kernels of a batch are launched at once, so that the GPU need not wait for the rest.
const PROMPT_LAUNCHES: usize = 3;
/// A shorter run costs less as plain launches.
const SHORTEST_GRAPH: usize = 6;
/// Making a graph costs about as much as launching its kernels this many times.
const SIGHTINGS: u32 = 3;
const MOST_RUNS: usize = 512;
/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, switched on.
const OVERLAP_ATTRIBUTE: [u64; 9] = [6, 1, 0, 0, 0, 0, 0, 0, 0];
/// The `CUgraphEdgeData` that means the same.
const OVERLAP_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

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
    attributes: *const [u64; 9],
    attribute_count: u32,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct NodeSettings {
    function: Handle,
    grid: Grid,
    parameters: *const *const u64,
    unused: [usize; 3],
}

/// A loaded kernel, whose one parameter is a structure of 64-bit words.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Function {
    pub handle: Handle,
    /// Whether it waits for the kernel before it by itself.
    pub follows: bool,
}

/// Kernels in order.
#[derive(Clone, Default)]
struct Run {
    /// Its number in its batch, so that like runs of different layers each keep their own arguments.
    key: (usize, Vec<Function>),
    launches: Vec<(Grid, Range<usize>)>,
    words: Vec<u64>,
}

impl Run {
    fn launch(&self, index: usize) -> (Grid, &[u64]) {
        let (grid, words) = &self.launches[index];
        (*grid, &self.words[words.clone()])
    }

    fn with_settings<T>(&self, index: usize, call: impl FnOnce(&NodeSettings) -> T) -> T {
        let (grid, words) = self.launch(index);
        let (function, parameters) = (self.key.1[index].handle, &words.as_ptr());
        call(&NodeSettings { function, grid, parameters, unused: [0; 3] })
    }
}

struct Graph {
    api: &'static Graphs,
    /// The nodes belong to this, and name those of the executable.
    template: Handle,
    executable: Handle,
    nodes: Vec<Handle>,
    /// What the executable holds now.
    run: Run,
}

impl Graph {
    fn new(api: &'static Graphs, run: &Run) -> Option<Self> {
        let mut graph = Self { api, template: 0, executable: 0, nodes: Vec::new(), run: run.clone() };
        let accepted = |status: i32| (status == 0).then_some(());
        // SAFETY: each call gets the structures that it documents, and handles of this graph.
        unsafe {
            accepted((api.cuGraphCreate)(&mut graph.template, 0))?;
            for (index, function) in run.key.1.iter().enumerate() {
                let mut node = 0;
                let add = |settings: &_| {
                    (api.cuGraphAddKernelNode_v2)(&mut node, graph.template, null(), 0, settings)
                };
                accepted(run.with_settings(index, add))?;
                if let Some(before) = graph.nodes.last() {
                    let edge = if function.follows { OVERLAP_EDGE } else { [0; 8] };
                    accepted((api.cuGraphAddDependencies_v2)(graph.template, before, &node, &edge, 1))?;
                }
                graph.nodes.push(node);
            }
            accepted((api.cuGraphInstantiateWithFlags)(&mut graph.executable, graph.template, 0))?;
        }
        Some(graph)
    }

    /// Makes it hold `run`, which has the same kernels. Launches that are under way keep their arguments.
    fn patch(&mut self, run: &Run) -> bool {
        let patched =
            (0..self.nodes.len()).filter(|&index| run.launch(index) != self.run.launch(index)).all(|index| {
                let (api, node) = (self.api, self.nodes[index]);
                // SAFETY: the node is of this graph, and the settings are for its function.
                run.with_settings(index, |settings| unsafe {
                    (api.cuGraphExecKernelNodeSetParams_v2)(self.executable, node, settings) == 0
                })
            });
        self.run.launches.clone_from(&run.launches);
        self.run.words.clone_from(&run.words);
        patched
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

/// What is known of a run.
#[derive(Default)]
struct Record {
    sightings: u32,
    graph: Option<Graph>,
}

/// A stream, with the kernels that it has not been handed yet. Its context must be current.
pub(crate) struct Sequence {
    known: FxHashMap<(usize, Vec<Function>), Record>,
    held: Run,
    /// What comes after those, and may yet be joined by more.
    open: Option<Bundle>,
    launches_in_batch: usize,
    /// The job of a kernel that was held back cannot fail any more, so all that come after it do.
    failure: Option<Error>,
    stream: Stream,
}

impl Sequence {
    pub(crate) fn new(stream: Stream) -> Self {
        Self {
            known: FxHashMap::default(),
            held: Run::default(),
            open: None,
            launches_in_batch: 0,
            failure: None,
            stream,
        }
    }

    /// Whether kernels that call `follow` can be started early on a GPU of this capability.
    pub(crate) fn can_overlap(capability: i32) -> bool {
        capability >= 90 && Graphs::get().is_ok()
    }

    /// # Safety
    /// The words must be the function's parameter, and the memory that they name must stay valid until a
    /// later fence has passed.
    pub(crate) unsafe fn push(&mut self, function: Function, grid: Grid, words: &[u64]) -> Result<()> {
        self.close_bundle();
        self.add(function, grid, words)
    }

    /// Adds a launch to the bundle before it, if that admits it. Then `share` may divide the work anew.
    ///
    /// # Safety
    /// As for [`Sequence::push`], and the footprint must cover the memory that the arguments name.
    pub(crate) unsafe fn push_bundle(
        &mut self,
        next: Bundle,
        share: impl FnOnce(&mut [Member]),
    ) -> Result<()> {
        if let Some(open) = self.open.as_mut().filter(|open| open.admits(&next)) {
            open.absorb(next);
            share(&mut open.members);
            return Ok(());
        }
        self.close_bundle();
        if self.launches_in_batch < PROMPT_LAUNCHES {
            return self.add_bundle(&next);
        }
        self.open = Some(next);
        Ok(())
    }

    fn close_bundle(&mut self) {
        if let Some(Err(error)) = self.open.take().map(|open| self.add_bundle(&open)) {
            self.failure.get_or_insert(error);
        }
    }

    fn add_bundle(&mut self, bundle: &Bundle) -> Result<()> {
        let (function, grid, arguments) = bundle.launch()?;
        self.add(function, grid, arguments.as_words())
    }

    fn add(&mut self, function: Function, grid: Grid, words: &[u64]) -> Result<()> {
        self.launches_in_batch += 1;
        if self.launches_in_batch <= PROMPT_LAUNCHES {
            return self.launch(function, grid, words);
        }
        let Run { key, launches, words: all } = &mut self.held;
        key.1.push(function);
        launches.push((grid, all.len()..all.len() + words.len()));
        all.extend_from_slice(words);
        Ok(())
    }

    /// Starts what was held back, and gives the stream for other work to follow it.
    pub(crate) fn flushed(&mut self) -> Result<&Stream> {
        self.close_bundle();
        if !self.held.launches.is_empty() {
            self.failure = self.failure.take().or_else(|| self.start_held().err());
            let Run { key, launches, words } = &mut self.held;
            key.0 += 1;
            key.1.clear();
            launches.clear();
            words.clear();
        }
        self.failure.clone().map_or(Ok(&self.stream), Err)
    }

    /// Notes that what comes next starts a batch.
    pub(crate) fn end_batch(&mut self) {
        // A failure is kept for the fence.
        _ = self.flushed();
        (self.launches_in_batch, self.held.key.0) = (0, 0);
    }

    fn start_held(&mut self) -> Result<()> {
        let (count, driver) = (self.held.launches.len(), self.stream.device.driver);
        if let Some(api) = (count >= SHORTEST_GRAPH).then(Graphs::get).and_then(Result::ok)
            && let Some(executable) = self.graph_of_held(api)
        {
            // SAFETY: the graph holds what `push` was given.
            return driver
                .check(unsafe { (api.cuGraphLaunch)(executable, self.stream.handle) }, "launch kernels");
        }
        self.held.key.1.iter().enumerate().try_for_each(|(index, &function)| {
            let (grid, words) = self.held.launch(index);
            self.launch(function, grid, words)
        })
    }

    fn graph_of_held(&mut self, api: &'static Graphs) -> Option<Handle> {
        let Some(record) = self.known.get_mut(&self.held.key) else {
            if self.known.len() >= MOST_RUNS {
                self.known.clear();
            }
            self.known.insert(self.held.key.clone(), Record::default());
            return None;
        };
        record.sightings = record.sightings.saturating_add(1);
        if record.sightings + 1 == SIGHTINGS {
            record.graph = Graph::new(api, &self.held);
        }
        record.graph.take_if(|graph| !graph.patch(&self.held));
        Some(record.graph.as_ref()?.executable)
    }

    fn launch(&self, function: Function, grid: Grid, words: &[u64]) -> Result<()> {
        let (driver, stream, parameters) = (self.stream.device.driver, self.stream.handle, &words.as_ptr());
        let Grid { blocks: [x, y, z], threads: [across, down, deep], shared } = grid;
        // SAFETY: see `push`.
        let status = unsafe {
            match function.follows.then(Graphs::get) {
                Some(Ok(api)) => {
                    let config =
                        LaunchConfig { grid, stream, attributes: &OVERLAP_ATTRIBUTE, attribute_count: 1 };
                    (api.cuLaunchKernelEx)(&config, function.handle, parameters, null_mut())
                }
                _ => (driver.cuLaunchKernel)(
                    function.handle,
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
