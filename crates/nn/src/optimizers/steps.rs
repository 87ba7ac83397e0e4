//! The optimizers' formulas, for writing one's own. Each [`Step`] method updates the running values that it is
//! given, which start as zeros, and returns the next weight. All is computed in the dtype that it comes in.

use unipool::{Arg, Array, Number, Operand, Result, linalg, ops};

use crate::error::ensure;

/// `kept * old + (1 - kept) * new`.
fn mix(old: &Array, new: &Array, kept: impl Operand) -> Result<Array> {
    let added = match kept.arg() {
        Arg::Number(Number::Float(kept)) => new.multiply(1.0 - kept)?,
        kept => new.multiply(ops::subtract(1, kept)?)?,
    };
    old.multiply(kept)?.add(added)
}

fn root_mean_square(x: &Array) -> Result<Array> {
    x.square()?.mean(.., false)?.sqrt()
}

/// What every step of one parameter starts from.
#[derive(Clone, Debug)]
pub struct Step {
    /// The parameter.
    pub weight: Array,
    /// Its gradient.
    pub gradient: Array,
    /// The learning rate.
    pub rate: Array,
}

impl Step {
    /// With `decay` times the weight added to the gradient: an L2 penalty.
    pub fn penalised(self, decay: f64) -> Result<Self> {
        if decay == 0.0 {
            return Ok(self);
        }
        Ok(Self { gradient: self.gradient.add(self.weight.multiply(decay)?)?, ..self })
    }

    /// With the weight shrunk by `rate * decay` of itself: decoupled weight decay.
    pub fn decayed(self, decay: impl Operand) -> Result<Self> {
        Ok(Self { weight: self.weight.multiply(ops::subtract(1, self.rate.multiply(decay)?)?)?, ..self })
    }

    /// With a rate of at most `1 / sqrt(steps)`: Adafactor's relative step.
    pub fn relative(self, steps: &Array) -> Result<Self> {
        Ok(Self { rate: self.rate.minimum(steps.rsqrt()?.astype(self.rate.dtype())?)?, ..self })
    }

    /// With the rate multiplied by the root mean square of the weight, or by `least` if that is more.
    pub fn scaled(self, least: impl Operand) -> Result<Self> {
        Ok(Self { rate: self.rate.multiply(ops::maximum(least, root_mean_square(&self.weight)?)?)?, ..self })
    }

    /// `weight - rate * direction`.
    pub fn along(&self, direction: &Array) -> Result<Array> {
        self.weight.subtract(self.rate.multiply(direction)?)
    }

    /// `weight - rate * direction / (spread + eps)`.
    fn normalised(
        &self,
        rate: &Array,
        direction: &Array,
        spread: &Array,
        eps: impl Operand,
    ) -> Result<Array> {
        self.weight.subtract(rate.multiply(direction)?.divide(spread.add(eps)?)?)
    }

    /// `v = momentum * v + (1 - dampening) * gradient`, and a step along that.
    pub fn momentum(&self, v: &mut Array, momentum: f64, dampening: f64, nesterov: bool) -> Result<Array> {
        *v = v.multiply(momentum)?.add(self.gradient.multiply(1.0 - dampening)?)?;
        if nesterov { self.along(&self.gradient.add(v.multiply(momentum)?)?) } else { self.along(v) }
    }

    /// Divides by the root of `v`, the running mean of the squared gradient.
    pub fn rmsprop(&self, v: &mut Array, alpha: impl Operand, eps: impl Operand) -> Result<Array> {
        *v = mix(v, &self.gradient.square()?, alpha)?;
        self.normalised(&self.rate, &self.gradient, &v.sqrt()?, eps)
    }

    /// Divides by the root of `v`, the sum of the squared gradients.
    pub fn adagrad(&self, v: &mut Array, eps: impl Operand) -> Result<Array> {
        *v = v.add(self.gradient.square()?)?;
        self.normalised(&self.rate, &self.gradient, &v.sqrt()?, eps)
    }

    /// Scales by the ratio of the running root mean squares of past steps, `u`, and gradients, `v`.
    pub fn adadelta(&self, [u, v]: &mut [Array; 2], rho: impl Operand, eps: impl Operand) -> Result<Array> {
        *v = mix(v, &self.gradient.square()?, &rho)?;
        let delta = u.add(&eps)?.sqrt()?.divide(v.add(&eps)?.sqrt()?)?.multiply(&self.gradient)?;
        *u = mix(u, &delta.square()?, &rho)?;
        self.along(&delta)
    }

    /// `m / sqrt(v)`, of the running means of the gradient and its square. To make up for their start at zero,
    /// pass `1 - beta^steps` of each as its `share`.
    pub fn adam(
        &self,
        [m, v]: &mut [Array; 2],
        betas: [impl Operand; 2],
        eps: impl Operand,
        shares: Option<[&Array; 2]>,
    ) -> Result<Array> {
        *m = mix(m, &self.gradient, &betas[0])?;
        *v = mix(v, &self.gradient.square()?, &betas[1])?;
        let Some([first, second]) = shares else { return self.normalised(&self.rate, m, &v.sqrt()?, eps) };
        let dtype = self.gradient.dtype();
        let spread = v.sqrt()?.multiply(second.rsqrt()?.astype(dtype)?)?;
        self.normalised(&self.rate.divide(first)?.astype(dtype)?, m, &spread, eps)
    }

    /// Adam with `v = max(beta * v, |gradient|)` in the place of the root mean square.
    pub fn adamax(
        &self,
        [m, v]: &mut [Array; 2],
        betas: [impl Operand; 2],
        eps: impl Operand,
    ) -> Result<Array> {
        *m = mix(m, &self.gradient, &betas[0])?;
        *v = v.multiply(&betas[1])?.maximum(self.gradient.abs()?)?;
        self.normalised(&self.rate, m, v, eps)
    }

    /// Divides by the root of the running `squares` of the gradient, and clips the result's root mean square. They
    /// are the means of the rows and of the columns of the last two axes, or one array like the weight, and keep the
    /// share `1 - steps^decay_rate` of themselves. `momentum` is the running mean of the change, and the share that it keeps.
    pub fn adafactor(
        &self,
        squares: &mut [Array],
        (steps, decay_rate): (&Array, impl Operand),
        eps: impl Operand,
        clip_threshold: impl Operand,
        momentum: Option<(&mut Array, impl Operand)>,
    ) -> Result<Array> {
        ensure!(
            matches!(squares.len(), 1 | 2),
            "[adafactor] It keeps 1 or 2 arrays of squares, not {}.",
            squares.len()
        );
        let kept = ops::subtract(1, steps.power(decay_rate)?.astype(self.gradient.dtype())?)?;
        let latest = self.gradient.square()?.add(eps)?;
        let scale = if let [rows, columns] = squares {
            *rows = mix(rows, &latest.mean(-1, false)?, &kept)?;
            *columns = mix(columns, &latest.mean(-2, false)?, &kept)?;
            let of_rows = rows.divide(rows.mean(-1, true)?)?.rsqrt()?;
            of_rows.expand_dims(-1)?.multiply(columns.rsqrt()?.expand_dims(-2)?)?
        } else {
            squares[0] = mix(&squares[0], &latest, &kept)?;
            squares[0].rsqrt()?
        };
        let direction = scale.multiply(&self.gradient)?;
        let excess = ops::maximum(1.0, root_mean_square(&direction)?.divide(clip_threshold)?)?;
        let change = self.rate.multiply(direction)?.divide(excess)?;
        let Some((mean, beta)) = momentum else { return self.weight.subtract(change) };
        *mean = mix(mean, &change, beta)?;
        self.weight.subtract(&*mean)
    }

    /// The sign of a mix of the gradient and its running mean `m`.
    pub fn lion(&self, m: &mut Array, betas: [impl Operand; 2]) -> Result<Array> {
        let direction = mix(m, &self.gradient, &betas[0])?.sign()?;
        *m = mix(m, &self.gradient, &betas[1])?;
        self.along(&direction)
    }

    /// Momentum whose step for a matrix is made nearly orthogonal, by Newton-Schulz `iterations`. Axes after the
    /// first count as one.
    pub fn muon(
        &self,
        v: &mut Array,
        momentum: impl Operand,
        nesterov: bool,
        iterations: usize,
    ) -> Result<Array> {
        *v = mix(v, &self.gradient, &momentum)?;
        let direction = if nesterov { mix(v, &self.gradient, &momentum)? } else { v.clone() };
        let &[.., rows, columns] = direction.shape() else { return self.along(&direction) };
        let rate = self.rate.multiply((rows as f64 / columns as f64).max(1.0).sqrt())?;
        let lengths = Vec::from_iter(direction.shape()[1..].iter().map(|&length| length as isize));
        let direction = orthogonalize(direction.flatten(1, -1)?, iterations)?.unflatten(1, &lengths)?;
        self.weight.subtract(rate.multiply(direction)?)
    }
}

fn orthogonalize(mut x: Array, iterations: usize) -> Result<Array> {
    if x.shape()[0] > x.shape()[1] {
        return orthogonalize(x.matrix_transpose()?, iterations)?.matrix_transpose();
    }
    x = x.divide(linalg::norm(&x, None, .., false)?.add(1e-7)?)?;
    for _ in 0..iterations {
        // The quintic of Muon's authors, which pushes every singular value towards one.
        let gram = x.matmul(&x.matrix_transpose()?)?;
        let higher = gram.multiply(-4.7750)?.add(gram.matmul(&gram)?.multiply(2.0315)?)?;
        x = x.multiply(3.4445)?.add(higher.matmul(&x)?)?;
    }
    Ok(x)
}
