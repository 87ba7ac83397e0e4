//! From a graph to jobs on streams: prune, place, fuse, run.

mod collective;
mod eval;
mod explain;
mod function;
mod fuse;
mod lower;
mod neighbours;
mod place;
mod prune;
mod routine;
mod run;
mod shortcut;

pub use eval::{Pending, async_eval, eval, schedule};
pub use explain::explain;
pub(crate) use function::Function;
pub(crate) use run::copy_on;
use rustc_hash::FxHashMap;
pub(crate) use shortcut::{Norm, Rotation, Shortcut};
use smallvec::SmallVec;
use unipool_ir::{Fused, Result};
use unipool_runtime::Residence;

use crate::graph::Tape;

type Lane = &'static unipool_runtime::Stream;

/// How to compute a tape. It depends on shapes but not on layouts, so a compiled function keeps one.
pub(crate) struct Plan {
    tasks: Vec<Task>,
    /// For each step, how many tasks read it, plus one if it is wanted afterwards.
    uses: Vec<u32>,
    reasons: FxHashMap<usize, place::Costs>,
}

struct Task {
    lane: Option<Lane>,
    /// The steps that it reads.
    inputs: SmallVec<[usize; 4]>,
    work: Work,
}

enum Work {
    /// One step by itself.
    Step(usize),
    Fused(Box<FusedWork>),
}

struct FusedWork {
    kernel: Fused,
    /// How each input lines up with the kernel's space.
    inputs: SmallVec<[Extent; 8]>,
    outputs: SmallVec<[(usize, Extent); 2]>,
    /// The steps that it computes.
    members: SmallVec<[usize; 4]>,
}

/// Which part of a fused kernel's space an array covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Extent {
    /// All of it.
    Point,
    /// One element a row, with the reduced axes either at length one or gone.
    Row { keepdims: bool },
}

impl Plan {
    /// Plans the steps that are `wanted`. `residence` says where a leaf's bytes are.
    fn new(tape: &Tape, wanted: &[bool], residence: &dyn Fn(usize) -> Residence) -> Result<Self> {
        let graph = prune::Graph::new(tape, wanted)?;
        let place::Placement { lanes, reasons } = place::place(&graph, residence)?;
        let mut tasks = fuse::make_tasks(&graph, &lanes);
        neighbours::gather_products(&graph, &mut tasks);
        let mut uses: Vec<u32> = wanted.iter().map(|&wanted| wanted.into()).collect();
        tasks.iter().flat_map(|task| &task.inputs).for_each(|&input| uses[input] += 1);
        Ok(Self { tasks, uses, reasons })
    }
}
