//! The macro [`s!`](crate::s), and what it takes.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use super::Index;
use crate::Array;

/// Writes NumPy's square brackets, for [`Array::index`], [`Array::assign`] and [`ops::update`](super::update).
///
/// | Item | In NumPy |
/// |---|---|
/// | `2`, `-1` | The same |
/// | `..`, `1..`, `1..-1`, `..=3` | `:`, `1:`, `1:-1`, `:4` |
/// | `1..;2`, `5..0;-1` | `1::2`, `5:0:-1` |
/// | `...` | The same |
/// | `Index::NewAxis` | `None` |
/// | `&indices`, `&mask` | An array of integers or of `bool` |
///
/// ```
/// use unipool::{Dtype, ops, s};
///
/// let x = ops::arange(0, 12, 1, Dtype::I32)?.reshape(&[3, 4])?;
/// assert_eq!(x.index(s![.., -1])?.to_vec::<i32>()?, [3, 7, 11]);
/// assert_eq!(x.index(s![1..-1, ..;-2])?.to_vec::<i32>()?, [7, 5]);
/// assert_eq!(x.assign(s![..., 1..], 0)?.sum(.., false)?.item::<i32>()?, 12);
/// # Ok::<(), unipool::Error>(())
/// ```
#[macro_export]
macro_rules! s {
    (@[$($done:expr,)*]) => {
        &[$(#[allow(clippy::reversed_empty_ranges)] $done),*] as &[$crate::ops::Index]
    };
    (@[$($done:expr,)*] ... $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::ops::Index::Ellipsis,] $($($rest)*)?)
    };
    (@[$($done:expr,)*] $range:expr; $step:expr $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::ops::Span::with_step($range, $step),] $($($rest)*)?)
    };
    (@[$($done:expr,)*] $item:expr $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::ops::Subscript::into_index($item),] $($($rest)*)?)
    };
    ($($items:tt)*) => {
        $crate::s!(@[] $($items)*)
    };
}

/// An item of [`s!`](crate::s). Unlike `Index::from`, it takes the common types of integers.
pub trait Subscript {
    /// It as an index.
    fn into_index(self) -> Index;
}

/// A range in [`s!`](crate::s).
pub trait Span {
    /// Python's `start:stop:step`.
    fn with_step(self, step: isize) -> Index;
}

/// A place on an axis. One that no `isize` holds is beyond every axis.
pub trait Position: Copy {
    /// It, or the nearest `isize`.
    fn saturated(self) -> isize;
}

macro_rules! positions {
    ($($type:ty),*) => {$(
        impl Position for $type {
            fn saturated(self) -> isize {
                (self as i128).clamp(isize::MIN as i128, isize::MAX as i128) as isize
            }
        }
    )*};
}

positions!(i32, i64, isize, u32, u64, usize);

impl<P: Position> Subscript for P {
    fn into_index(self) -> Index {
        Index::At(self.saturated())
    }
}

macro_rules! convertible {
    ($($type:ty),*) => {$(
        impl Subscript for $type {
            fn into_index(self) -> Index {
                self.into()
            }
        }
    )*};
}

convertible!(Index, Array, &Array);

/// The place after `last`, unless that is past an end of the axis.
fn beyond(last: impl Position, step: isize) -> Option<isize> {
    let (last, next) = (last.saturated(), last.saturated().saturating_add(step.signum()));
    ((last < 0) == (next < 0)).then_some(next)
}

macro_rules! spans {
    ($($type:ident$(<$position:ident>)? => |$range:pat_param, $step:ident| $start:expr, $stop:expr;)*) => {$(
        impl$(<$position: Position>)? Span for $type$(<$position>)? {
            fn with_step(self, $step: isize) -> Index {
                let $range = self;
                Index::Slice { start: $start, stop: $stop, step: $step }
            }
        }

        impl$(<$position: Position>)? Subscript for $type$(<$position>)? {
            fn into_index(self) -> Index {
                self.with_step(1)
            }
        }
    )*};
}

spans! {
    RangeFull => |_, step| None, None;
    Range<P> => |range, step| Some(range.start.saturated()), Some(range.end.saturated());
    RangeFrom<P> => |range, step| Some(range.start.saturated()), None;
    RangeTo<P> => |range, step| None, Some(range.end.saturated());
    RangeInclusive<P> => |range, step| Some(range.start().saturated()), beyond(*range.end(), step);
    RangeToInclusive<P> => |range, step| None, beyond(range.end, step);
}
