//! The optimizers and their settings.

use std::hash::Hasher;

use unipool::transforms::Tree;
use unipool::{Array, Dtype, Result, ops};

use super::{Memory, Optimizer, take_step};
use crate::error::ensure;
use crate::{Module, Parameters};

macro_rules! optimizer {
    (
        $(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty = $default:expr,)* }
        |$step:ident, $memory:ident| $body:expr
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            /// The size of a step. To follow a schedule, see [`Self::set_rate_factor`].
            pub learning_rate: f64,
            $(
                $(#[$field_doc])*
                #[doc = concat!("By default `", stringify!($default), "`.")]
                pub $field: $type,
            )*
            rate_factor: Option<Array>,
            state: Parameters,
        }

        impl $name {
            /// With the default settings.
            pub fn new(learning_rate: f64) -> Self {
                Self { learning_rate, $($field: $default,)* rate_factor: None, state: Parameters::new() }
            }

            /// Has the next steps take `factor` times the learning rate. Unlike the settings, it is an argument
            /// of a compiled step, so following a [schedule](crate::schedules) traces nothing again.
            pub fn set_rate_factor(&mut self, factor: f64) -> Result<()> {
                self.rate_factor = Some(Array::constant(factor as f32)?);
                Ok(())
            }
        }

        impl Optimizer for $name {
            fn update(&mut self, model: &mut impl Module, gradients: &Parameters) -> Result<()> {
                let Self { $($field,)* .. } = *self;
                let rate = (self.learning_rate, self.rate_factor.as_ref());
                self.state = take_step(model, gradients, rate, self.state.clone(), |$step, $memory| $body)?;
                Ok(())
            }

            fn state(&self) -> &Parameters {
                &self.state
            }

            fn set_state(&mut self, state: Parameters) {
                self.state = state;
            }
        }

        impl Tree for $name {
            fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
                Self { state: self.state.map(replace), rate_factor: Tree::map(&self.rate_factor, replace), ..*self }
            }

            fn describe(&self, state: &mut dyn Hasher) {
                self.learning_rate.settings(state);
                $(self.$field.settings(state);)*
                self.rate_factor.describe(state);
                self.state.describe(state);
            }
        }
    };
}

optimizer! {
    /// Stochastic gradient descent.
    Sgd {
        /// The share of the last step's direction that is kept.
        momentum: f64 = 0.0,
        /// The multiple of each parameter that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// Whether the step looks ahead along the momentum.
        nesterov: bool = false,
    }
    |step, memory| {
        let step = step.penalised(weight_decay)?;
        if momentum == 0.0 {
            return step.along(&step.gradient);
        }
        memory.with(["v"], |[v]| step.momentum(v, momentum, 0.0, nesterov))
    }
}

optimizer! {
    /// Adam with decoupled weight decay, and with the moments corrected for their start at zero. Without the
    /// decay it is Adam.
    AdamW {
        /// How slowly the averages of the gradient and of its square change.
        betas: [f64; 2] = [0.9, 0.999],
        /// What is added to the root of the latter.
        eps: f64 = 1e-8,
        /// Each step shrinks the parameters by this times the learning rate.
        weight_decay: f64 = 0.01,
    }
    |step, memory| {
        let steps = count(memory)?.astype(step.weight.dtype())?;
        let share = |beta: f64| {
            ensure!((0.0..1.0).contains(&beta), "[AdamW] A beta must be in [0, 1), not {beta}.");
            steps.multiply(beta.ln())?.expm1()?.negative()
        };
        let shares = [&share(betas[0])?, &share(betas[1])?];
        memory.with(["m", "v"], |moments| step.decayed(weight_decay)?.adam(moments, betas, eps, Some(shares)))
    }
}

/// The steps of one parameter, this one included. It may have gradients in only some steps.
fn count(memory: &mut Memory<'_>) -> Result<Array> {
    let steps = memory.recall("step", &ops::zeros(&[], Dtype::U32)?)?.add(1)?;
    memory.keep("step", steps.clone());
    Ok(steps)
}

optimizer! {
    /// Adam with the greatest recent gradient in the place of the root mean square.
    Adamax {
        /// How slowly the average and the greatest gradient change.
        betas: [f64; 2] = [0.9, 0.999],
        /// What is added to the latter.
        eps: f64 = 1e-8,
    }
    |step, memory| memory.with(["m", "v"], |moments| step.adamax(moments, betas, eps))
}

optimizer! {
    /// Divides the gradient by its running root mean square.
    RmsProp {
        /// How slowly that changes.
        alpha: f64 = 0.99,
        /// What is added to it.
        eps: f64 = 1e-8,
    }
    |step, memory| memory.with(["v"], |[v]| step.rmsprop(v, alpha, eps))
}

optimizer! {
    /// Divides the gradient by the root of the sum of all its squares so far.
    Adagrad {
        /// What is added to that.
        eps: f64 = 1e-8,
    }
    |step, memory| memory.with(["v"], |[v]| step.adagrad(v, eps))
}

optimizer! {
    /// Scales the gradient by the ratio of the running root mean squares of past steps and gradients.
    AdaDelta {
        /// How slowly those change.
        rho: f64 = 0.9,
        /// What is added to the mean squares.
        eps: f64 = 1e-6,
    }
    |step, memory| memory.with(["u", "v"], |moments| step.adadelta(moments, rho, eps))
}

optimizer! {
    /// Like Adam, but keeps only the row and column means of a matrix's squared gradients. Its usual rate is 0.01.
    Adafactor {
        /// What is added to the squares, and the least that `scale_parameter` multiplies by.
        eps: [f64; 2] = [1e-30, 1e-3],
        /// The greatest root mean square of a step, before the rate.
        clip_threshold: f64 = 1.0,
        /// The means keep the share `1 - steps^decay_rate` of themselves.
        decay_rate: f64 = -0.8,
        /// How slowly a running mean of the steps changes. With zero there is none.
        momentum: f64 = 0.0,
        /// As in [`AdamW`].
        weight_decay: f64 = 0.0,
        /// Whether the rate is multiplied by the root mean square of each parameter.
        scale_parameter: bool = true,
        /// Whether the rate is at most `1 / sqrt(steps)`.
        relative_step: bool = true,
    }
    |step, memory| {
        let steps = count(memory)?.astype(step.weight.dtype())?;
        let step = if relative_step { step.relative(&steps)? } else { step };
        let step = if scale_parameter { step.scaled(eps[1])? } else { step }.decayed(weight_decay)?;
        let (names, shapes): (&[_], _) = match *step.weight.shape() {
            [ref outer @ .., rows, columns] => {
                (&["exp_avg_sq_row", "exp_avg_sq_col"], vec![[outer, &[rows]].concat(), [outer, &[columns]].concat()])
            }
            ref shape => (&["exp_avg_sq"], vec![shape.to_vec()]),
        };
        let recall = |(name, shape): (&&str, Vec<usize>)| memory.recall(name, &ops::zeros(&shape, steps.dtype())?);
        let mut squares = names.iter().zip(shapes).map(recall).collect::<Result<Vec<_>>>()?;
        let mut take = |mean: Option<&mut Array>| {
            step.adafactor(&mut squares, (&steps, decay_rate), eps[0], clip_threshold, mean.zip(Some(momentum)))
        };
        let weight = if momentum == 0.0 { take(None) } else { memory.with(["exp_avg"], |[mean]| take(Some(mean))) };
        names.iter().zip(squares).for_each(|(name, value)| memory.keep(name, value));
        weight
    }
}

optimizer! {
    /// Steps by the sign of a mix of the gradient and its running mean.
    Lion {
        /// The share of the mean in that mix, and how slowly it changes.
        betas: [f64; 2] = [0.9, 0.99],
        /// As in [`AdamW`].
        weight_decay: f64 = 0.0,
    }
    |step, memory| memory.with(["m"], |[m]| step.decayed(weight_decay)?.lion(m, betas))
}

optimizer! {
    /// Momentum whose step for a matrix is made nearly orthogonal. Vectors get plain momentum.
    Muon {
        /// How slowly the running mean of the gradient changes.
        momentum: f64 = 0.95,
        /// As in [`Sgd`].
        weight_decay: f64 = 0.01,
        /// As in [`Sgd`].
        nesterov: bool = true,
        /// The number of Newton-Schulz iterations.
        iterations: usize = 5,
    }
    |step, memory| memory.with(["v"], |[v]| step.penalised(weight_decay)?.muon(v, momentum, nesterov, iterations))
}
