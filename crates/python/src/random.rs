//! `unipool.core.random`. Without a `key`, a function splits one off the thread's own.

use pyo3::prelude::*;
use unipool::{Array, Dtype, Number, Operand, Shape, ops, random};

use crate::arguments::{Arr, Count, Dims, Type, Value, argument, or_float32};
use crate::declare::operations;
use crate::error::{Outcome, raise};
use crate::results::Out;

struct Seed(u64);

argument!(Seed, |object| match u64::try_from(object.extract::<i128>()?) {
    Ok(seed) => Ok(Self(seed)),
    Err(_) => raise!(PyTypeError, "a seed is an integer from 0 to 2**64 - 1, not {object}"),
});

/// The key that belongs to `seed`.
#[pyfunction]
#[pyo3(name = "key")]
fn key_of(seed: Seed) -> Outcome<Out> {
    Ok(Out(random::key(seed.0)?))
}

/// Makes this thread's numbers from now on depend on `seed` alone.
#[pyfunction]
#[pyo3(name = "seed")]
fn set_seed(seed: Seed) -> Outcome<()> {
    Ok(random::seed(seed.0)?)
}

/// A list of one array, the calling thread's key. `compile` can capture it.
#[pyclass(name = "_RandomState", module = "unipool.core.random", frozen, sequence)]
pub struct State;

#[pymethods]
impl State {
    fn __len__(&self) -> usize {
        1
    }

    fn __getitem__(&self, index: isize) -> Outcome<Out> {
        if !matches!(index, 0 | -1) {
            raise!(PyIndexError, "the random state has one key, so none at {index}");
        }
        Ok(Out(random::state()?))
    }

    fn __setitem__(&self, index: isize, key: Arr) -> Outcome<()> {
        self.__getitem__(index)?;
        Ok(random::set_state(&key)?)
    }
}

/// `loc + scale * draws`, in the dtype of the draws.
fn placed(draws: Array, loc: Option<Value>, scale: Option<Value>) -> unipool::Result<Array> {
    let dtype = draws.dtype();
    let scaled =
        scale.map_or(Ok(draws.clone()), |scale| ops::multiply(&draws, ops::astype(scale, dtype)?))?;
    loc.map_or(Ok(scaled.clone()), |loc| ops::add(ops::astype(loc, dtype)?, &scaled))
}

/// The shape that was given, or else the one that the parameters broadcast to.
fn shape_for(shape: Option<Dims>, parameters: &[&Value]) -> unipool::Result<Shape> {
    let shapes =
        parameters.iter().map(|value| if let Value::Array(array) = value { array.shape() } else { &[] });
    shape.map_or_else(|| ops::broadcast_shapes(shapes), |shape| Ok(shape.0))
}

operations! {
    /// `num` independent keys from one, as the rows of a matrix.
    fn split(key: Arr, num: Count = (Count(2), "2")) => random::split(&key, num.0);
    /// Uniform from `low` up to `high`, which broadcast to `shape`.
    fn uniform(
        low: Value = (Value::int(0), "0"), high: Value = (Value::int(1), "1"), shape: Dims = (Dims::default(), "()"),
        dtype: Option<Type> = None, key: Option<Arr> = None
    ) => random::uniform(low, high, &shape, or_float32(dtype), key.as_deref());
    /// Normal, by default with mean zero and deviation one.
    fn normal(
        shape: Dims = (Dims::default(), "()"), dtype: Option<Type> = None, loc: Option<Value> = None,
        scale: Option<Value> = None, key: Option<Arr> = None
    ) => placed(random::normal(&shape, or_float32(dtype), key.as_deref())?, loc, scale);
    /// Standard normal, but only between `lower` and `upper`.
    fn truncated_normal(lower: Value, upper: Value, shape: Option<Dims> = None, dtype: Option<Type> = None, key: Option<Arr> = None)
        => random::truncated_normal(&lower, &upper, &shape_for(shape, &[&lower, &upper])?, or_float32(dtype), key.as_deref());
    /// float32 vectors along a new last axis, normal with `mean` and the covariance `cov`.
    fn multivariate_normal(mean: Arr, cov: Arr, shape: Dims = (Dims::default(), "()"), dtype: Option<Type> = None, key: Option<Arr> = None)
        => match or_float32(dtype) {
            Dtype::F32 => random::multivariate_normal(&mean, &cov, &shape, key.as_deref()),
            other => raise!(PyValueError, "[multivariate_normal] The dtype must be float32, not {other}."),
        };
    /// Gumbel's distribution, with location zero and scale one.
    fn gumbel(shape: Dims = (Dims::default(), "()"), dtype: Option<Type> = None, key: Option<Arr> = None)
        => random::gumbel(&shape, or_float32(dtype), key.as_deref());
    /// Laplace's distribution.
    fn laplace(shape: Dims = (Dims::default(), "()"), dtype: Option<Type> = None, loc: f64 = 0.0, scale: f64 = 1.0, key: Option<Arr> = None)
        => placed(random::laplace(&shape, or_float32(dtype), key.as_deref())?, Some(Value::float(loc)), Some(Value::float(scale)));
    /// Exponential with the mean `scale`.
    fn exponential(shape: Dims = (Dims::default(), "()"), dtype: Option<Type> = None, scale: Option<Value> = None, key: Option<Arr> = None)
        => placed(random::exponential(&shape, or_float32(dtype), key.as_deref())?, None, scale);
    /// The gamma distribution with the concentration `a` and the scale one. Gradients reach `a`.
    fn gamma(a: Value, shape: Option<Dims> = None, dtype: Option<Type> = None, key: Option<Arr> = None)
        => random::gamma(&a, &shape_for(shape, &[&a])?, or_float32(dtype), key.as_deref());
    /// The beta distribution with the concentrations `a` and `b`.
    fn beta(a: Value, b: Value, shape: Option<Dims> = None, dtype: Option<Type> = None, key: Option<Arr> = None)
        => random::beta(&a, &b, &shape_for(shape, &[&a, &b])?, or_float32(dtype), key.as_deref());
    /// Vectors that sum to one, by the concentrations in the last axis of `alpha`, whose others broadcast to `shape`.
    fn dirichlet(alpha: Value, shape: Option<Dims> = None, dtype: Option<Type> = None, key: Option<Arr> = None) => {
        let alpha = alpha.array()?;
        let batch = &alpha.shape()[..alpha.ndim().saturating_sub(1)];
        random::dirichlet(&alpha, shape.as_deref().unwrap_or(batch), or_float32(dtype), key.as_deref())
    };
    /// Poisson's distribution with the mean `lam`, by default in int32.
    fn poisson(lam: Value, shape: Option<Dims> = None, dtype: Option<Type> = None, key: Option<Arr> = None)
        => random::poisson(&lam, &shape_for(shape, &[&lam])?, dtype.map_or(Dtype::I32, |dtype| dtype.0), key.as_deref());
    /// Integers, by default int32, from `low` up to but not including `high`.
    fn randint(low: Value, high: Value, shape: Dims = (Dims::default(), "()"), dtype: Option<Type> = None, key: Option<Arr> = None)
        => random::randint(low, high, &shape, dtype.map_or(Dtype::I32, |dtype| dtype.0), key.as_deref());
    /// True with probability `p`.
    fn bernoulli(p: Value = (Value::float(0.5), "0.5"), shape: Option<Dims> = None, key: Option<Arr> = None)
        => random::bernoulli(p.arg(), &shape_for(shape, &[&p])?, key.as_deref());
    /// uint32 indices along `axis`, drawn with the probabilities `softmax(logits)`.
    ///
    /// The other axes broadcast to `shape`; or `num_samples` draws from each make a new last axis.
    fn categorical(logits: Arr, axis: isize = -1, shape: Option<Dims> = None, num_samples: Option<Count> = None, key: Option<Arr> = None)
        => match (shape, num_samples) {
            (shape, None) => random::categorical(&logits, axis, shape.as_deref(), key.as_deref()),
            (None, Some(count)) => random::categorical_samples(&logits, axis, count.0, key.as_deref()),
            _ => raise!(PyValueError, "[categorical] It takes a shape or num_samples, not both."),
        };
    /// The integers below `x`, or the entries of an array's `axis`, in random order.
    fn permutation(x: Value, axis: isize = 0, key: Option<Arr> = None) => match x {
        Value::Array(array) => random::shuffle(&array, axis, key.as_deref()),
        Value::Number(Number::Int(count @ 0..)) => random::permutation(count.try_into().unwrap_or(usize::MAX), key.as_deref()),
        Value::Number(_) => raise!(PyValueError, "[permutation] It takes an array or a count."),
    };
}

pub fn register_all(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: key_of, set_seed);
    module.add("state", State)?;
    register(module)
}
