//! The array handle.

mod display;
mod foreign;
mod host;
mod lend;
mod methods;
mod number;
mod operators;

use std::sync::Arc;

pub use display::{print_precision, set_print_precision};
pub use foreign::ForeignArray;
pub use host::HostView;
pub use lend::Exported;
pub(crate) use lend::copy_together;
pub use number::{Arg, Number, Operand};
use unipool_ir::{Dtype, Result, Spec};
use unipool_runtime::Tensor;

use crate::graph::Node;

/// An immutable, lazily computed array. Cloning it clones a handle, and any thread can use it.
#[derive(Clone)]
pub struct Array(pub(crate) Arc<Node>);

impl Array {
    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.0.spec.shape
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.0.spec.dtype
    }

    /// The number of axes.
    #[inline]
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.spec.size()
    }

    /// The size of the elements together.
    pub fn nbytes(&self) -> usize {
        self.0.spec.bytes()
    }

    /// A number that its clones share, and that no other living array has.
    #[inline]
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Whether its computation has been started, if it needs any.
    pub fn is_scheduled(&self) -> bool {
        self.0.tensor.get().is_some()
    }

    /// Computes it and waits for that. To compute several, [`eval`](crate::eval) is faster.
    pub fn eval(&self) -> Result<()> {
        crate::plan::schedule(&[self])?.wait()
    }

    #[inline]
    pub(crate) fn spec(&self) -> &Spec {
        &self.0.spec
    }

    pub(crate) fn evaluated(&self) -> Result<Tensor> {
        self.eval()?;
        Ok(self.tensor().expect("an array that is held keeps its value"))
    }
}
