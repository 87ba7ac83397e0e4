//! Which arrays see a write through lent bytes.
//!
//! An array and its views form an *alias set*. Arrays are immutable, so several sets may use one buffer, which makes
//! copies free: the first is its *home*, and the arrays of the others are *borrowers*. Before outside code can write
//! the buffer, the borrowers move to copies of their own.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use unipool_ir::Primitive;
use unipool_runtime::{Buffer, Tensor};

use super::{GraphLock, Node, Op};
use crate::Array;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct AliasSet(u64);

/// The home of a buffer that no set has claimed, and the set of a node that was never asked for one.
const UNSET: u64 = 0;
/// The home of a buffer that only has borrowers.
const NOBODY: u64 = u64::MAX;
/// Added to the set of a node that is neither a view nor given data.
const COMPUTED: u64 = 1;

impl AliasSet {
    fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(2);
        Self(NEXT.fetch_add(2, Relaxed))
    }

    /// Makes it the home of `buffer`.
    pub(crate) fn settle_in(self, buffer: &Buffer) {
        buffer.home().store(self.0, Relaxed);
    }
}

/// A node's place in an alias set.
#[derive(Default)]
pub(crate) struct Membership(AtomicU64);

impl Membership {
    /// That of given data, which starts a set.
    pub(super) fn of_data() -> Self {
        Self(AliasSet::new().0.into())
    }

    /// That of a new node.
    #[inline]
    pub(super) fn of(op: &Op, inputs: &[&Array]) -> Self {
        match (op, inputs) {
            (Op::Primitive(Primitive::View(_)) | Op::Argument, [input]) => Self(input.alias_set().0.into()),
            _ => Self::default(),
        }
    }
}

/// A node's value. It is set once, and a borrower may then move once.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Slot {
    moved: OnceLock<Box<Tensor>>,
    first: OnceLock<Tensor>,
}

impl Slot {
    #[inline]
    pub(crate) fn get(&self) -> Option<&Tensor> {
        self.moved.get().map(Box::as_ref).or(self.first.get())
    }
}

/// What the arrays in [`REGISTRY`] are found by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    /// They borrow the buffer with this id, and are of this set.
    Borrowers(usize, AliasSet),
    /// They are copies, not yet scheduled, of arrays of this set.
    Snapshots(AliasSet),
}

struct Registry {
    nodes: BTreeMap<(Key, usize), Weak<Node>>,
    /// The length at which the nodes that have been dropped are swept out.
    sweep_at: usize,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { nodes: BTreeMap::new(), sweep_at: 0 });

fn with_registry<T>(work: impl FnOnce(&mut Registry) -> T) -> T {
    work(&mut REGISTRY.lock())
}

fn register(key: Key, array: &Array) {
    with_registry(|registry| {
        if registry.nodes.len() >= registry.sweep_at {
            registry.nodes.retain(|_, node| node.strong_count() > 0);
            registry.sweep_at = 2 * registry.nodes.len() + 32;
        }
        registry.nodes.insert((key, array.id()), Arc::downgrade(&array.0));
    });
}

/// The living arrays from `first` to `last`, in that order. A node gains a holder only under the lock of the graph.
fn registered(_lock: &GraphLock, first: Key, last: Key) -> Vec<Array> {
    with_registry(|registry| {
        let nodes = registry.nodes.range((first, 0)..=(last, usize::MAX));
        nodes.filter_map(|(_, node)| node.upgrade().map(Array)).collect()
    })
}

/// The borrowers of `buffer` that are of `set`, or all of them, set by set.
pub(crate) fn borrowers(lock: &GraphLock, buffer: &Buffer, set: Option<AliasSet>) -> Vec<Array> {
    let key = |otherwise| Key::Borrowers(buffer.id(), set.unwrap_or(AliasSet(otherwise)));
    let mut arrays = registered(lock, key(UNSET), key(NOBODY));
    arrays.retain(|array| array.is_borrower() && array.value().buffer.id() == buffer.id());
    arrays
}

/// Takes the snapshots of arrays of `set` that are yet to be scheduled.
pub(crate) fn take_snapshots(lock: &GraphLock, set: AliasSet) -> Vec<Array> {
    let key = Key::Snapshots(set);
    let mut arrays = registered(lock, key, key);
    with_registry(|registry| arrays.iter().for_each(|array| _ = registry.nodes.remove(&(key, array.id()))));
    arrays.retain(|array| !array.is_scheduled());
    arrays
}

/// Lets the next set that is scheduled on `buffer`, whose owners are all about to go, be its home.
pub(crate) fn vacate(buffer: &Buffer) {
    buffer.home().store(UNSET, Relaxed);
}

impl Array {
    #[inline]
    pub(crate) fn alias_set(&self) -> AliasSet {
        let own = &self.0.membership.0;
        let known = match own.load(Relaxed) {
            UNSET => {
                let new = AliasSet::new().0 | COMPUTED;
                own.compare_exchange(UNSET, new, Relaxed, Relaxed).err().unwrap_or(new)
            }
            known => known,
        };
        AliasSet(known & !COMPUTED)
    }

    /// The same value, which sees no write to another array's bytes. Nothing is copied unless some are lent.
    #[doc(hidden)]
    #[inline]
    pub fn unaliased(self) -> Self {
        let owns_its_bytes = || self.0.tensor.get().is_some_and(|tensor| tensor.buffer.owners() == 1);
        let is_alone = Arc::strong_count(&self.0) == 1
            && (self.0.membership.0.load(Relaxed) == UNSET || owns_its_bytes());
        if is_alone { self } else { self.with_membership(AliasSet::new().0 | COMPUTED) }
    }

    /// Like [`Array::unaliased`], but it keeps today's value even if it is evaluated after such a write.
    #[doc(hidden)]
    pub fn snapshot(self) -> Self {
        let source = self.alias_set();
        let copy = self.unaliased();
        if !copy.is_scheduled() && !copy.is_traced() {
            register(Key::Snapshots(source), &copy);
        }
        copy
    }

    /// The same value as an array of `set`.
    pub(crate) fn aliasing(self, set: AliasSet) -> Self {
        let is_member = self.0.membership.0.load(Relaxed) & !COMPUTED == set.0;
        if is_member { self } else { self.with_membership(set.0) }
    }

    fn with_membership(self, membership: u64) -> Self {
        let is_unique = Arc::strong_count(&self.0) == 1;
        let copy = match self.0.tensor.get() {
            None if is_unique => self,
            Some(tensor) if !self.is_traced() => match Self::leaf(tensor.clone(), membership) {
                Some(leaf) => return leaf,
                None => self.lazy_copy(),
            },
            _ => self.lazy_copy(),
        };
        copy.0.membership.0.store(membership, Relaxed);
        copy
    }

    pub(crate) fn lazy_copy(&self) -> Self {
        Self::record(Op::Copy, self.spec().clone(), None, &[self])
    }

    /// A view of it that is scheduled already, as `rearrange` of its tensor, if that can be had.
    #[inline]
    pub(crate) fn scheduled_view(&self, rearrange: impl FnOnce(&Tensor) -> Tensor) -> Option<Self> {
        let (tensor, set) = (self.0.tensor.get()?, self.alias_set());
        if tensor.buffer.owners() == 1 && self.is_borrower() && !self.repeats_elements() {
            set.settle_in(&tensor.buffer);
        }
        Self::leaf(rearrange(tensor), set.0)
    }

    /// `None` if it would have to borrow bytes that outside code can write.
    #[inline]
    fn leaf(tensor: Tensor, membership: u64) -> Option<Self> {
        let leaf = Self::data(&tensor, Membership(membership.into()));
        leaf.occupy(tensor).then_some(leaf)
    }

    /// Gives it its value. False means that it must move at once, since outside code can write those bytes.
    #[inline]
    pub(crate) fn occupy(&self, tensor: Tensor) -> bool {
        let set = self.alias_set();
        let buffer = &self.0.tensor.first.get_or_init(|| tensor).buffer;
        if buffer.home().load(Relaxed) == set.0 {
            return true;
        }
        let home = if self.repeats_elements() { NOBODY } else { set.0 };
        if buffer.home().compare_exchange(UNSET, home, Relaxed, Relaxed).is_ok() && home == set.0 {
            return true;
        }
        register(Key::Borrowers(buffer.id(), set), self);
        !buffer.is_aliased()
    }

    /// Moves a borrower to a buffer that its set has to itself.
    pub(crate) fn move_to(&self, _lock: &GraphLock, tensor: Tensor) {
        self.alias_set().settle_in(&tensor.buffer);
        _ = self.0.tensor.moved.set(Box::new(tensor));
    }

    /// Whether the buffer of this scheduled array is not its set's own.
    pub(crate) fn is_borrower(&self) -> bool {
        self.value().buffer.home().load(Relaxed) != self.alias_set().0
    }

    /// Whether this scheduled array is no view, yet is laid out as a broadcast: one write would change many elements.
    pub(crate) fn repeats_elements(&self) -> bool {
        self.0.membership.0.load(Relaxed) & COMPUTED != 0
            && self.value().layout.axes().any(|(length, stride)| length > 1 && stride == 0)
    }

    /// The array that it is a copy of, or itself.
    pub(crate) fn original(&self) -> Self {
        let source = |array: &Self| matches!(array.0.op, Op::Copy).then(|| array.inputs().pop()).flatten();
        std::iter::successors(source(self), source).last().unwrap_or_else(|| self.clone())
    }

    pub(crate) fn value(&self) -> &Tensor {
        self.0.tensor.get().expect("it has been scheduled")
    }
}

/// The set that a result of a function is of.
#[derive(Clone, Copy)]
pub(crate) enum Aliases {
    Argument(usize),
    /// That of an earlier result.
    Result(usize),
    Nothing,
}

impl Aliases {
    /// What each of the `results` of a trace aliases.
    pub(crate) fn of_results(arguments: &[Array], results: &[Array]) -> Arc<[Self]> {
        let by_argument = |(place, argument): (usize, &Array)| (argument.alias_set(), Self::Argument(place));
        let mut known: BTreeMap<AliasSet, Self> = arguments.iter().enumerate().map(by_argument).collect();
        let of = |(place, result): (usize, &Array)| {
            let found = known.get(&result.alias_set()).copied();
            known.entry(result.alias_set()).or_insert(Self::Result(place));
            found.unwrap_or(Self::Nothing)
        };
        results.iter().enumerate().map(of).collect()
    }

    /// Puts the `results` of a replay in the sets that they had in the trace.
    pub(crate) fn restore(all: &[Self], arguments: &[Array], results: Vec<Array>) -> Vec<Array> {
        let mut restored: Vec<Array> = Vec::with_capacity(results.len());
        for (result, &aliases) in results.into_iter().zip(all) {
            restored.push(match aliases {
                Self::Argument(place) => result.aliasing(arguments[place].alias_set()),
                Self::Result(place) => result.aliasing(restored[place].alias_set()),
                Self::Nothing => result.unaliased(),
            });
        }
        restored
    }
}
