//! Moves small products of one array with several weights next to each other, where a GPU can run them together.

use unipool_ir::{Primitive, Routine};

use super::prune::Graph;
use super::{Task, Work};

/// How many tasks ahead a product is looked for. A head's reshaping and rotation take four.
const REACH: usize = 12;
/// The most elements of a result that is made early, and so lives longer.
const SMALL: usize = 1 << 20;

pub(super) fn gather_products(graph: &Graph, tasks: &mut [Task]) {
    // The rows that a task multiplies, if they are all that it waits for and others read them too.
    let shared_rows = |task: &Task| {
        let (&Work::Step(index), [rows, weights @ ..]) = (&task.work, &task.inputs[..]) else { return None };
        let Primitive::Routine(Routine::Matmul { .. } | Routine::QuantizedMatmul(_)) =
            graph.primitive(index)?
        else {
            return None;
        };
        let can_move = graph.consumers[*rows] > 1
            && graph.spec(index).size() <= SMALL
            && weights.iter().all(|&weight| graph.tape.steps[weight].is_leaf);
        Some((*rows, task.lane.filter(|lane| can_move && lane.is_gpu())?))
    };
    for place in 0..tasks.len() {
        let Some(rows) = shared_rows(&tasks[place]) else { continue };
        let later = &mut tasks[place + 1..];
        if let Some(distance) = later.iter().take(REACH).position(|task| shared_rows(task) == Some(rows)) {
            later[..=distance].rotate_right(1);
        }
    }
}
