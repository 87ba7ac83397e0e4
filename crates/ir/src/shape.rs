//! Shapes, sets of axes and broadcasting.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Dtype, Result, bail, ensure};

/// The most axes that an array can have.
pub const MAX_RANK: usize = 64;

/// The length of each axis.
pub type Shape = SmallVec<[usize; 4]>;

/// `items` as a small vector. `from_slice` calls `memcpy`, which costs more than a few axes do.
#[inline(always)]
pub fn small_copy<T: Copy + Default>(items: &[T]) -> SmallVec<[T; 4]> {
    small_from_fn(items.len(), |index| items[index])
}

/// The small vector of `item(0)` up to `item(length - 1)`, without the bookkeeping of `collect`.
#[inline(always)]
pub fn small_from_fn<T: Default>(length: usize, item: impl Fn(usize) -> T) -> SmallVec<[T; 4]> {
    if length > 4 {
        return SmallVec::from_vec((0..length).map(item).collect());
    }
    let at = |index| if index < length { item(index) } else { T::default() };
    SmallVec::from_buf_and_len([at(0), at(1), at(2), at(3)], length)
}

/// What is known of an array before it is computed.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spec {
    /// The length of each axis.
    pub shape: Shape,
    /// The type of the elements.
    pub dtype: Dtype,
}

/// The outputs of a primitive, of which there is nearly always one.
pub type Specs = SmallVec<[Spec; 1]>;

/// As messages show it: `float32[2, 3]`.
impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, &self.shape[..])
    }
}

impl Clone for Spec {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(&self.shape, self.dtype)
    }
}

impl Spec {
    /// An unchecked spec; see [`Spec::validate`].
    #[inline(always)]
    pub fn new(shape: &[usize], dtype: Dtype) -> Self {
        Self { shape: small_copy(shape), dtype }
    }

    /// Refuses a spec so large that arithmetic on its sizes and strides could overflow.
    pub fn validate(&self, op: &str) -> Result<()> {
        if self.is_valid() {
            return Ok(());
        }
        let rank = self.shape.len();
        ensure!(rank <= MAX_RANK, "[{op}] An array has at most {MAX_RANK} axes, not {rank}.");
        bail!("[{op}] Shape {} is too large to allocate.", Tuple(&self.shape))
    }

    #[inline]
    pub(crate) fn is_valid(&self) -> bool {
        let mut bytes = Dtype::F64.size();
        for &length in &self.shape {
            bytes = bytes.saturating_mul(length.max(1));
        }
        self.shape.len() <= MAX_RANK && isize::try_from(bytes).is_ok()
    }

    /// The number of elements.
    #[inline]
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes that a contiguous copy takes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.size() * self.dtype.size()
    }
}

/// The shape that both broadcast to. `op` opens the error message.
#[inline]
pub fn broadcast_shapes(op: &str, a: &[usize], b: &[usize]) -> Result<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = small_copy(long);
    for (length, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *length == 1 {
            *length = other;
        } else if other != 1 && other != *length {
            bail!("[{op}] Shapes {} and {} cannot be broadcast.", Tuple(a), Tuple(b));
        }
    }
    Ok(shape)
}

/// Whether an array of shape `from` can be repeated to fill `to`.
#[inline]
pub fn broadcasts_to(from: &[usize], to: &[usize]) -> bool {
    let Some(added) = to.len().checked_sub(from.len()) else { return false };
    (0..from.len()).all(|axis| from[axis] == 1 || from[axis] == to[added + axis])
}

/// Prints a list of numbers as `(2,3)`, for messages.
pub struct Tuple<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for Tuple<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<String> = self.0.iter().map(T::to_string).collect();
        write!(f, "({})", items.join(","))
    }
}

/// A set of axes, each below [`MAX_RANK`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AxisSet(u64);

impl AxisSet {
    /// No axes.
    pub const EMPTY: Self = Self(0);

    /// Every axis of an array of that rank.
    #[inline]
    pub fn all(rank: usize) -> Self {
        Self(!u64::MAX.unbounded_shl(rank.min(MAX_RANK) as u32))
    }

    /// Whether `axis` is in the set.
    #[inline]
    pub fn contains(self, axis: usize) -> bool {
        axis < MAX_RANK && self.0 >> axis & 1 == 1
    }

    /// The set with `axis` added.
    #[inline]
    pub fn with(self, axis: usize) -> Self {
        Self(self.0 | 1u64.unbounded_shl(axis as u32))
    }

    /// The number of axes.
    #[inline]
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether it has no axes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether an array of that rank has all of these axes.
    #[inline]
    pub fn fits(self, rank: usize) -> bool {
        self.0.unbounded_shr(rank as u32) == 0
    }

    /// The axes, ascending.
    #[inline]
    pub fn iter(self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (0..MAX_RANK - self.0.leading_zeros() as usize).filter(move |&axis| self.contains(axis))
    }

    /// The items at these axes.
    pub fn select<T: Copy>(self, items: &[T]) -> SmallVec<[T; 4]> {
        self.iter().map(|axis| items[axis]).collect()
    }

    /// The items at all other axes.
    pub fn remove<T: Copy>(self, items: &[T]) -> SmallVec<[T; 4]> {
        items.iter().enumerate().filter(|(axis, _)| !self.contains(*axis)).map(|(_, &item)| item).collect()
    }

    /// The inverse of [`AxisSet::remove`], with `filler` at these axes.
    pub fn insert<T: Copy>(self, items: &[T], filler: T) -> SmallVec<[T; 4]> {
        let mut items = SmallVec::from_slice(items);
        self.iter().for_each(|axis| items.insert(axis, filler));
        items
    }

    /// `shape` with these axes at length one.
    pub fn collapse(self, shape: &[usize]) -> Shape {
        small_from_fn(shape.len(), |axis| if self.contains(axis) { 1 } else { shape[axis] })
    }
}

impl FromIterator<usize> for AxisSet {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        axes.into_iter().fold(Self::EMPTY, Self::with)
    }
}
