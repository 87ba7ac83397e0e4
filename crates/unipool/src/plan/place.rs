//! Gives each step the queue that it runs on.

use unipool_ir::Result;
use unipool_runtime::Residence;

use super::Lane;
use super::prune::Graph;
use crate::Device;
use crate::device::first_lane;

pub(super) fn assign_lanes(
    graph: &Graph,
    _residence: &dyn Fn(usize) -> Residence,
) -> Result<Vec<Option<Lane>>> {
    let lane = |stream: crate::Stream| stream.lane().map_or_else(|| first_lane(Device::Cpu), Ok);
    graph.tape.steps.iter().map(|step| step.node().stream.map(lane).transpose()).collect()
}
