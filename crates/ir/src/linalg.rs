//! Matrix factorisations and solvers, batched over all but the last two axes.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use crate::{Dtype, Result, Spec, Specs, bail};

/// A factorisation or solver on `float32`, `float64` or `complex64` matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Linalg {
    /// The inverse of a square matrix; fails if it is singular.
    Inverse,
}

impl Linalg {
    pub(crate) fn infer(self, inputs: &[&Spec]) -> Result<Specs> {
        let supported = |a: &Spec| matches!(a.dtype, Dtype::F32 | Dtype::F64 | Dtype::C64);
        match (self, inputs) {
            (Self::Inverse, &[a]) if supported(a) && matches!(a.shape[..], [.., m, n] if m == n) => {
                Ok(smallvec![a.clone()])
            }
            _ => bail!("{self:?} cannot take the inputs {inputs:?}."),
        }
    }
}
