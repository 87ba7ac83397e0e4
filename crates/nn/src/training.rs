//! Modules that say how others train: the mode, running statistics and frozen parameters.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use unipool::Array;
use unipool::transforms::Tree;

use crate::walk::{Found, map};
use crate::{Module, Walk};

/// A field that [`Module::set_training`] sets. It is true by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Training(pub bool);

impl Default for Training {
    fn default() -> Self {
        Self(true)
    }
}

impl Module for Training {
    fn walk(&mut self, walk: &mut Walk<'_>) {
        walk.show(Found::Training(self));
    }

    fn settings(&self, state: &mut dyn Hasher) {
        self.0.settings(state);
    }
}

/// A parameter that the forward pass updates, rather than a gradient.
///
/// A clone of the model has its own. So a compiled function that updates one must take the model as an argument
/// and return it, as it does for an optimizer's step.
#[derive(Debug)]
pub struct Statistic {
    value: Arc<Mutex<Array>>,
    /// What it is a clone of. Gradients are taken of a clone, whose updates go back there.
    original: Weak<Mutex<Array>>,
}

impl Statistic {
    /// With its first value.
    pub fn new(value: Array) -> Self {
        Self { value: Arc::new(Mutex::new(value)), original: Weak::new() }
    }

    /// Its value.
    pub fn get(&self) -> Array {
        self.value.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Replaces its value.
    pub fn set(&self, value: Array) {
        *self.value.lock().unwrap_or_else(PoisonError::into_inner) = value;
    }

    pub(crate) fn write_back(&self) {
        if let Some(value) = self.original.upgrade() {
            Self { value, original: Weak::new() }.set(self.get());
        }
    }
}

impl Clone for Statistic {
    fn clone(&self) -> Self {
        Self { original: Arc::downgrade(&self.value), ..Self::new(self.get()) }
    }
}

impl Module for Statistic {
    fn walk(&mut self, walk: &mut Walk<'_>) {
        let mut value = self.get();
        walk.frozen("", &mut value);
        self.set(value);
        walk.show(Found::Statistic(self));
    }

    fn settings(&self, _: &mut dyn Hasher) {}
}

/// A module of which some parameters are not trained. It dereferences to the module, and adds nothing to names.
///
/// ```
/// use unipool_nn::{Frozen, Linear, Module};
///
/// let layers = Frozen::new(vec![Linear::new(4, 4)?, Linear::new(4, 2)?], |path| path.starts_with("0."));
/// assert!(layers.trainable_parameters().keys().eq(["1.bias", "1.weight"]));
/// assert_eq!(layers.into_inner().trainable_parameters().len(), 4);
/// # Ok::<(), unipool::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Frozen<M> {
    module: M,
    paths: Arc<BTreeSet<String>>,
}

impl<M: Module> Frozen<M> {
    /// Freezes the parameters whose paths `choose` accepts.
    pub fn new(module: M, mut choose: impl FnMut(&str) -> bool) -> Self {
        let paths = Arc::new(module.parameters().into_keys().filter(|path| choose(path)).collect());
        Self { module, paths }
    }

    /// The module, unfrozen.
    pub fn into_inner(self) -> M {
        self.module
    }
}

impl<M> Deref for Frozen<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<M> DerefMut for Frozen<M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.module
    }
}

impl<M: Module> Module for Frozen<M> {
    fn walk(&mut self, walk: &mut Walk<'_>) {
        walk.partly_frozen(&mut self.module, &self.paths);
    }

    fn settings(&self, mut state: &mut dyn Hasher) {
        self.paths.hash(&mut state);
        self.module.settings(state);
    }
}

impl<M: Module> Tree for Frozen<M> {
    fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
        map(self, replace)
    }

    fn describe(&self, state: &mut dyn Hasher) {
        self.settings(state);
    }
}
