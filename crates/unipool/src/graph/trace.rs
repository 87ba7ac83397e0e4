//! Marks the nodes that depend on the arguments of a transform while it runs its function.

use std::any::Any;
use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use unipool_ir::Spec;

use super::{Node, Op};
use crate::Array;

pub(crate) struct Trace {
    /// Greater in a trace that began later, and so in one that is nested.
    id: u64,
    outer: Option<Arc<Trace>>,
    running: AtomicBool,
    /// Whether it also marks the operations that do not depend on its arguments.
    is_staging: bool,
    /// Whether it recorded something that holds only for the shapes that it ran with.
    shape_bound: AtomicBool,
    /// Whether it takes some operations [whole](crate::deferred).
    defers: AtomicBool,
    /// Whether it has met one, even on constants alone or with a result that is dropped.
    has_deferred: AtomicBool,
    /// Nodes that were evaluated meanwhile, and kept their inputs for the transform's sake.
    retained: Mutex<Vec<Weak<Node>>>,
    kept: Mutex<Vec<Kept>>,
}

/// Something that nodes need only while a transform may look at them, such as the code of a custom rule.
pub type Kept = Arc<dyn Any + Send + Sync>;

/// Keeps `items` alive until every transform that is following one of `arrays` has ended.
///
/// Nodes can then refer to them weakly. A compiled function's nodes would otherwise hide them from a collector.
pub fn keep_while_traced(arrays: &[Array], items: impl IntoIterator<Item = Kept>) {
    if let Some(trace) = arrays.iter().filter_map(|array| array.0.live_trace()).max_by_key(|trace| trace.id) {
        trace.kept.lock().extend(items);
    }
}

/// What this thread's innermost transform has been asked to [keep](keep_while_traced) so far.
pub fn kept_by_trace() -> Vec<Kept> {
    Trace::innermost().map(|trace| trace.kept.lock().clone()).unwrap_or_default()
}

thread_local! {
    static INNERMOST: RefCell<Option<Arc<Trace>>> = const { RefCell::new(None) };
}

/// How many staging traces are running, so that recording need not look for one.
static STAGING: AtomicUsize = AtomicUsize::new(0);

impl Trace {
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// Itself while it runs, then the nearest enclosing trace that does.
    pub(crate) fn live(self: &Arc<Self>) -> Option<&Arc<Self>> {
        std::iter::successors(Some(self), |trace| trace.outer.as_ref())
            .find(|trace| trace.running.load(Relaxed))
    }

    /// The latest trace that is running on this thread.
    pub(crate) fn innermost() -> Option<Arc<Self>> {
        INNERMOST.with_borrow(Clone::clone)
    }

    /// The latest staging trace that is running on this thread.
    #[inline]
    pub(crate) fn staging() -> Option<Arc<Self>> {
        if STAGING.load(Relaxed) == 0 {
            return None;
        }
        std::iter::successors(Self::innermost(), |trace| trace.outer.clone()).find(|trace| trace.is_staging)
    }

    /// Tells this thread's running traces that an operation has built a length into the graph.
    #[inline]
    pub(crate) fn note_fixed_shape() {
        INNERMOST.with_borrow(|innermost| {
            let traces = std::iter::successors(innermost.as_ref(), |trace| trace.outer.as_ref());
            traces.for_each(|trace| trace.shape_bound.store(true, Relaxed));
        });
    }

    /// Whether this thread is tracing a shapeless export, with no transform in between.
    #[inline]
    pub(crate) fn defers() -> bool {
        INNERMOST.with_borrow(|innermost| innermost.as_ref().is_some_and(|trace| trace.defers.load(Relaxed)))
    }

    /// Runs `record` so that the innermost trace neither defers its operations nor is bound by their lengths.
    pub(crate) fn aside<T>(record: impl FnOnce() -> T) -> T {
        let Some(trace) = Self::innermost() else { return record() };
        let (defers, shape_bound) = (trace.defers.swap(false, Relaxed), trace.shape_bound.load(Relaxed));
        let result = record();
        trace.defers.store(defers, Relaxed);
        trace.has_deferred.store(true, Relaxed);
        trace.shape_bound.store(shape_bound, Relaxed);
        result
    }

    pub(crate) fn retain(&self, node: &Arc<Node>) {
        self.retained.lock().push(Arc::downgrade(node));
    }
}

/// A running trace, which ends when this is dropped.
pub(crate) struct TraceScope(Arc<Trace>);

impl TraceScope {
    pub(crate) fn begin() -> Self {
        Self::new(false)
    }

    /// A trace of all the operations that this thread records meanwhile.
    pub(crate) fn begin_staging() -> Self {
        STAGING.fetch_add(1, Relaxed);
        Self::new(true)
    }

    /// A trace that is to serve other shapes from a file, where the function cannot be run again.
    pub(crate) fn begin_deferring() -> Self {
        let scope = Self::begin();
        scope.0.defers.store(true, Relaxed);
        scope
    }

    fn new(is_staging: bool) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let (id, outer) = (COUNT.fetch_add(1, Relaxed), INNERMOST.take());
        let trace = Arc::new(Trace {
            id,
            outer,
            running: AtomicBool::new(true),
            is_staging,
            shape_bound: AtomicBool::new(false),
            defers: AtomicBool::new(false),
            has_deferred: AtomicBool::new(false),
            retained: Mutex::default(),
            kept: Mutex::default(),
        });
        INNERMOST.set(Some(trace.clone()));
        Self(trace)
    }

    /// An argument with the value of `array`.
    pub(crate) fn argument(&self, array: &Array) -> Array {
        // One that has left an earlier call is only its input. A loop would otherwise chain them without end.
        let input = |array: &Array| {
            let has_ended = array.0.trace.as_ref().is_some_and(|own| !own.running.load(Relaxed));
            let is_stale = matches!(array.0.op, Op::Argument) && has_ended && !array.is_scheduled();
            is_stale.then(|| array.inputs().pop()).flatten()
        };
        let source = std::iter::successors(input(array), input).last();
        Array::traced(Op::Argument, array.0.spec.clone(), &[source.as_ref().unwrap_or(array)], &self.0)
    }

    /// An argument without a value. `transform` is for the error if someone asks for one.
    pub(crate) fn placeholder(&self, transform: &'static str, spec: Spec) -> Array {
        Array::traced(Op::Placeholder(transform), spec, &[], &self.0)
    }

    pub(crate) fn has_deferred(&self) -> bool {
        self.0.has_deferred.load(Relaxed)
    }

    pub(crate) fn is_shape_bound(&self) -> bool {
        self.0.shape_bound.load(Relaxed)
    }

    /// Whether `node` is one of this trace's arguments.
    pub(crate) fn owns(&self, node: &Node) -> bool {
        matches!(node.op, Op::Argument | Op::Placeholder(_))
            && node.trace.as_ref().is_some_and(|own| own.id == self.0.id)
    }

    /// Whether `node` may depend on this trace's arguments.
    pub(crate) fn covers(&self, node: &Node) -> bool {
        let traces = std::iter::successors(node.trace.as_ref(), |trace| trace.outer.as_ref());
        traces.take_while(|trace| trace.id >= self.0.id).any(|trace| trace.id == self.0.id)
    }
}

impl Drop for TraceScope {
    fn drop(&mut self) {
        self.0.running.store(false, Relaxed);
        if self.0.is_staging {
            STAGING.fetch_sub(1, Relaxed);
        }
        INNERMOST.set(self.0.outer.clone());
        let kept = std::mem::take(&mut *self.0.kept.lock());
        if let Some(outer) = self.0.live() {
            outer.kept.lock().extend(kept);
        }
        let retained = std::mem::take(&mut *self.0.retained.lock());
        for node in retained.iter().filter_map(Weak::upgrade) {
            match node.live_trace() {
                Some(outer) => outer.retain(&node),
                None => {
                    let inputs = std::mem::take(&mut *node.inputs.lock());
                    drop(inputs);
                }
            }
        }
    }
}
