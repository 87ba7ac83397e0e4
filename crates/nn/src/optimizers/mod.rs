//! Optimizers, which turn gradients into new parameters.

mod kinds;
pub mod steps;

pub use kinds::{AdaDelta, Adafactor, Adagrad, AdamW, Adamax, Lion, Muon, RmsProp, Sgd};
use unipool::{Array, Dtype, Result, ops};

use self::steps::Step;
use crate::checkpoint::check_fit;
use crate::error::ensure;
use crate::{Module, Parameters};

/// A rule for one step of training. Steps are computed, and state is kept, in `float32` or wider.
///
/// Optimizers are [`Tree`](unipool::transforms::Tree)s, so a whole step can be compiled. It is traced again when a setting changes.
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

/// One parameter's part of an optimizer's state.
struct Memory<'a> {
    parameter: &'a str,
    /// What its running values start as.
    zeros: Array,
    state: &'a mut Parameters,
}

impl Memory<'_> {
    fn recall(&self, name: &str, first: &Array) -> Result<Array> {
        let name = format!("{}.{name}", self.parameter);
        let old = self.state.get(&name).unwrap_or(first);
        ensure!(old.shape() == first.shape(), "[update] The state {name} is {old:?}, not {first:?}.");
        Ok(old.clone())
    }

    fn keep(&mut self, name: &str, value: Array) {
        self.state.insert(format!("{}.{name}", self.parameter), value);
    }

    /// Lets `step` update the running values of these `names`.
    fn with<const COUNT: usize>(
        &mut self,
        names: [&str; COUNT],
        step: impl FnOnce(&mut [Array; COUNT]) -> Result<Array>,
    ) -> Result<Array> {
        let mut values = names.map(|_| self.zeros.clone());
        for (name, value) in names.iter().zip(&mut values) {
            *value = self.recall(name, value)?;
        }
        let weight = step(&mut values)?;
        names.iter().zip(values).for_each(|(name, value)| self.keep(name, value));
        Ok(weight)
    }
}

/// Applies `rule` to each parameter that has a gradient, and gives the new state.
fn take_step(
    model: &mut impl Module,
    gradients: &Parameters,
    (rate, factor): (f64, Option<&Array>),
    mut state: Parameters,
    rule: impl Fn(Step, &mut Memory<'_>) -> Result<Array>,
) -> Result<Parameters> {
    let (old, mut new) = (model.trainable_parameters(), Parameters::new());
    check_fit("update", &old, gradients, false)?;
    for (name, gradient) in gradients {
        let dtype = old[name].dtype();
        let wide = dtype.widened();
        let rate =
            factor.map_or_else(|| ops::astype(rate, wide), |factor| factor.astype(wide)?.multiply(rate))?;
        let step = Step { weight: old[name].astype(wide)?, gradient: gradient.astype(wide)?, rate };
        let mut memory = Memory { parameter: name, zeros: step.weight.zeros_like()?, state: &mut state };
        new.insert(name.clone(), rule(step, &mut memory)?.astype(dtype)?);
    }
    model.update(&new).map(|()| state)
}

/// Scales `gradients` down, if need be, so that their joint Euclidean norm is at most `limit`. Returns the norm
/// that they had.
pub fn clip_gradient_norm(gradients: &mut Parameters, limit: f64) -> Result<Array> {
    ensure!(limit > 0.0, "[clip_gradient_norm] The limit must be positive, not {limit}.");
    // Sums that do not wait for each other share a kernel.
    let mut squares = vec![ops::zeros(&[], Dtype::F32)?];
    for gradient in gradients.values() {
        squares.push(gradient.astype(gradient.dtype().widened())?.abs()?.square()?.sum(.., false)?);
    }
    let norm = ops::stack(&squares, 0)?.sum(.., false)?.sqrt()?;
    let factor = ops::divide(limit, &norm)?.minimum(1)?;
    for gradient in gradients.values_mut() {
        *gradient = gradient.multiply(&factor)?.astype(gradient.dtype())?;
    }
    Ok(norm)
}
