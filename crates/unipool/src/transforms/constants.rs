//! The constants of an exported file. Each trace makes its own `w.T` or `w + 0`, so they are told by their bytes.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use unipool_ir::{Primitive, Result, Spec, View};

use crate::{Array, ops};

/// A constant with its axes in the order of its memory, and the operation that turns that back, if they differ.
pub(super) fn untransposed(constant: Array) -> Result<(Array, Option<Primitive>)> {
    crate::async_eval([&constant])?;
    let strides = constant.0.tensor.get().map(|tensor| &tensor.layout.strides).expect("it is scheduled");
    let places =
        Vec::from_iter((0..constant.ndim()).filter(|&axis| constant.shape()[axis] > 1 && strides[axis] != 0));
    let mut axes = places.clone();
    axes.sort_by_key(|&axis| Reverse(strides[axis].unsigned_abs()));
    if axes == places {
        return Ok((constant, None));
    }
    let mut order = Vec::from_iter(0..constant.ndim());
    places.into_iter().zip(axes).for_each(|(place, axis)| order[place] = axis);
    let back = View::Transpose(ops::inverse_order(&order).into());
    Ok((ops::permute(&constant, order)?, Some(Primitive::View(back))))
}

/// A constant's shape and dtype, and the CRC-32 of its bytes.
type Checksum = (Spec, u32);

/// Drops each constant that equals an earlier one. Returns the checksums of the rest, and every new number.
pub(super) fn deduplicate(constants: &mut Vec<Array>) -> Result<(Vec<Checksum>, Vec<usize>)> {
    crate::eval(&*constants)?;
    let (mut kept, mut entries, mut numbers) = (Vec::<Array>::new(), Vec::new(), Vec::new());
    let mut known = FxHashMap::<_, usize>::default();
    for constant in &*constants {
        let view = constant.read_contiguous()?;
        let entry = (constant.spec().clone(), crc32fast::hash(view.as_bytes().unwrap_or_default()));
        match known.get(&entry) {
            Some(&twin) if kept[twin].read_contiguous()?.as_bytes() == view.as_bytes() => numbers.push(twin),
            _ => {
                known.insert(entry.clone(), kept.len());
                numbers.push(kept.len());
                kept.push(constant.clone());
                entries.push(entry);
            }
        }
    }
    *constants = kept;
    Ok((entries, numbers))
}
