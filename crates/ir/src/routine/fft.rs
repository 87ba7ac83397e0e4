//! Fourier transforms.

use serde::{Deserialize, Serialize};

use crate::{Dtype, Shape, Spec};

/// An unnormalised Fourier transform over the last axes, in `complex64`.
///
/// A real transform takes `float32` and keeps the first `n / 2 + 1` terms of the last axis. Its
/// inverse takes those, ignores the imaginary parts that symmetry rules out, and gives `float32`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fft {
    /// The lengths of the transformed axes in the signal.
    pub lengths: Shape,
    /// Whether it goes from spectrum to signal.
    pub inverse: bool,
    /// Whether the signal is real.
    pub real: bool,
}

impl Fft {
    pub(super) fn infer(&self, input: &Spec) -> Option<Spec> {
        let signal = Spec::new(&self.lengths, if self.real { Dtype::F32 } else { Dtype::C64 });
        let mut spectrum = Spec::new(&self.lengths, Dtype::C64);
        let last = spectrum.shape.last_mut()?;
        if self.real {
            *last = *last / 2 + 1;
        }
        let (from, mut to) = if self.inverse { (spectrum, signal) } else { (signal, spectrum) };
        to.shape.insert_from_slice(0, input.shape.strip_suffix(&from.shape[..])?);
        (input.dtype == from.dtype && !self.lengths.contains(&0)).then_some(to)
    }
}
