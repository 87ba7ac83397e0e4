//! A traced function with its plan, made once and replayed at each call.

use std::sync::Arc;

use unipool_ir::Result;
use unipool_runtime::{Batch, Residence};

use super::Plan;
use super::run::Tensors;
use crate::graph::Template;

pub(crate) struct Function {
    pub(super) template: Arc<Template>,
    pub(super) plan: Plan,
}

impl Function {
    /// `residences` says where the bytes of each parameter are expected to be.
    pub(crate) fn new(template: Arc<Template>, residences: &[Residence]) -> Result<Self> {
        let tape = &template.tape;
        let mut wanted = vec![false; tape.steps.len()];
        tape.roots.iter().for_each(|&root| wanted[root] = true);
        let mut leaves = vec![Residence::default(); tape.steps.len()];
        template.used_parameters().for_each(|(parameter, step)| leaves[step] = residences[parameter]);
        Ok(Self { plan: Plan::new(tape, &wanted, &|leaf| leaves[leaf])?, template })
    }

    /// Takes a tensor for each parameter that is used.
    pub(super) fn run(&self, inputs: Tensors, batch: &mut Batch) -> Tensors {
        let tape = &self.template.tape;
        let mut values = vec![None; tape.steps.len()];
        self.template.used_parameters().zip(inputs).for_each(|((_, step), input)| values[step] = Some(input));
        self.plan.run(tape, &mut values, batch);
        tape.roots.iter().map(|&root| values[root].clone().expect("a root is wanted")).collect()
    }
}
