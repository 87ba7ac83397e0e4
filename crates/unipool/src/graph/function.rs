//! A compiled function or a composition as one node.

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use smallvec::{SmallVec, smallvec};
use unipool_runtime::Residence;

use super::composition::Results;
use super::{Composition, Op, Template};
use crate::Array;

pub(crate) struct Function {
    pub(crate) template: Arc<Template>,
    pub(crate) id: u64,
    /// Where the bytes of each parameter are expected to be.
    pub(crate) residences: Vec<Residence>,
    pub(crate) plan: Memo,
    /// Present if it stands for one of the library's own.
    pub(crate) composition: Option<Composition>,
    /// Whether that has a plan of its own, rather than being inlined.
    pub(crate) stands_alone: bool,
}

impl Function {
    pub(crate) fn new(template: Arc<Template>, residences: Vec<Residence>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let id = COUNT.fetch_add(1, Relaxed);
        Self { template, id, residences, plan: Memo::default(), composition: None, stands_alone: false }
    }

    pub(super) fn of(composition: Composition, template: Template, stands_alone: bool) -> Self {
        let residences = vec![Residence::default(); template.parameters.len()];
        Self { composition: Some(composition), stands_alone, ..Self::new(Arc::new(template), residences) }
    }

    /// Records a call with an argument for each parameter.
    pub(crate) fn call(self: Arc<Self>, arguments: &[&Array]) -> Results {
        let used: SmallVec<[&Array; 8]> =
            self.template.used_parameters().map(|(parameter, _)| arguments[parameter]).collect();
        let tape = &self.template.tape;
        let spec = |&root: &usize| tape.steps[root].array.spec().clone();
        match &tape.roots[..] {
            [only] => {
                let spec = spec(only);
                smallvec![Array::record(Op::Call(self), spec, None, &used)]
            }
            roots => {
                let specs = roots.iter().map(spec).collect();
                Array::record_joint(Op::Call(self), specs, None, &used).into()
            }
        }
    }
}

/// What a later stage works out once for a node, in a type of its own.
#[derive(Default)]
pub(crate) struct Memo(OnceLock<Box<dyn Any + Send + Sync>>);

impl Memo {
    pub(crate) fn get<T: Any>(&self) -> Option<&T> {
        self.0.get()?.downcast_ref()
    }

    pub(crate) fn get_or_init<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> &T {
        self.0.get_or_init(|| Box::new(make())).downcast_ref().expect("a memo has one type")
    }
}
