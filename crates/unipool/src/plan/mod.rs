//! From a graph to jobs on streams.
//!
//! A [`Plan`] says which steps share a kernel, and in what order those run. It holds for every graph of one
//! structure, and is cached. An [`Executable`](executable::Executable) is a plan lowered for certain lengths,
//! layouts and scalars; when those change, only the tasks that they touch are lowered again.

mod cache;
mod chain;
mod columns;
mod detach;
mod emit;
mod eval;
mod executable;
mod explain;
mod flat;
mod function;
mod fuse;
mod guard;
mod heads;
mod horizontal;
mod iota;
mod jobs;
mod linear;
mod lower;
mod order;
mod place;
mod prune;
mod scalars;
mod shortcut;
mod signature;
mod task;
mod wanted;

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use eval::{Pending, async_eval, eval, schedule};
pub use explain::explain;
pub(crate) use function::Function;
pub(crate) use jobs::{copy_on, queue_copy};
pub(crate) use shortcut::{Norm, Rotation, Shortcut};
use unipool_ir::Result;
use unipool_runtime::Limits;

use self::flat::Flat;
use self::guard::Guard;
use self::task::{Concerns, Task};

/// The stream that a step runs on, once automatic ones have been resolved.
type StreamRef = &'static unipool_runtime::Stream;

/// How to compute a graph. It names steps by their place, and holds none of their lengths or scalars.
struct Plan {
    id: u64,
    tasks: Vec<Task>,
    /// For each step, how many tasks read it, plus one if it is wanted afterwards.
    uses: Vec<u32>,
    /// What it assumes about lengths.
    guards: Vec<Guard>,
    /// Made for the first replay.
    concerns: OnceLock<Concerns>,
}

impl Plan {
    fn new(flat: &Flat, streams: &[Option<StreamRef>]) -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let graph = prune::Graph::new(flat, streams)?;
        let mut writer = emit::Writer::default();
        let tasks = fuse::make_tasks(&graph, streams, &order::arrange(&graph), &mut writer);
        let tasks = detach::detach_parts(&graph, tasks);
        let tasks = linear::merge_products(&graph, tasks, &mut writer);
        let tasks = chain::merge_chains(&graph, tasks, &mut writer);
        let tasks = columns::merge_column_sums(&graph, tasks, &mut writer);
        let tasks = heads::merge_heads(&graph, tasks);
        let mut tasks = horizontal::merge_tails(&graph, tasks);
        tasks.shrink_to_fit();
        let mut uses: Vec<u32> = flat.wanted.iter().map(|&wanted| wanted.into()).collect();
        tasks.iter().flat_map(|task| &task.inputs).for_each(|&input| uses[input] += 1);
        let (id, guards) = (COUNT.fetch_add(1, Relaxed), graph.into_guards());
        Ok(Self { id, tasks, uses, guards, concerns: OnceLock::new() })
    }

    fn concerns(&self) -> &Concerns {
        self.concerns.get_or_init(|| Concerns::new(&self.tasks))
    }
}

fn limits(stream: Option<StreamRef>) -> Limits {
    let gpu = unipool_runtime::gpu().filter(|_| stream.is_some_and(|stream| stream.is_gpu()));
    gpu.map_or(unipool_cpu::LIMITS, |gpu| gpu.info().limits)
}
