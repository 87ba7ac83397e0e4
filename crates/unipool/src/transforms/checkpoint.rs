//! Trades memory for time in the backward pass.

use unipool_ir::Result;

use super::autodiff::reverse;
use super::tree::{FlatFunction, flatten_function, rebuild};
use super::{CustomRules, Tree};
use crate::Array;
use crate::graph::{Template, TraceScope};
use crate::ops::depends;

/// Makes reverse differentiation compute the intermediates of `function` again instead of keeping them.
///
/// What is repeated is the graph of the first run, so random numbers come out the same, and captured
/// arrays get their gradients.
pub fn checkpoint<T: Tree, U: Tree>(function: impl Fn(&T) -> Result<U>) -> impl Fn(&T) -> Result<U> {
    move |input| {
        let mut output = None;
        let results = checkpoint_flat(flatten_function(&function, input, &mut output), &input.leaves())?;
        Ok(rebuild(&output, &results))
    }
}

fn checkpoint_flat(function: FlatFunction, inputs: &[Array]) -> Result<Vec<Array>> {
    if inputs.iter().all(|input| !input.is_traced()) {
        return function(inputs);
    }
    let scope = TraceScope::begin();
    let marked: Vec<Array> = inputs.iter().map(|input| scope.argument(input)).collect();
    let outputs = function(&marked)?;
    let (template, captured) = Template::capture(&scope, &marked, &outputs)?;
    drop(scope);
    let rules = CustomRules::default().vjp(move |primals, cotangents, _| {
        // Waiting for the cotangents keeps the second run from being done early, or merged with the first.
        let again = Box::new(|primals: &[Array]| template.instantiate(primals));
        Ok(reverse(again, &depends(primals, cotangents)?, &|_| {
            Ok(cotangents.iter().cloned().map(Some).collect())
        })?
        .1)
    });
    Ok(rules.attach(&[inputs, &captured].concat(), outputs))
}
