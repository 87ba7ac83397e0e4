//! Turns the axes that a caller names into axes that exist.

use std::ops::RangeFull;

use unipool_ir::{AxisSet, Result, ensure, error};

/// Some axes of an array: `..` or `None` for all of them, one axis, or a list.
pub trait Axes {
    /// The axes as given, or `None` for all.
    fn listed(&self) -> Option<&[isize]>;
}

impl Axes for RangeFull {
    #[inline]
    fn listed(&self) -> Option<&[isize]> {
        None
    }
}

impl Axes for isize {
    #[inline]
    fn listed(&self) -> Option<&[isize]> {
        Some(std::slice::from_ref(self))
    }
}

impl Axes for [isize] {
    #[inline]
    fn listed(&self) -> Option<&[isize]> {
        Some(self)
    }
}

impl<const N: usize> Axes for [isize; N] {
    #[inline]
    fn listed(&self) -> Option<&[isize]> {
        Some(self)
    }
}

impl Axes for Vec<isize> {
    #[inline]
    fn listed(&self) -> Option<&[isize]> {
        Some(self)
    }
}

impl<T: Axes> Axes for Option<T> {
    #[inline]
    fn listed(&self) -> Option<&[isize]> {
        self.as_ref()?.listed()
    }
}

impl<T: Axes + ?Sized> Axes for &T {
    #[inline]
    fn listed(&self) -> Option<&[isize]> {
        (**self).listed()
    }
}

#[inline]
pub(crate) fn resolve_axis(op: &str, axis: isize, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis.unsigned_abs()) };
    let invalid = || error!(Axis, "[{op}] Axis {axis} is out of range for an array with {rank} axes.");
    resolved.filter(|&axis| axis < rank).ok_or_else(invalid)
}

pub(crate) fn resolve_set(op: &str, axes: Option<&[isize]>, rank: usize) -> Result<AxisSet> {
    let Some(axes) = axes else { return Ok(AxisSet::all(rank)) };
    axes.iter().try_fold(AxisSet::EMPTY, |set, &axis| {
        let resolved = resolve_axis(op, axis, rank)?;
        ensure!(!set.contains(resolved), "[{op}] Axis {axis} is named twice.");
        Ok(set.with(resolved))
    })
}

/// Lengths or axes as the public operations take them.
pub(crate) fn signed(items: impl IntoIterator<Item = usize>) -> Vec<isize> {
    items.into_iter().map(|item| item as isize).collect()
}
