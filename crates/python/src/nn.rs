//! The formulas of `unipool-nn` that `unipool.nn` and `unipool.optimizers` are built on.

use pyo3::prelude::*;
use unipool::{Array, Result};
use unipool_nn::losses::each;
use unipool_nn::steps::Step;
use unipool_nn::{self as nn, Gru, Interpolation, Lstm, Rnn, Upsample};

use crate::arguments::{Arr, Ints, Many, Value, argument};
use crate::callback::call;
use crate::declare::operations;
use crate::error::{Outcome, raise};
use crate::results::{Out, Tuple};

/// Whatever an elementwise operation takes, as an array.
struct Input(Array);

argument!(Input, |object| Ok(Self(object.extract::<Value>()?.array()?)));

/// `(weight, gradient, rate)`.
struct Start(Step);

argument!(Start, |object| {
    let (Input(weight), Input(gradient), Input(rate)) = object.extract()?;
    Ok(Self(Step { weight, gradient, rate }))
});

/// The next weight, and then the next running values.
fn stepped<const COUNT: usize>(
    running: [Input; COUNT],
    step: impl FnOnce(&mut [Array; COUNT]) -> Result<Array>,
) -> Result<Tuple> {
    let mut running = running.map(|value| value.0);
    let weight = step(&mut running)?;
    Ok(Tuple([weight].into_iter().chain(running).collect()))
}

fn optional(input: Option<Input>) -> Option<Array> {
    input.map(|input| input.0)
}

macro_rules! formulas {
    (activations: $($name:ident($($setting:ident),*))*; $($rest:tt)*) => {
        operations! {
            $(#[doc = " An activation."] fn $name(x: Input, $($setting: Value,)* *) => nn::$name(&x.0, $($setting),*);)*
            $($rest)*
        }
    };
}

formulas! {
    activations: relu2() relu6() leaky_relu(slope) prelu(slope) elu(alpha) celu(alpha) selu() silu() gelu()
        gelu_approx() gelu_fast_approx() softsign() log_sigmoid() mish() hardswish() hard_tanh(least, greatest)
        hard_shrink(margin) softshrink(margin);
    /// An activation.
    fn log_softmax(x: Input, axes: Option<Ints>, *) => nn::log_softmax(&x.0, axes);
    /// An activation.
    fn glu(x: Input, axis: isize, *) => nn::glu(&x.0, axis);

    /// Mean zero and variance one over `axes`.
    fn standardize(x: Arr, axes: Ints, eps: f64, *) => nn::standardize(&x, axes, eps);
    /// That, the mean and the variance.
    fn standardize_with_moments(x: Arr, axes: Ints, eps: f64, *) -> Tuple =>
        nn::standardize_with_moments(&x, axes, eps).map(|(y, [mean, variance])| Tuple(vec![y, mean, variance]));
    /// The result of `Upsample`.
    fn upsample(x: Arr, factors: Many<f64>, mode: &str, align_corners: bool, antialias: bool, *) => {
        let interpolation = match mode {
            "nearest" => Interpolation::Nearest,
            "linear" => Interpolation::Linear,
            "cubic" => Interpolation::Cubic,
            _ => raise!(PyValueError, "[Upsample] There is no mode {mode:?}."),
        };
        Upsample { factors: factors.0, interpolation, align_corners, antialias }.forward(&x)
    };
    /// The result of a dropout layer.
    fn dropout(x: Input, probability: f64, spatial_axes: usize, *) => nn::channel_dropout(&x.0, probability, spatial_axes);
    /// The states of an `RNN`.
    fn rnn(x: Input, weights: [Arr; 2], bias: Option<Input>, hidden: Option<Input>, activation: &Bound<'_, PyAny>, *) => {
        let [input_weight, state_weight] = weights.map(|weight| weight.0);
        let activate = |sum: &Array| -> Outcome<_> { Ok(call(activation, (Out(sum.clone()),), None)?.extract::<Input>()?.0) };
        let layer = Rnn { input_weight, state_weight, bias: optional(bias) };
        layer.forward_with(&x.0, optional(hidden).as_ref(), |sum| Ok(activate(sum)?))
    };
    /// The states of a `GRU`.
    fn gru(x: Input, weights: [Arr; 2], biases: [Option<Input>; 2], hidden: Option<Input>, *) => {
        let [input_weight, state_weight] = weights.map(|weight| weight.0);
        let [bias, candidate_bias] = biases.map(optional);
        Gru { input_weight, state_weight, bias, candidate_bias }.forward(&x.0, optional(hidden).as_ref())
    };
    /// The hidden and cell states of an `LSTM`.
    fn lstm(x: Input, weights: [Arr; 2], bias: Option<Input>, states: [Option<Input>; 2], *) -> (Array, Array) => {
        let [input_weight, state_weight] = weights.map(|weight| weight.0);
        let [hidden, cell] = states.map(optional);
        Lstm { input_weight, state_weight, bias: optional(bias) }.forward(&x.0, hidden.as_ref(), cell.as_ref())
    };

    /// A loss.
    fn cross_entropy(logits: Input, targets: Input, axis: isize, smoothing: f64, *)
        => each::cross_entropy(&logits.0, &targets.0, axis, smoothing);
    /// A loss.
    fn binary_cross_entropy(inputs: Input, targets: Input, with_logits: bool, *) => match with_logits {
        true => each::binary_cross_entropy(&inputs.0, &targets.0),
        false => each::binary_cross_entropy_of_probabilities(&inputs.0, &targets.0),
    };
    /// A loss.
    fn negative_log_likelihood(inputs: Input, targets: Input, axis: isize, *)
        => each::negative_log_likelihood(&inputs.0, &targets.0, axis);
    /// A loss.
    fn gaussian(means: Input, targets: Input, variances: Input, eps: Value, *)
        => each::gaussian(&means.0, &targets.0, &variances.0, eps);
    /// A loss.
    fn kl_divergence(inputs: Input, targets: Input, axis: Option<Ints>, *)
        => each::kl_divergence(&inputs.0, &targets.0, axis);
    /// A loss.
    fn smooth_l1(inputs: Input, targets: Value, beta: f64, *) => each::smooth_l1(&inputs.0, targets, beta);
    /// A loss.
    fn huber(inputs: Value, targets: Value, delta: Value, *) => each::huber(inputs, targets, delta);
    /// A loss.
    fn log_cosh(inputs: Value, targets: Value, *) => each::log_cosh(inputs, targets);
    /// A loss.
    fn hinge(inputs: Value, targets: Value, *) => each::hinge(inputs, targets, 1);
    /// A loss.
    fn margin_ranking(first: Input, second: Input, targets: Input, margin: Value, *)
        => each::margin_ranking(&first.0, &second.0, &targets.0, margin);
    /// A loss.
    fn triplet(points: [Input; 3], axis: Option<Ints>, p: f64, margin: Value, eps: Value, *)
        => each::triplet(points.each_ref().map(|point| &point.0), axis, p, margin, eps);
    /// A loss.
    fn cosine_similarity(a: Input, b: Input, axis: Option<Ints>, eps: Value, *)
        => each::cosine_similarity(&a.0, &b.0, axis, eps);

    /// The weight after decoupled decay.
    fn decayed(start: Start, decay: Value, *) => start.0.decayed(decay).map(|step| step.weight);
    /// An optimizer's step.
    fn sgd(start: Start, v: Option<Input>, momentum: f64, decay: f64, dampening: f64, nesterov: bool, *) -> Tuple => {
        let step = start.0.penalised(decay)?;
        match v {
            Some(v) => stepped([v], |[v]| step.momentum(v, momentum, dampening, nesterov)),
            None => stepped([], |_| step.along(&step.gradient)),
        }
    };
    /// An optimizer's step.
    fn rmsprop(start: Start, v: Input, alpha: Value, eps: Value, *) -> Tuple
        => stepped([v], |[v]| start.0.rmsprop(v, alpha, eps));
    /// An optimizer's step.
    fn adagrad(start: Start, v: Input, eps: Value, *) -> Tuple => stepped([v], |[v]| start.0.adagrad(v, eps));
    /// An optimizer's step.
    fn adadelta(start: Start, u: Input, v: Input, rho: Value, eps: Value, *) -> Tuple
        => stepped([u, v], |running| start.0.adadelta(running, rho, eps));
    /// An optimizer's step.
    fn adam(start: Start, m: Input, v: Input, betas: [Value; 2], eps: Value, shares: Option<[Arr; 2]>, *) -> Tuple => {
        let shares = shares.as_ref().map(|[first, second]| [&first.0, &second.0]);
        stepped([m, v], |running| start.0.adam(running, betas, eps, shares))
    };
    /// An optimizer's step.
    fn adamax(start: Start, m: Input, v: Input, betas: [Value; 2], eps: Value, *) -> Tuple
        => stepped([m, v], |running| start.0.adamax(running, betas, eps));
    /// An optimizer's step.
    fn adafactor(
        start: Start, squares: Vec<Input>, momentum: Option<(Input, Value)>, steps: Arr, decay_rate: Value,
        eps: [Value; 2], clip_threshold: Value, decay: Value, relative: bool, scaled: bool, *
    ) -> Tuple => {
        let step = if relative { start.0.relative(&steps)? } else { start.0 };
        let step = if scaled { step.scaled(&eps[1])? } else { step }.decayed(decay)?;
        let mut squares = Vec::from_iter(squares.into_iter().map(|array| array.0));
        let (mut mean, beta) = momentum.map(|(mean, beta)| (mean.0, beta)).unzip();
        let weight = step.adafactor(&mut squares, (&steps, decay_rate), &eps[0], clip_threshold, mean.as_mut().zip(beta));
        weight.map(|weight| Tuple([weight].into_iter().chain(squares).chain(mean).collect()))
    };
    /// An optimizer's step.
    fn lion(start: Start, m: Input, betas: [Value; 2], decay: Value, *) -> Tuple
        => stepped([m], |[m]| start.0.decayed(decay)?.lion(m, betas));
    /// An optimizer's step.
    fn muon(start: Start, v: Input, momentum: Value, decay: f64, nesterov: bool, iterations: usize, *) -> Tuple
        => stepped([v], |[v]| start.0.penalised(decay)?.muon(v, momentum, nesterov, iterations));
}
