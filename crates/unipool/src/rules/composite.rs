//! Routines that also have a composite form, which is what transforms look at.

use unipool_ir::Result;

use super::{Batched, Call, Derivatives, Rules};
use crate::Array;
use crate::ops::depends;
use crate::transforms::{jvp, map_flat, vjp};

/// The routine's results, from its inputs, in other primitives.
pub(super) struct Composite<'a>(pub(super) &'a dyn Fn(&[Array]) -> Result<Vec<Array>>);

impl Composite<'_> {
    /// The composite as a function of the `chosen` inputs alone, and those inputs.
    fn restricted(
        &self,
        inputs: &[Array],
        chosen: &[bool],
    ) -> (impl Fn(&Derivatives) -> Result<Vec<Array>>, Derivatives) {
        let function = move |given: &Derivatives| {
            (self.0)(
                &given
                    .iter()
                    .zip(inputs)
                    .map(|(given, input)| given.as_ref().unwrap_or(input).clone())
                    .collect::<Vec<_>>(),
            )
        };
        (function, inputs.iter().zip(chosen).map(|(input, &chosen)| chosen.then(|| input.clone())).collect())
    }
}

impl Rules for Composite<'_> {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let chosen: Vec<bool> = tangents.iter().map(Option::is_some).collect();
        let (function, primals) = self.restricted(call.inputs, &chosen);
        Ok(jvp(function, &primals, &tangents.to_vec())?.1.into_iter().map(Some).collect())
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let cotangents = call.cotangents_or_zeros(cotangents)?;
        // The composite's intermediates are large, so they are not made before they can be used.
        let inputs = depends(call.inputs, &cotangents)?;
        let (function, primals) = self.restricted(&inputs, wanted);
        Ok(vjp(function, &primals, &cotangents)?.1)
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let results = map_flat(Box::new(self.0), inputs, size)?;
        results.iter().map(|result| result.spread(size)).collect()
    }
}
