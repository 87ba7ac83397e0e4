//! Trees of Python objects: lists, tuples and dicts around leaves.

mod claim;
mod structure;

use std::collections::HashMap;

pub use claim::Claim;
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyList, PyString, PyTuple};
pub use structure::{_flatten, Structure, is_plain_value};
use unipool::{Array, random};

use crate::arguments::{MAX_ITEMS, as_array, entries};
use crate::callback::call;
use crate::error::{Outcome, raise};
use crate::random::State;
use crate::results::Returned;

type Object<'py> = Bound<'py, PyAny>;

/// Deeper than any real tree, and shallow enough for a small thread's stack.
const MAX_DEPTH: usize = 200;

/// The depth inside a container at `depth`, of a tree in which `visited` nodes came before.
pub fn deeper(depth: usize, visited: usize) -> PyResult<usize> {
    // Containers that are shared can make a small tree endless.
    if visited >= MAX_ITEMS {
        raise!(PyValueError, "a tree has more than {MAX_ITEMS} nodes");
    }
    if depth >= MAX_DEPTH {
        raise!(PyRecursionError, "a tree is nested more than {MAX_DEPTH} deep, or has a cycle");
    }
    Ok(depth + 1)
}

/// Where a node is in its tree: a hash of the keys and indices that lead to it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Place(u64);

impl Place {
    fn child(self, key: u64) -> Self {
        Self((self.0.rotate_left(23) ^ key).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

/// A hash of a dict's key. Python's own is the same for some numbers, such as -1 and -2.
fn key_code(key: &Object<'_>, depth: usize) -> PyResult<u64> {
    if key.is_instance_of::<PyString>() {
        Ok(key.hash()? as u64)
    } else if let Ok(number) = key.extract::<i128>() {
        Ok(Place::default().child((number >> 64) as u64).child(number as u64).0)
    } else if let Ok(number) = key.cast::<PyFloat>() {
        Ok(number.value().to_bits())
    } else if let Ok(parts) = key.cast::<PyTuple>() {
        let add = |code: Place, part| Ok(code.child(key_code(&part, deeper(depth, 0)?)?));
        parts.iter().try_fold(Place(parts.len() as u64), add).map(|code| code.0)
    } else {
        Ok(key.hash()? as u64)
    }
}

/// The arrays among the leaves, in order. The random state counts as its key.
pub fn arrays_in(tree: &Object<'_>) -> Outcome<Vec<Array>> {
    Ok(arrays_and_places(tree)?.0)
}

/// [`arrays_in`], and where each of them is.
pub fn arrays_and_places(tree: &Object<'_>) -> Outcome<(Vec<Array>, Vec<Place>)> {
    let (mut arrays, mut places) = (Vec::new(), Vec::new());
    replace(tree, &mut |leaf| {
        arrays.push(leaf.array);
        places.push(leaf.place);
        Ok(None)
    })?;
    Ok((arrays, places))
}

/// An array in a tree.
struct Leaf<'a, 'py> {
    object: &'a Object<'py>,
    array: Array,
    place: Place,
}

/// Says what is to stand in the place of a leaf, if anything.
type Replacer<'a, 'py> = dyn FnMut(Leaf<'_, 'py>) -> Outcome<Option<Object<'py>>> + 'a;

/// Replaces arrays in place, so that containers such as modules keep their type and identity. Only
/// tuples are made anew.
fn replace<'py>(tree: &Object<'py>, replacer: &mut Replacer<'_, 'py>) -> Outcome<()> {
    replace_below(tree, Place::default(), 0, &mut 0, replacer).map(drop)
}

fn replace_below<'py>(
    node: &Object<'py>,
    place: Place,
    depth: usize,
    visited: &mut usize,
    replacer: &mut Replacer<'_, 'py>,
) -> Outcome<Option<Object<'py>>> {
    *visited += 1;
    if let Some(array) = as_array(node) {
        return replacer(Leaf { object: node, array, place });
    }
    let mut enter = |child: &Object<'py>, key: u64| {
        replace_below(child, place.child(key), deeper(depth, *visited)?, visited, replacer)
    };
    if let Ok(dict) = node.cast::<PyDict>() {
        for (key, child) in entries(dict) {
            if let Some(new) = enter(&child, key_code(&key, depth)?)? {
                dict.set_item(key, new)?;
            }
        }
    } else if let Ok(list) = node.cast::<PyList>() {
        for (index, child) in list.iter().enumerate() {
            if let Some(new) = enter(&child, index as u64)? {
                list.set_item(index, new)?;
            }
        }
    } else if let Ok(tuple) = node.cast::<PyTuple>() {
        let mut changed: Option<Vec<Object<'py>>> = None;
        for (index, child) in tuple.iter().enumerate() {
            if let Some(new) = enter(&child, index as u64)? {
                changed.get_or_insert_with(|| tuple.iter().collect())[index] = new;
            }
        }
        if let Some(children) = changed {
            return Ok(Some(make_tuple(node.py(), subclass(tuple).as_ref(), children)?));
        }
    } else if node.is_instance_of::<State>() {
        let array = random::state()?;
        let object = &array.clone().into_python(node.py())?;
        if let Some(new) = replacer(Leaf { object, array, place })?.as_ref().and_then(as_array) {
            random::set_state(&new)?;
        }
    }
    Ok(None)
}

/// Puts `arrays` in the places of those that are there, as far as they last.
pub fn fill(tree: &Object<'_>, arrays: &[Array]) -> Outcome<()> {
    let mut arrays = arrays.iter();
    replace(tree, &mut |old| {
        let new = arrays.next().filter(|new| new.id() != old.array.id());
        Ok(new.map(|new| new.clone().into_python(tree.py())).transpose()?)
    })
}

/// What becomes of the arrays that a function puts in a tree while that holds stand-ins.
#[derive(Clone, Copy, PartialEq)]
pub enum Writes {
    Kept,
    Undone,
}

/// Calls `function` while `stand_ins` have the places of the arrays in `tree`.
pub fn with_stand_ins<T>(
    tree: &Object<'_>,
    stand_ins: &[Array],
    writes: Writes,
    function: impl FnOnce() -> Outcome<T>,
) -> Outcome<T> {
    let (mut by_stand_in, mut by_place) = (HashMap::new(), HashMap::new());
    let mut ids = stand_ins.iter().map(Array::id);
    replace(tree, &mut |original| {
        by_stand_in.extend(ids.next().map(|id| (id, original.object.clone())));
        if writes == Writes::Undone {
            by_place.insert(original.place, original.object.clone());
        }
        Ok(None)
    })?;
    fill(tree, stand_ins)?;
    let outcome = function();
    replace(tree, &mut |leaf| Ok(by_place.get(&leaf.place).or(by_stand_in.get(&leaf.array.id())).cloned()))?;
    outcome
}

fn subclass<'py>(tuple: &Bound<'py, PyTuple>) -> Option<Object<'py>> {
    (!tuple.is_exact_instance_of::<PyTuple>()).then(|| tuple.get_type().into_any())
}

fn make_tuple<'py>(
    py: Python<'py>,
    class: Option<&Object<'py>>,
    children: Vec<Object<'py>>,
) -> PyResult<Object<'py>> {
    let tuple = PyTuple::new(py, children)?;
    let Some(class) = class else { return Ok(tuple.into_any()) };
    if class.hasattr(intern!(py, "_fields"))? {
        return call(class, tuple, None);
    }
    let has_the_children = |made: &Object<'py>| {
        let made = made.cast::<PyTuple>();
        made.is_ok_and(|made| made.len() == tuple.len() && made.iter().zip(&tuple).all(|(a, b)| a.is(&b)))
    };
    match call(class, (&tuple,), None) {
        Ok(made) if has_the_children(&made) => Ok(made),
        Err(error) if !error.is_instance_of::<PyException>(py) => Err(error),
        // Its constructor takes something other than the items.
        _ => py.get_type::<PyTuple>().call_method1(intern!(py, "__new__"), (class, tuple)),
    }
}
