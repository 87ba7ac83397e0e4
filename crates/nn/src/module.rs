//! The trait of everything that has parameters.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::path::Path;

use unipool::quantized::Format;
use unipool::{Array, Dtype, Result, io, transforms};

use crate::checkpoint::{check_fit, read_checkpoint};
use crate::walk::{Found, Walk, each_parameter, visit};

/// Arrays by their paths in a model, such as `layers.0.attention.out_proj.weight`: weights, or their gradients.
pub type Parameters = BTreeMap<String, Array>;

/// A model or a part of one. Cloning it clones handles, not weights.
///
/// `#[derive(Module)]` implements it for a struct, and [`Tree`](transforms::Tree) too, so that the struct can be
/// an argument of `compile` or `vmap`. A field may be an [`Array`], a module, a number, a `bool`, a `String` or a
/// [`Dtype`], or an `Option`, `Box`, `Vec` or array of those. `#[module(..)]` on a field takes:
///
/// | | |
/// |---|---|
/// | `frozen` | Its parameters are saved and loaded, but not trained. [`Frozen`](crate::Frozen) chooses at run time |
/// | `rename = "name"` | Its name in checkpoints |
/// | `flatten` | It adds nothing to the names within |
/// | `skip` | It has no parameters, and may be of any type that is `Clone` and `Debug` |
///
/// ```
/// use unipool_nn::{Linear, Module};
///
/// #[derive(Clone, Module)]
/// struct Adapted {
///     #[module(frozen, rename = "linear")]
///     base: Linear,
///     adapters: Vec<Linear>,
///     scale: f64,
/// }
///
/// let adapters = vec![Linear::new(8, 2)?.without_bias()];
/// let layer = Adapted { base: Linear::new(8, 8)?, adapters, scale: 2.0 };
/// assert!(layer.parameters().keys().eq(["adapters.0.weight", "linear.bias", "linear.weight"]));
/// assert!(layer.trainable_parameters().keys().eq(["adapters.0.weight"]));
/// # Ok::<(), unipool::Error>(())
/// ```
pub trait Module: Clone {
    /// Shows `walk` each field that has parameters, in the same order every time.
    fn walk(&mut self, walk: &mut Walk<'_>);

    /// Feeds `state` all that can differ between two values, apart from their parameters. A compiled function is
    /// traced again when that changes.
    fn settings(&self, state: &mut dyn Hasher);

    /// All its arrays.
    fn parameters(&self) -> Parameters {
        collect(self, |_| true)
    }

    /// Its arrays of floats that are neither frozen nor part of a quantized weight.
    fn trainable_parameters(&self) -> Parameters {
        collect(self, |trainable| trainable)
    }

    /// Computes its parameters, and waits for that.
    fn eval(&self) -> Result<()> {
        unipool::eval(self.parameters().values())
    }

    /// The result of `loss`, which has no axes, and its gradient for each trainable parameter.
    fn value_and_grad(&self, loss: impl Fn(&Self) -> Result<Array>) -> Result<(Array, Parameters)> {
        let with = |parameters: &Parameters| {
            let mut module = self.clone();
            replace(&mut module, parameters);
            let loss = loss(&module)?;
            visit(&mut module, &mut |_, found| {
                if let Found::Statistic(statistic) = found {
                    statistic.write_back();
                }
            });
            Ok(loss)
        };
        transforms::value_and_grad(with)(&self.trainable_parameters())
    }

    /// Turns training on, as it is at first, or off for all layers within, such as dropout and batch norm.
    fn set_training(&mut self, training: bool) {
        visit(self, &mut |_, found| {
            if let Found::Training(mode) = found {
                mode.0 = training;
            }
        });
    }

    /// Replaces some of its parameters.
    ///
    /// # Errors
    /// If any of `parameters` is not its own or has another shape. The error names them, and nothing changes.
    fn update(&mut self, parameters: &Parameters) -> Result<()> {
        check_fit("update", &self.parameters(), parameters, false)?;
        replace(self, parameters);
        Ok(())
    }

    /// Replaces all of its parameters. Floats keep the dtype that they come in.
    ///
    /// # Errors
    /// If any are missing, extra or misshapen. The error names them, and nothing changes.
    fn load_parameters(&mut self, parameters: &Parameters) -> Result<()> {
        check_fit("load", &self.parameters(), parameters, true)?;
        replace(self, parameters);
        Ok(())
    }

    /// [`Module::load_parameters`] with what [`read_checkpoint`] finds at `path`.
    fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_parameters(&read_checkpoint(path)?)
    }

    /// Writes its parameters to a safetensors file, or to an npz file if `path` ends in `.npz`.
    fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, arrays) = (path.as_ref(), Vec::from_iter(self.parameters()));
        if path.extension().is_some_and(|extension| extension == "npz") {
            return io::save_npz(path, &arrays, false);
        }
        io::save_safetensors(path, &arrays, &BTreeMap::new())
    }

    /// Converts its parameters that are floats.
    fn set_dtype(&mut self, dtype: Dtype) -> Result<()> {
        let mut converted = self.parameters();
        for value in converted.values_mut().filter(|value| value.dtype().is_float()) {
            *value = value.astype(dtype)?;
        }
        self.update(&converted)
    }

    /// Quantizes the linear layers and embeddings for whose path `choose` gives a format. To load a quantized
    /// checkpoint, call this first: it computes nothing until the weights are used.
    ///
    /// # Errors
    /// If the width of one is no multiple of the group size. Then nothing changes.
    fn quantize(&mut self, mut choose: impl FnMut(&str) -> Option<Format>) -> Result<()> {
        let (mut quantized, mut outcome) = (self.clone(), Ok(()));
        visit(&mut quantized, &mut |path, found| {
            if let (Found::Weight(weight), Ok(())) = (found, &outcome)
                && let Some(format) = choose(path)
            {
                outcome = weight.quantize(path, format);
            }
        });
        outcome.map(|()| *self = quantized)
    }
}

fn collect(module: &impl Module, wanted: impl Fn(bool) -> bool) -> Parameters {
    let mut parameters = Parameters::new();
    each_parameter(&mut module.clone(), |name, value, trainable| {
        if wanted(trainable) {
            let earlier = parameters.insert(name.to_owned(), value.clone());
            assert!(earlier.is_none(), "two parameters of the module are both named {name:?}");
        }
    });
    parameters
}

fn replace(module: &mut impl Module, parameters: &Parameters) {
    each_parameter(module, |name, value, _| {
        if let Some(new) = parameters.get(name) {
            *value = new.clone();
        }
    });
}
