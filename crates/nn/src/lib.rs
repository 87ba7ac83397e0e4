//! Neural networks on [`unipool`]: layers, losses, optimizers and checkpoints.
//!
//! A model is a struct that derives [`Module`]. Its parameters are named by their paths, with MLX's names and
//! layouts, so checkpoints pass between the two.
//!
//! ```
//! use unipool::{Array, Dtype, Result, random};
//! use unipool_nn::{AdamW, Linear, Module, Optimizer, losses, relu};
//!
//! #[derive(Clone, Module)]
//! struct Net {
//!     hidden: Linear,
//!     out: Linear,
//! }
//!
//! impl Net {
//!     fn forward(&self, x: &Array) -> Result<Array> {
//!         self.out.forward(&relu(&self.hidden.forward(x)?)?)
//!     }
//! }
//!
//! random::seed(0)?;
//! let mut net = Net { hidden: Linear::new(1, 16)?, out: Linear::new(16, 1)? };
//! let mut optimizer = AdamW::new(0.05);
//! let x = random::normal(&[64, 1], Dtype::F32, None)?;
//! let loss_of = |net: &Net| losses::mean_squared_error(&net.forward(&x)?, &(&x * &x));
//! let before = loss_of(&net)?.item::<f32>()?;
//! for _ in 0..50 {
//!     let (_, gradients) = net.value_and_grad(loss_of)?;
//!     optimizer.update(&mut net, &gradients)?;
//!     net.eval()?;
//! }
//! assert!(loss_of(&net)?.item::<f32>()? < before / 4.0);
//! # Ok::<(), unipool::Error>(())
//! ```
#![forbid(unsafe_code)]

// The derive macro names this crate, also when it is used inside it.
extern crate self as unipool_nn;

mod activations;
mod cache;
mod checkpoint;
mod error;
mod forward;
mod layers;
pub mod losses;
mod module;
mod optimizers;
pub mod schedules;
mod training;
mod walk;

pub use activations::*;
pub use cache::KvCache;
pub use checkpoint::read_checkpoint;
pub use forward::{Forward, Sequential};
pub use layers::*;
pub use module::{Module, Parameters};
pub use optimizers::*;
pub use training::{Frozen, Statistic, Training};
pub use unipool_nn_derive::Module;
pub use walk::Walk;

/// What the derive macro's code calls. It is not covered by any promise of stability.
#[doc(hidden)]
pub mod derived {
    pub use unipool::Array;
    pub use unipool::transforms::Tree;

    pub use crate::walk::{describe, map};
}
