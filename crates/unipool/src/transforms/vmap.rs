//! Vectorisation: traces a function on one member of a batch, then rewrites each op for them all.

use unipool_ir::{Result, Spec, ensure, error};

use super::Tree;
use super::tree::{FlatFunction, flatten_function, rebuild};
use crate::graph::{Op, Tape, TraceScope, kept_by_trace};
use crate::ops::{moveaxis, resolve_axis};
use crate::rules::{Batched, Rules, with_rules};
use crate::{Array, Stream};

/// Turns a function into one that maps it over the first axis of every array, and stacks the results.
pub fn vmap<T: Tree, U: Tree>(function: impl Fn(&T) -> Result<U>) -> impl Fn(&T) -> Result<U> {
    move |input| vmap_axes(&function, input, &vec![Some(0); input.leaves().len()], |_| Some(0))
}

/// Maps `function` over an axis of each array of `input`, or gives it the whole array where `in_axes` has
/// `None`. `out_axis` says where the batch goes in each array of the result, by its number; `None` is for
/// one that does not depend on the batch.
pub fn vmap_axes<T: Tree, U: Tree>(
    function: impl FnOnce(&T) -> Result<U>,
    input: &T,
    in_axes: &[Option<isize>],
    out_axis: impl Fn(usize) -> Option<isize>,
) -> Result<U> {
    let (mut output, leaves) = (None, input.leaves());
    let (inputs, size) = move_batch_first(&leaves, in_axes)?;
    let results = map_flat(flatten_function(function, input, &mut output), &inputs, size)?;
    let place = |(number, result): (usize, &Batched)| match out_axis(number) {
        Some(axis) => {
            resolve_axis("vmap", axis, result.shape().len() + 1)?;
            moveaxis(&result.spread(size)?, 0, axis)
        }
        None if result.is_batched => {
            Err(error!(Value, "[vmap] Output {number} varies over the batch, so it needs an axis."))
        }
        None => Ok(result.array.clone()),
    };
    Ok(rebuild(&output, &results.iter().enumerate().map(place).collect::<Result<Vec<_>>>()?))
}

/// The inputs and the size of their batch.
fn move_batch_first(arrays: &[Array], axes: &[Option<isize>]) -> Result<(Vec<Batched>, usize)> {
    ensure!(arrays.len() == axes.len(), "[vmap] There are {} arrays but {} axes.", arrays.len(), axes.len());
    let (mut inputs, mut size) = (Vec::new(), None);
    for (array, axis) in arrays.iter().zip(axes) {
        let mut array = array.clone();
        if let Some(axis) = *axis {
            let length = array.shape()[resolve_axis("vmap", axis, array.ndim())?];
            let size = *size.get_or_insert(length);
            ensure!(length == size, "[vmap] The mapped axes have different lengths: {size} and {length}.");
            array = moveaxis(&array, axis, 0)?;
        }
        inputs.push(Batched { array, is_batched: axis.is_some() });
    }
    Ok((inputs, size.ok_or_else(|| error!(Value, "[vmap] At least one input needs an axis to map over."))?))
}

pub(crate) fn map_flat(function: FlatFunction, inputs: &[Batched], size: usize) -> Result<Vec<Batched>> {
    let scope = TraceScope::begin();
    let member = |input: &Batched| match input.is_batched {
        true => scope.placeholder("vmap", Spec::new(input.shape(), input.array.dtype())),
        false => input.array.clone(),
    };
    let members: Vec<Array> = inputs.iter().map(member).collect();
    let tape = Tape::of_trace(&scope, &function(&members)?);
    let _rules = kept_by_trace();
    drop(scope);
    let unbatched = |step: usize| Batched { array: tape.steps[step].array.clone(), is_batched: false };
    let mut leaves = vec![None; tape.steps.len()];
    for (step, input) in tape.find_leaves(&members).into_iter().zip(inputs) {
        step.iter().for_each(|&step| leaves[step] = Some(input.clone()));
    }
    let rewrite = |index: usize, inputs: &[&Batched]| {
        let (step, inputs) =
            (&tape.steps[index], inputs.iter().map(|&input| input.clone()).collect::<Vec<_>>());
        let _stream = step.node().stream.map(Stream::enter);
        let wrap = |arrays: Vec<Array>, is_batched| {
            arrays.into_iter().map(|array| Batched { array, is_batched }).collect()
        };
        Ok(match &step.node().op {
            _ if inputs.iter().all(|input| !input.is_batched) => {
                wrap(step.reapply(&inputs.iter().map(|input| &input.array).collect::<Vec<_>>())?, false)
            }
            Op::Primitive(primitive) => wrap(with_rules(primitive, |rules| rules.vmap(&inputs, size))?, true),
            Op::Control(control) => wrap(control.vmap(&inputs, size)?, true),
            Op::Custom(rules) => rules.apply_vmap(&inputs, tape.outputs(index).len(), size)?,
            _ => inputs,
        })
    };
    tape.interpret(|leaf| Ok(leaves[leaf].take().unwrap_or_else(|| unbatched(leaf))), rewrite)
}
