//! The gamma and Poisson distributions and their kin. Rejection sampling takes a fixed number of rounds, so that it
//! needs no loop. All of those fail less than once in ten million draws, which then gives a value near the mean.

use std::f64::consts::{SQRT_2, TAU};

use unipool_ir::{Dtype, Result, ensure};

use super::{below_one, known, next_key, parameter, split, unit};
use crate::ops::{
    self, add, astype, divide, exp, floor, greater, greater_equal, less, log, log1p, logical_and, logical_or,
    maximum, multiply, negative, select, sqrt, square, subtract, unstack,
};
use crate::{Arg, Array, Operand};

/// `count` arrays of `shape`, uniform in `(0, 1)`.
fn uniforms(
    op: &str,
    count: usize,
    shape: &[usize],
    dtype: Dtype,
    key: Option<&Array>,
) -> Result<Vec<Array>> {
    let all = unit(op, &[&[count], shape].concat(), dtype, key)?;
    unstack(&maximum(all, (1.0 - below_one(dtype)).powi(2))?, 0)
}

/// The dtype to compute draws of `dtype` in.
fn wide_float(op: &str, dtype: Dtype) -> Result<Dtype> {
    ensure!(dtype.is_float(), "[{op}] The dtype must be a real float, not {dtype}.");
    Ok(dtype.widened())
}

/// Exponential with the mean one.
pub fn exponential(shape: &[usize], dtype: Dtype, key: Option<&Array>) -> Result<Array> {
    let uniform = unit("exponential", shape, wide_float("exponential", dtype)?, key)?;
    astype(negative(log1p(negative(uniform)?)?)?, dtype)
}

/// A gamma draw as `body * exp(shrink)`, since a small concentration takes it below every float.
struct Gamma {
    body: Array,
    shrink: Array,
}

impl Gamma {
    /// Marsaglia and Tsang's method, for a concentration that is `BOOST` greater. It then rejects so seldom that
    /// the derivative of the accepted candidate is that of the distribution.
    fn draw(
        op: &str,
        concentration: Arg,
        shape: &[usize],
        dtype: Dtype,
        key: Option<&Array>,
    ) -> Result<Self> {
        const BOOST: usize = 4;
        const ROUNDS: usize = 4;
        ensure!(known(concentration).is_none_or(|a| a > 0.0), "[{op}] A concentration must be positive.");
        let wide = wide_float(op, dtype)?;
        let a = parameter(op, concentration, shape, wide)?;
        let draws = uniforms(op, BOOST + 2 * ROUNDS, shape, wide, key)?;
        let mean = add(&a, BOOST as f64 - 1.0 / 3.0)?;
        let spread = divide(ops::rsqrt(&mean)?, 3)?;
        let mut accepted = ops::zeros(&[], wide)?;
        for pair in draws[BOOST..].chunks(2) {
            let centred = maximum(subtract(multiply(&pair[0], 2)?, 1)?, -below_one(wide))?;
            let normal = multiply(ops::erfinv(centred)?, SQRT_2)?;
            let t = multiply(&normal, &spread)?;
            let cubic = multiply(add(multiply(add(&t, 3)?, &t)?, 3)?, &t)?;
            let excess = multiply(subtract(multiply(log1p(&t)?, 3)?, cubic)?, &mean)?;
            let bound = add(multiply(square(&normal)?, 0.5)?, excess)?;
            accepted = select(less(log(&pair[1])?, bound)?, normal, accepted)?;
        }
        let root = add(multiply(accepted, spread)?, 1)?;
        let body = select(greater(&a, 0)?, multiply(multiply(square(&root)?, root)?, mean)?, f64::NAN)?;
        let term = |step: usize| divide(log(&draws[step])?, add(&a, step)?);
        Ok(Self { body, shrink: (1..BOOST).try_fold(term(0)?, |sum, step| add(sum, term(step)?))? })
    }

    fn logarithm(self) -> Result<Array> {
        add(log(self.body)?, self.shrink)
    }
}

/// The gamma distribution with the scale one. `concentration` broadcasts to `shape`, and gradients reach it. Where
/// an array of them is not positive, the draw is NaN.
pub fn gamma(
    concentration: impl Operand,
    shape: &[usize],
    dtype: Dtype,
    key: Option<&Array>,
) -> Result<Array> {
    let Gamma { body, shrink } = Gamma::draw("gamma", concentration.arg(), shape, dtype, key)?;
    astype(multiply(body, exp(shrink)?)?, dtype)
}

/// The beta distribution, with concentrations as for [`gamma`].
pub fn beta(
    a: impl Operand,
    b: impl Operand,
    shape: &[usize],
    dtype: Dtype,
    key: Option<&Array>,
) -> Result<Array> {
    let keys = unstack(&split(&key.cloned().map_or_else(next_key, Ok)?, 2)?, 0)?;
    let side = |concentration, key| Gamma::draw("beta", concentration, shape, dtype, Some(key))?.logarithm();
    astype(ops::sigmoid(subtract(side(a.arg(), &keys[0])?, side(b.arg(), &keys[1])?)?)?, dtype)
}

/// Vectors that sum to one, by the `concentrations` of the last axis. The other axes broadcast to `shape`.
pub fn dirichlet(
    concentrations: &Array,
    shape: &[usize],
    dtype: Dtype,
    key: Option<&Array>,
) -> Result<Array> {
    ensure!(concentrations.ndim() > 0, "[dirichlet] The concentrations need at least one axis.");
    let shape = [shape, &concentrations.shape()[concentrations.ndim() - 1..]].concat();
    let draws = Gamma::draw("dirichlet", concentrations.arg(), &shape, dtype, key)?;
    astype(ops::softmax(&draws.logarithm()?, -1)?, dtype)
}

/// From this mean on Poisson's distribution is drawn by rejection, and below it by inversion.
const LARGE_MEAN: f64 = 10.0;

/// Poisson's distribution, whose `mean` broadcasts to `shape`. Where an array of them is negative or NaN, the draw
/// is -1. Draws that `dtype` cannot hold give its greatest value.
pub fn poisson(mean: impl Operand, shape: &[usize], dtype: Dtype, key: Option<&Array>) -> Result<Array> {
    const ROUNDS: usize = 12;
    let given = known(mean.arg());
    ensure!(given.is_none_or(|mean| mean >= 0.0), "[poisson] The mean cannot be negative or NaN.");
    ensure!(
        dtype.is_integer() || dtype.is_float(),
        "[poisson] The dtype must be a real number, not {dtype}."
    );
    let wide = if mean.arg().dtype() == Dtype::F64 { Dtype::F64 } else { Dtype::F32 };
    let mean = ops::stop_gradient(&parameter("poisson", mean.arg(), shape, wide)?)?;
    let draws = uniforms("poisson", 2 * ROUNDS, shape, wide, key)?;
    let counts = match given {
        Some(known) if known < LARGE_MEAN => by_inversion(&mean, &draws[0])?,
        Some(_) => by_rejection(&mean, &draws)?,
        None => {
            select(less(&mean, LARGE_MEAN)?, by_inversion(&mean, &draws[0])?, by_rejection(&mean, &draws)?)?
        }
    };
    let greatest =
        dtype.integer_range().map_or(i64::MAX, |(_, greatest)| greatest.try_into().unwrap_or(i64::MAX));
    astype(select(greater_equal(mean, 0)?, ops::minimum(counts, greatest)?, -1)?, dtype)
}

fn by_inversion(mean: &Array, uniform: &Array) -> Result<Array> {
    let mut mass = exp(negative(mean)?)?;
    let (mut below, mut count) = (mass.clone(), Array::constant(0)?);
    for value in 1..36 {
        mass = divide(multiply(mass, mean)?, value)?;
        // Rounding may keep the sum short of one, which must not make the far tail likely.
        let is_beyond = logical_and(
            greater(uniform, &below)?,
            logical_or(greater(&mass, 1e-9)?, greater(mean, value)?)?,
        )?;
        (count, below) = (add(count, is_beyond)?, add(below, &mass)?);
    }
    astype(count, Dtype::I64)
}

/// Hörmann's transformed rejection (PTRS). It counts from the whole part of the mean, so that no digit is lost.
fn by_rejection(mean: &Array, draws: &[Array]) -> Result<Array> {
    let whole = floor(mean)?;
    let fraction = subtract(mean, &whole)?;
    let b = add(multiply(sqrt(mean)?, 2.53)?, 0.931)?;
    let a = subtract(multiply(&b, 0.02483)?, 0.059)?;
    let scale = add(divide(1.1328, subtract(&b, 3.4)?)?, 1.1239)?;
    let mut accepted = ops::zeros(&[], mean.dtype())?;
    for pair in draws.chunks(2) {
        let centred = subtract(&pair[0], 0.5)?;
        let margin = subtract(0.5, ops::abs(&centred)?)?;
        let stretch = add(divide(multiply(&a, 2)?, &margin)?, &b)?;
        let offset = floor(add(multiply(stretch, centred)?, add(&fraction, 0.43)?)?)?;
        let hat = divide(multiply(&pair[1], &scale)?, add(divide(&a, square(margin)?)?, &b)?)?;
        let mass = log_mass(mean, &add(&whole, &offset)?, &subtract(&offset, &fraction)?)?;
        accepted = select(less(log(hat)?, mass)?, offset, accepted)?;
    }
    add(astype(ops::minimum(whole, 2f64.powi(62))?, Dtype::I64)?, astype(accepted, Dtype::I64)?)
}

/// The logarithm of the probability of `count`, which is `excess` above the mean, by Stirling's series. It is NaN
/// for a negative count.
fn log_mass(mean: &Array, count: &Array, excess: &Array) -> Result<Array> {
    let deviance = subtract(multiply(count, log1p(divide(excess, mean)?)?)?, excess)?;
    let correction = divide(subtract(1.0 / 12.0, divide(1.0 / 360.0, square(count)?)?)?, count)?;
    let ordinary = add(add(multiply(log(multiply(count, TAU)?)?, 0.5)?, correction)?, deviance)?;
    negative(select(ops::equal(count, 0)?, mean, ordinary)?)
}
