//! Layers from one array to another, and chains of them.

use std::any::TypeId;
use std::hash::{Hash, Hasher};

use unipool::{Array, Result};

use crate::layers::*;
use crate::{Frozen, Module, Walk};

/// A layer from one array to another.
pub trait Forward {
    /// Records its work on `x`.
    fn forward(&self, x: &Array) -> Result<Array>;
}

macro_rules! inherent {
    ($($layer:ty),*) => {$(
        impl Forward for $layer {
            fn forward(&self, x: &Array) -> Result<Array> {
                Self::forward(self, x)
            }
        }
    )*};
}

inherent!(Linear, LoraLinear, Embedding, Dropout, Upsample, Sequential, Pool<1>, Pool<2>, Pool<3>);
inherent!(AdaptivePool<1>, AdaptivePool<2>, AdaptivePool<3>, ChannelDropout, Prelu);
inherent!(Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d);
inherent!(LayerNorm, RmsNorm, BatchNorm, GroupNorm, InstanceNorm);

impl<M: Forward> Forward for Frozen<M> {
    fn forward(&self, x: &Array) -> Result<Array> {
        (**self).forward(x)
    }
}

/// Layers of any types, one after another. Their parameters are `layers.0.weight` and so on, as in MLX.
///
/// ```
/// use unipool::{Dtype, ops};
/// use unipool_nn::{Dropout, Linear, Module, Sequential, relu};
///
/// let mut net = Sequential::new().layer(Linear::new(4, 8)?).function(relu).layer(Dropout::new(0.1));
/// net = net.layer(Linear::new(8, 2)?);
/// net.set_training(false);
/// assert_eq!(net.forward(&ops::ones(&[5, 4], Dtype::F32)?)?.shape(), [5, 2]);
/// assert!(net.parameters().contains_key("layers.3.weight"));
/// # Ok::<(), unipool::Error>(())
/// ```
#[derive(Clone, Default, Module)]
pub struct Sequential {
    layers: Vec<AnyLayer>,
}

impl Sequential {
    /// With no layers.
    pub fn new() -> Self {
        Self::default()
    }

    /// With one more layer.
    pub fn layer(mut self, layer: impl Module + Forward + Send + Sync + 'static) -> Self {
        self.layers.push(AnyLayer(Box::new(layer)));
        self
    }

    /// With one more function, such as an activation.
    pub fn function(self, function: fn(&Array) -> Result<Array>) -> Self {
        self.layer(Function(function))
    }

    /// Passes `x` through each.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        self.layers.iter().try_fold(x.clone(), |x, layer| layer.0.forward(&x))
    }
}

#[derive(Clone, Module)]
struct Function(#[module(skip)] fn(&Array) -> Result<Array>);

impl Forward for Function {
    fn forward(&self, x: &Array) -> Result<Array> {
        self.0(x)
    }
}

/// The part of [`Module`] that a trait object can have.
trait Erased: Forward + Send + Sync {
    fn boxed(&self) -> Box<dyn Erased>;
    fn enter(&mut self, walk: &mut Walk<'_>);
    fn identify(&self, state: &mut dyn Hasher);
}

impl<M: Module + Forward + Send + Sync + 'static> Erased for M {
    fn boxed(&self) -> Box<dyn Erased> {
        Box::new(self.clone())
    }

    fn enter(&mut self, walk: &mut Walk<'_>) {
        self.walk(walk);
    }

    fn identify(&self, mut state: &mut dyn Hasher) {
        TypeId::of::<M>().hash(&mut state);
        self.settings(state);
    }
}

struct AnyLayer(Box<dyn Erased>);

impl Clone for AnyLayer {
    fn clone(&self) -> Self {
        Self(self.0.boxed())
    }
}

impl Module for AnyLayer {
    fn walk(&mut self, walk: &mut Walk<'_>) {
        self.0.enter(walk);
    }

    fn settings(&self, state: &mut dyn Hasher) {
        self.0.identify(state);
    }
}
