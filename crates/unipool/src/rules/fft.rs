//! Fourier transforms, which are linear.

use unipool_ir::{Fft, Primitive, Result, Routine};

use super::{Batched, Call, Derivatives, Rules, for_each_wanted, sum_of_terms};
use crate::Array;
use crate::ops::{equal, index_dtype, iota, logical_or, multiply, select};

fn transform(fft: &Fft, a: &Array) -> Result<Array> {
    Array::apply(Primitive::Routine(Routine::Fft(fft.clone())), &[a])
}

impl Rules for Fft {
    fn jvp(&self, _: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        sum_of_terms(tangents, |_, tangent| transform(self, tangent).map(Some))
    }

    fn vjp(&self, _: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let opposite = Fft { inverse: !self.inverse, ..self.clone() };
        // Most terms of half a spectrum stand for their mirror images too.
        let weighted = |spectrum: &Array, mirrored: f64| {
            let length = self.lengths[self.lengths.len() - 1];
            let term = iota(length / 2 + 1, 0, index_dtype(length))?;
            let alone = logical_or(equal(&term, 0)?, equal(multiply(&term, 2)?, length)?)?;
            multiply(spectrum, select(alone, 1.0, mirrored)?)
        };
        for_each_wanted(cotangents, wanted, |_, cotangent| {
            match (self.real, self.inverse) {
                (false, _) => transform(&opposite, cotangent),
                (true, false) => transform(&opposite, &weighted(cotangent, 0.5)?),
                (true, true) => weighted(&transform(&opposite, cotangent)?, 2.0),
            }
            .map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], _: usize) -> Result<Vec<Array>> {
        Ok(vec![transform(self, &inputs[0].array)?])
    }
}
