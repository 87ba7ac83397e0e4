//! Attention, whose backward pass is a kernel where the device has one.

use unipool_ir::{Attention, Result};

use super::{Batched, Call, Composite, Derivatives, Rules};
use crate::Array;
use crate::fast::{attend_in_bands, attention_gradient};
use crate::ops::swapaxes;

fn with_composite<T>(settings: &Attention, work: impl FnOnce(Composite) -> T) -> T {
    work(Composite(&|inputs| Ok(vec![attend_in_bands(settings, inputs)?])))
}

impl Rules for Attention {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        with_composite(self, |composite| composite.jvp(call, tangents))
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        if let Some(cotangent) = cotangents[0].clone().filter(|_| !(self.masked && wanted[3])) {
            let inputs = [&call.inputs[..3], &[call.output().clone(), cotangent], &call.inputs[3..]].concat();
            if let Some(gradients) = attention_gradient(self, &inputs)? {
                let main = gradients[..3].iter().map(|gradient| swapaxes(gradient, 1, 2).map(Some));
                let rest = self.masked.then_some(None).into_iter().chain(gradients.get(3).cloned().map(Some));
                return main.chain(rest.map(Ok)).collect();
            }
        }
        with_composite(self, |composite| composite.vjp(call, cotangents, wanted))
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        with_composite(self, |composite| composite.vmap(inputs, size))
    }
}
