//! The walk over a model's fields, which gives each parameter its name.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};

use unipool::{Array, Dtype};

use crate::{Module, Statistic, Training, Weight};

/// What a walk comes upon.
pub(crate) enum Found<'a> {
    Parameter {
        value: &'a mut Array,
        trainable: bool,
    },
    /// A matrix that can be quantized. Its parameters follow.
    Weight(&'a mut Weight),
    Training(&'a mut Training),
    /// It follows its parameter.
    Statistic(&'a Statistic),
}

/// A walk in progress. A hand-written [`Module::walk`] shows it each field.
pub struct Walk<'a> {
    path: String,
    frozen: bool,
    visit: &'a mut dyn FnMut(&str, Found<'_>),
}

impl Walk<'_> {
    /// Enters `field`. An empty `name` adds nothing to the names within.
    pub fn field(&mut self, name: &str, field: &mut impl Module) {
        let length = self.path.len();
        if length > 0 && !name.is_empty() {
            self.path.push('.');
        }
        self.path.push_str(name);
        field.walk(self);
        self.path.truncate(length);
    }

    /// Enters a field whose parameters are saved and loaded, but not trained.
    pub fn frozen(&mut self, name: &str, field: &mut impl Module) {
        let before = std::mem::replace(&mut self.frozen, true);
        self.field(name, field);
        self.frozen = before;
    }

    /// Enters `module` under no name. Its parameters at `paths`, from there on, are not trained.
    pub(crate) fn partly_frozen(&mut self, module: &mut impl Module, paths: &BTreeSet<String>) {
        let start = self.path.len() + usize::from(!self.path.is_empty());
        let mut visit = |path: &str, mut found: Found<'_>| {
            if let Found::Parameter { trainable, .. } = &mut found {
                *trainable &= !paths.contains(path.get(start..).unwrap_or_default());
            }
            (self.visit)(path, found);
        };
        module.walk(&mut Walk { path: self.path.clone(), frozen: self.frozen, visit: &mut visit });
    }

    pub(crate) fn show(&mut self, found: Found<'_>) {
        (self.visit)(&self.path, found);
    }
}

pub(crate) fn visit(module: &mut impl Module, visit: &mut dyn FnMut(&str, Found<'_>)) {
    module.walk(&mut Walk { path: String::new(), frozen: false, visit });
}

/// Calls `each` with every parameter's name, its value and whether it is trained.
pub(crate) fn each_parameter(module: &mut impl Module, mut each: impl FnMut(&str, &mut Array, bool)) {
    visit(module, &mut |name, found| {
        if let Found::Parameter { value, trainable } = found {
            each(name, value, trainable);
        }
    });
}

/// `Tree::map` for a module.
pub fn map<M: Module>(module: &M, replace: &mut dyn FnMut(&Array) -> Array) -> M {
    let mut mapped = module.clone();
    each_parameter(&mut mapped, |_, value, _| *value = replace(value));
    mapped
}

/// [`Module::settings`] for a field that is no module.
pub fn describe(setting: &impl Debug, mut state: &mut dyn Hasher) {
    format!("{setting:?}").hash(&mut state);
}

impl Module for Array {
    fn walk(&mut self, walk: &mut Walk<'_>) {
        let trainable = !walk.frozen && self.dtype().is_inexact();
        walk.show(Found::Parameter { value: self, trainable });
    }

    fn settings(&self, _: &mut dyn Hasher) {}
}

impl<M: Module> Module for Option<M> {
    fn walk(&mut self, walk: &mut Walk<'_>) {
        self.iter_mut().for_each(|module| module.walk(walk));
    }

    fn settings(&self, state: &mut dyn Hasher) {
        state.write_u8(self.is_some().into());
        self.iter().for_each(|module| module.settings(state));
    }
}

impl<M: Module> Module for Box<M> {
    fn walk(&mut self, walk: &mut Walk<'_>) {
        (**self).walk(walk);
    }

    fn settings(&self, state: &mut dyn Hasher) {
        (**self).settings(state);
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty),*) => {$(
        impl<$($generics)*> Module for $list {
            fn walk(&mut self, walk: &mut Walk<'_>) {
                self.iter_mut().enumerate().for_each(|(place, item)| walk.field(&place.to_string(), item));
            }

            fn settings(&self, state: &mut dyn Hasher) {
                state.write_usize(self.len());
                self.iter().for_each(|item| item.settings(state));
            }
        }
    )*};
}

lists!([M: Module] Vec<M>, [M: Module, const N: usize] [M; N]);

macro_rules! settings {
    ($($type:ty),* => |$value:ident| $hashable:expr) => {$(
        impl Module for $type {
            fn walk(&mut self, _: &mut Walk<'_>) {}

            fn settings(&self, mut state: &mut dyn Hasher) {
                let $value = self;
                $hashable.hash(&mut state);
            }
        }
    )*};
}

settings!(bool, i32, i64, isize, u32, u64, usize, String, Dtype => |value| value);
settings!(f32, f64 => |value| value.to_bits());
