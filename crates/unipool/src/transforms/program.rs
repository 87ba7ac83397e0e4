//! The operations of a trace as an exported file holds them.

use serde::{Deserialize, Serialize};
use unipool_ir::{Primitive, Result, Routine, ensure, error};

use super::tree::FlatFunction;
use crate::Array;
use crate::deferred::Deferred;
use crate::fast::{attention_gradient, gradient_in_bands};
use crate::graph::{Control, Kind, Op, Template};
use crate::rules::apply_to;

/// Its values are numbered: its inputs, and then the results of each operation.
#[derive(Serialize, Deserialize)]
pub(super) struct Program {
    pub(super) operations: Vec<(Operation, Vec<usize>)>,
    pub(super) outputs: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Operation {
    /// Each function takes all the inputs, with entries in place of what is scanned.
    Control(Kind, Vec<Program>),
    Deferred(Deferred),
    #[serde(untagged)]
    Primitive(Primitive),
}

/// The values that have these numbers.
pub(super) fn pick(values: &[Array], numbers: &[usize]) -> Result<Vec<Array>> {
    let value = |&number: &usize| {
        values.get(number).cloned().ok_or_else(|| error!(Value, "There is no value {number}."))
    };
    numbers.iter().map(value).collect()
}

impl Program {
    /// The operations of `template`, whose parameters are the values `parameters`. There are `count` values so far.
    pub(super) fn of(template: &Template, parameters: &[usize], mut count: usize) -> Result<Self> {
        let (tape, mut operations) = (&template.tape, Vec::new());
        let leaf = |leaf| Ok(parameters[template.parameter_at[&leaf]]);
        let outputs = tape.interpret(leaf, |index, inputs| {
            let (inputs, results) =
                (Vec::from_iter(inputs.iter().map(|&&input| input)), tape.outputs(index).len());
            let operation = match &tape.steps[index].node().op {
                Op::Primitive(primitive) => Operation::Primitive(primitive.clone()),
                Op::Control(control) => {
                    let programs = control.bodies.iter().map(|body| {
                        let parameters =
                            Vec::from_iter((0..control.kind.arguments()).chain(body.captured.clone()));
                        Self::of(&body.template, &parameters, control.inputs)
                    });
                    Operation::Control(control.kind, programs.collect::<Result<_>>()?)
                }
                Op::Deferred(deferred) => Operation::Deferred(Deferred::clone(deferred)),
                // Custom rules are code, and stay behind.
                _ => return Ok(inputs[inputs.len() - results..].to_vec()),
            };
            operations.push((operation, inputs));
            count += results;
            Ok((count - results..count).collect())
        })?;
        Ok(Self { operations, outputs })
    }

    /// Records its operations. Shape inference refuses whatever a damaged file may hold.
    pub(super) fn apply(&self, mut values: Vec<Array>) -> Result<Vec<Array>> {
        for (operation, inputs) in &self.operations {
            let inputs = pick(&values, inputs)?;
            values.extend(match operation {
                // The device that it was exported on had a kernel, which this one may lack.
                Operation::Primitive(Primitive::Routine(Routine::AttentionGradient(settings))) => {
                    attention_gradient(settings, &inputs)?
                        .map_or_else(|| gradient_in_bands(settings, &inputs), Ok)?
                }
                &Operation::Primitive(Primitive::Routine(Routine::RandomBits(words))) => {
                    apply_to(Primitive::Random([words][..].into()), &inputs)?
                }
                Operation::Primitive(primitive) => {
                    Array::apply_again(primitive, &inputs.iter().collect::<Vec<_>>())?
                }
                Operation::Deferred(deferred) => deferred.expand(&inputs)?,
                Operation::Control(kind, programs) => {
                    ensure!(kind.arguments() <= inputs.len(), "[{}] It has too few inputs.", kind.name());
                    let (arguments, captured) = inputs.split_at(kind.arguments());
                    let functions = programs.iter().map(|program| -> FlatFunction {
                        Box::new(move |given| program.apply([given, captured].concat()))
                    });
                    Control::record(*kind, arguments, functions.collect())?
                }
            });
        }
        pick(&values, &self.outputs)
    }

    pub(super) fn convolves(&self) -> bool {
        let mut operations = self.operations.iter().map(|(operation, _)| operation);
        operations
            .any(|operation| matches!(operation, Operation::Primitive(Primitive::Routine(Routine::Conv(_)))))
    }

    /// How deeply its loops and branches nest.
    pub(super) fn depth(&self) -> usize {
        self.nested().map(|program| 1 + program.depth()).max().unwrap_or(0)
    }

    /// The name of a custom kernel in it, at any depth.
    pub(super) fn custom_kernel(&self) -> Option<String> {
        let own = self.operations.iter().find_map(|(operation, _)| match operation {
            Operation::Primitive(kernel @ Primitive::Routine(Routine::Custom(_))) => Some(kernel.name()),
            _ => None,
        });
        own.or_else(|| self.nested().find_map(Self::custom_kernel))
    }

    fn nested(&self) -> impl Iterator<Item = &Self> {
        self.operations.iter().flat_map(|(operation, _)| match operation {
            Operation::Control(_, programs) => &programs[..],
            Operation::Primitive(_) | Operation::Deferred(_) => &[],
        })
    }
}
