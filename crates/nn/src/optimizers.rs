//! Optimizers, which turn gradients into new parameters.

use std::hash::Hasher;

use unipool::bridge::ensure;
use unipool::ops::{self, add, astype, divide, multiply, subtract};
use unipool::transforms::Tree;
use unipool::{Array, Dtype, Result};

use crate::checkpoint::check_fit;
use crate::{Module, Parameters};

/// A rule for one step of training. Steps are computed, and state is kept, in `float32` or wider.
///
/// Optimizers are [`Tree`]s, so a whole step can be compiled. It is traced again when a setting changes.
pub trait Optimizer {
    /// Takes a step for the parameters that have `gradients`. Like all operations, it only records the work.
    ///
    /// # Errors
    /// If a gradient fits no parameter. Then nothing changes.
    fn update(&mut self, model: &mut impl Module, gradients: &Parameters) -> Result<()>;

    /// What it remembers between steps. Save that beside the model to resume training.
    fn state(&self) -> &Parameters;

    /// Resumes from the [`Optimizer::state`] of an optimizer of the same kind.
    fn set_state(&mut self, state: Parameters);
}

/// Stochastic gradient descent.
#[derive(Clone, Debug)]
pub struct Sgd {
    /// The size of a step.
    pub learning_rate: f64,
    /// The share of the last step's direction that is kept; 0 by default.
    pub momentum: f64,
    /// The multiple of each parameter that is added to its gradient; 0 by default.
    pub weight_decay: f64,
    state: Parameters,
}

impl Sgd {
    /// Without momentum or decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, weight_decay: 0.0, state: Parameters::new() }
    }

    fn numbers(&self) -> [f64; 3] {
        [self.learning_rate, self.momentum, self.weight_decay]
    }

    fn step(&self, value: &Array, mut gradient: Array, memory: &mut Memory<'_>) -> Result<Array> {
        if self.weight_decay != 0.0 {
            gradient = add(gradient, multiply(value, self.weight_decay)?)?;
        }
        if self.momentum != 0.0 {
            gradient = memory.fold("v", self.momentum, gradient)?;
        }
        subtract(value, multiply(gradient, self.learning_rate)?)
    }
}

/// Adam with decoupled weight decay, and with the moments corrected for their start at zero.
#[derive(Clone, Debug)]
pub struct AdamW {
    /// The size of a step.
    pub learning_rate: f64,
    /// How slowly the averages of the gradient and of its square change; 0.9 and 0.999 by default.
    pub betas: [f64; 2],
    /// What is added to the root of the latter; 1e-8 by default.
    pub eps: f64,
    /// Each step shrinks the parameters by this times the learning rate; 0.01 by default.
    pub weight_decay: f64,
    state: Parameters,
}

impl AdamW {
    /// With the default settings.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01, state: Parameters::new() }
    }

    fn numbers(&self) -> [f64; 5] {
        [self.learning_rate, self.betas[0], self.betas[1], self.eps, self.weight_decay]
    }

    fn step(&self, value: &Array, gradient: Array, memory: &mut Memory<'_>) -> Result<Array> {
        // Counted for each parameter, since one may have gradients in only some steps.
        let steps = astype(memory.fold("step", 1, ops::ones(&[], Dtype::U32)?)?, value.dtype())?;
        let mut average = |name: &str, beta: f64, new: &Array| {
            ensure!((0.0..1.0).contains(&beta), "[AdamW] A beta must be in [0, 1), not {beta}.");
            let weight = ops::negative(ops::expm1(multiply(&steps, beta.ln())?)?)?;
            divide(memory.fold(name, beta, multiply(new, 1.0 - beta)?)?, weight)
        };
        let first = average("m", self.betas[0], &gradient)?;
        let second = average("v", self.betas[1], &ops::square(&gradient)?)?;
        let direction = divide(first, add(ops::sqrt(second)?, self.eps)?)?;
        let decayed = multiply(value, 1.0 - self.learning_rate * self.weight_decay)?;
        subtract(decayed, multiply(direction, self.learning_rate)?)
    }
}

/// One parameter's part of an optimizer's state.
struct Memory<'a> {
    parameter: &'a str,
    state: &'a mut Parameters,
}

impl Memory<'_> {
    /// `kept * old + new`, which it remembers as the next `old`. The first is zero.
    fn fold(&mut self, name: &str, kept: impl unipool::Operand, mut new: Array) -> Result<Array> {
        let name = format!("{}.{name}", self.parameter);
        if let Some(old) = self.state.get(&name) {
            ensure!(old.shape() == new.shape(), "[update] The state {name} is {old:?}, not {new:?}.");
            new = add(multiply(old, kept)?, new)?;
        }
        self.state.insert(name, new.clone());
        Ok(new)
    }
}

/// Applies `step` to each parameter that has a gradient, and gives the new state.
fn take_step(
    model: &mut impl Module,
    gradients: &Parameters,
    mut state: Parameters,
    step: impl Fn(&Array, Array, &mut Memory<'_>) -> Result<Array>,
) -> Result<Parameters> {
    let (old, mut new) = (model.trainable_parameters(), Parameters::new());
    check_fit("update", &old, gradients, false)?;
    for (name, gradient) in gradients {
        let (dtype, mut memory) = (old[name].dtype(), Memory { parameter: name, state: &mut state });
        let wide =
            step(&astype(&old[name], dtype.widened())?, astype(gradient, dtype.widened())?, &mut memory)?;
        new.insert(name.clone(), astype(wide, dtype)?);
    }
    model.update(&new).map(|()| state)
}

macro_rules! optimizers {
    ($($type:ty),*) => {$(
        impl Optimizer for $type {
            fn update(&mut self, model: &mut impl Module, gradients: &Parameters) -> Result<()> {
                let step = |value: &Array, gradient, memory: &mut Memory<'_>| self.step(value, gradient, memory);
                self.state = take_step(model, gradients, self.state.clone(), step)?;
                Ok(())
            }

            fn state(&self) -> &Parameters {
                &self.state
            }

            fn set_state(&mut self, state: Parameters) {
                self.state = state;
            }
        }

        impl Tree for $type {
            fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
                Self { state: self.state.map(replace), ..*self }
            }

            fn describe(&self, state: &mut dyn Hasher) {
                self.numbers().settings(state);
                self.state.describe(state);
            }
        }
    )*};
}

optimizers!(Sgd, AdamW);

/// Scales `gradients` down, if need be, so that their joint Euclidean norm is at most `limit`. Returns the norm
/// that they had.
pub fn clip_gradient_norm(gradients: &mut Parameters, limit: f64) -> Result<Array> {
    ensure!(limit > 0.0, "[clip_gradient_norm] The limit must be positive, not {limit}.");
    let mut squares = ops::zeros(&[], Dtype::F32)?;
    for gradient in gradients.values() {
        let magnitudes = ops::abs(astype(gradient, gradient.dtype().widened())?)?;
        squares = add(squares, ops::sum(&ops::square(magnitudes)?, .., false)?)?;
    }
    let norm = ops::sqrt(squares)?;
    let factor = ops::minimum(divide(limit, &norm)?, 1)?;
    for gradient in gradients.values_mut() {
        *gradient = astype(multiply(&*gradient, &factor)?, gradient.dtype())?;
    }
    Ok(norm)
}
