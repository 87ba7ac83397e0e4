//! Structures that hold arrays.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use crate::Array;

/// A structure with arrays as its leaves. Implement it to pass your own types through transforms.
pub trait Tree: Sized {
    /// The same structure with each array replaced. It must visit them in the same order every time.
    fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self;

    /// Feeds `state` whatever, apart from its arrays, can differ between two values of this type: lengths,
    /// keys, variants and settings. A compiled function is traced again for each.
    fn describe(&self, state: &mut dyn Hasher);

    /// Its arrays, in order.
    fn leaves(&self) -> Vec<Array> {
        let mut leaves = Vec::new();
        self.map(&mut |leaf| {
            leaves.push(leaf.clone());
            leaf.clone()
        });
        leaves
    }

    /// The same structure with its arrays replaced by `leaves`, as far as those last.
    fn with_leaves(&self, leaves: &[Array]) -> Self {
        let mut leaves = leaves.iter();
        self.map(&mut |old| leaves.next().unwrap_or(old).clone())
    }
}

impl Tree for Array {
    fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
        replace(self)
    }

    fn describe(&self, _: &mut dyn Hasher) {}
}

impl<T: Tree> Tree for Vec<T> {
    fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
        self.iter().map(|item| item.map(replace)).collect()
    }

    fn describe(&self, state: &mut dyn Hasher) {
        state.write_usize(self.len());
        self.iter().for_each(|item| item.describe(state));
    }
}

impl<T: Tree, const N: usize> Tree for [T; N] {
    fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
        std::array::from_fn(|place| self[place].map(replace))
    }

    fn describe(&self, state: &mut dyn Hasher) {
        self.iter().for_each(|item| item.describe(state));
    }
}

impl<T: Tree> Tree for Option<T> {
    fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
        self.as_ref().map(|item| item.map(replace))
    }

    fn describe(&self, state: &mut dyn Hasher) {
        state.write_u8(self.is_some().into());
        self.iter().for_each(|item| item.describe(state));
    }
}

impl<K: Ord + Clone + Hash, T: Tree> Tree for BTreeMap<K, T> {
    fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
        self.iter().map(|(key, item)| (key.clone(), item.map(replace))).collect()
    }

    fn describe(&self, mut state: &mut dyn Hasher) {
        state.write_usize(self.len());
        for (key, item) in self {
            key.hash(&mut state);
            item.describe(state);
        }
    }
}

impl Tree for () {
    fn map(&self, _: &mut dyn FnMut(&Array) -> Array) -> Self {}

    fn describe(&self, _: &mut dyn Hasher) {}
}

macro_rules! tuples {
    ($(($($item:ident $place:tt),*))*) => {$(
        impl<$($item: Tree),*> Tree for ($($item,)*) {
            fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
                ($(self.$place.map(replace),)*)
            }

            fn describe(&self, state: &mut dyn Hasher) {
                $(self.$place.describe(state);)*
            }
        }
    )*};
}

tuples!((A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

/// All that [`Tree::describe`] says, rather than a hash of it, which could collide.
pub(super) fn description(tree: &impl Tree) -> Vec<u8> {
    struct Transcript(Vec<u8>);
    impl Hasher for Transcript {
        fn write(&mut self, bytes: &[u8]) {
            self.0.extend(bytes);
        }

        fn finish(&self) -> u64 {
            self.0.len() as u64
        }
    }
    let mut transcript = Transcript(Vec::new());
    tree.describe(&mut transcript);
    transcript.0
}

/// A function between lists of arrays: the form that the transforms work on, compiled once.
pub(crate) type FlatFunction<'a> = Box<dyn FnOnce(&[Array]) -> unipool_ir::Result<Vec<Array>> + 'a>;

/// `function` on the leaves of trees like `input`. Its whole result is left in `output`.
pub(super) fn flatten_function<'a, T: Tree, U: Tree>(
    function: impl FnOnce(&T) -> unipool_ir::Result<U> + 'a,
    input: &'a T,
    output: &'a mut Option<U>,
) -> FlatFunction<'a> {
    Box::new(move |leaves| Ok(output.insert(function(&input.with_leaves(leaves))?).leaves()))
}

/// The structure that [`flatten_function`] left, once the function has run.
pub(super) fn rebuild<U: Tree>(output: &Option<U>, leaves: &[Array]) -> U {
    output.as_ref().expect("a transform that succeeds has run its function").with_leaves(leaves)
}
