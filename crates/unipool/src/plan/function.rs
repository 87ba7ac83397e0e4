//! A traced function with its plan, made once and replayed at each call.

use unipool_ir::Result;
use unipool_runtime::{Batch, Residence};

use super::Plan;
use super::run::Tensors;
use crate::graph::Tape;

pub(crate) struct Function {
    pub(crate) tape: Tape,
    /// The step that each input of a call stands for, if the function uses it.
    pub(crate) parameters: Vec<Option<usize>>,
    pub(super) plan: Plan,
}

impl Function {
    /// Every leaf of `tape` must be among the `parameters`, whose bytes are at `residences`.
    pub(crate) fn new(tape: Tape, parameters: Vec<Option<usize>>, residences: &[Residence]) -> Result<Self> {
        let mut wanted = vec![false; tape.steps.len()];
        tape.roots.iter().for_each(|&root| wanted[root] = true);
        let mut leaves = vec![Residence::default(); tape.steps.len()];
        for (step, &residence) in parameters.iter().zip(residences) {
            step.iter().for_each(|&step| leaves[step] = residence);
        }
        let plan = Plan::new(&tape, &wanted, &|leaf| leaves[leaf])?;
        Ok(Self { tape, parameters, plan })
    }

    pub(super) fn run(&self, inputs: Tensors, batch: &mut Batch) -> Tensors {
        let mut values = vec![None; self.tape.steps.len()];
        for (step, input) in self.parameters.iter().zip(inputs) {
            if let Some(step) = *step {
                values[step] = Some(input);
            }
        }
        self.plan.run(&self.tape, &mut values, batch);
        self.tape.roots.iter().map(|&root| values[root].clone().expect("a root is wanted")).collect()
    }
}
