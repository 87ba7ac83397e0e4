//! Gather and scatter, each the other's transpose. Indices have no derivative.

use unipool_ir::{AxisSet, ReduceOp, Result};

use super::{Batched, Call, Derivatives, Rules, for_each_wanted, shifted, sum_of_terms};
use crate::Array;
use crate::ops::{
    add, astype, broadcast_shapes, broadcast_to, conjugate, divide, equal, expand_set, fold, gather,
    index_dtype, iota, isnan, less_equal, logical_or, multiply, not_equal, ones_like, remainder, reshape_to,
    scatter, select, subtract, zeros, zeros_like,
};

/// The indexed axes and the indices for a batch. With `batch_too`, the batch axis is indexed as well.
fn batch_indices(
    axes: AxisSet,
    indices: &[Batched],
    size: usize,
    batch_too: bool,
) -> Result<(AxisSet, Vec<Array>)> {
    let rank = indices.iter().map(|index| index.shape().len()).max().unwrap_or(0);
    let mut arrays = indices.iter().map(|index| index.aligned(rank)).collect::<Result<Vec<_>>>()?;
    if !batch_too {
        return Ok((axes, arrays));
    }
    arrays.insert(0, iota(size, rank, index_dtype(size))?);
    Ok((shifted(axes).with(0), arrays))
}

pub(super) struct Gather(pub(super) AxisSet);

impl Rules for Gather {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        sum_of_terms(&tangents[..1], |_, tangent| gather(tangent, self.0, &call.inputs[1..]).map(Some))
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        for_each_wanted(cotangents, &wanted[..1], |_, cotangent| {
            scatter(&zeros_like(&call.inputs[0])?, self.0, &call.inputs[1..], cotangent, Some(ReduceOp::Sum))
                .map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let (axes, indices) = batch_indices(self.0, &inputs[1..], size, inputs[0].is_batched)?;
        Ok(vec![gather(&inputs[0].array, axes, &indices)?])
    }
}

pub(super) struct Scatter {
    pub(super) axes: AxisSet,
    pub(super) combine: Option<ReduceOp>,
}

/// A scatter's indices.
struct Places<'a>(AxisSet, &'a [Array]);

impl Places<'_> {
    fn read(&self, a: &Array) -> Result<Array> {
        gather(a, self.0, self.1)
    }

    fn write(&self, a: &Array, updates: &Array, combine: Option<ReduceOp>) -> Result<Array> {
        scatter(a, self.0, self.1, updates, combine)
    }

    /// Whether each update is the last one for its place.
    fn survivors(&self, target: &Array) -> Result<Array> {
        let shape = broadcast_shapes(self.1.iter().map(Array::shape))?;
        let (count, lengths) = (shape.iter().product::<usize>(), self.0.select(target.shape()));
        let numbers = |later| iota(count, later, index_dtype(count));
        // A table of all places for each of a few updates would make a loop over them quadratic.
        let is_last = if (1..=lengths.iter().product::<usize>().isqrt()).contains(&count) {
            let mut spares = less_equal(numbers(0)?, numbers(1)?)?;
            for (index, &length) in self.1.iter().zip(&lengths) {
                let place = remainder(astype(index, index_dtype(length))?, length)?;
                let place = reshape_to(&broadcast_to(&place, &shape)?, &[count])?;
                spares = logical_or(spares, not_equal(reshape_to(&place, &[count, 1])?, place)?)?;
            }
            reshape_to(&fold(&spares, ReduceOp::Min, AxisSet::EMPTY.with(1), false)?, &shape)?
        } else {
            let (all, numbers) =
                (Places(AxisSet::all(self.0.len()), self.1), reshape_to(&numbers(0)?, &shape)?);
            equal(all.read(&all.write(&zeros(&lengths, numbers.dtype())?, &numbers, None)?)?, numbers)?
        };
        expand_set(&is_last, (0..target.ndim() - self.0.len()).map(|axis| axis + shape.len()).collect())
    }

    /// The derivatives of the result by the target and by each update, where those are not just one.
    fn weights(&self, call: &Call, op: ReduceOp) -> Result<[Array; 2]> {
        let (target, result) = (&call.inputs[0], call.output());
        let results = self.read(result)?;
        let updates = broadcast_to(&call.inputs[1], results.shape())?;
        let wide = target.dtype().inexact().widened();
        if op == ReduceOp::Prod {
            // Zeros are counted apart, so that nothing is divided by one.
            let is_zero = equal(&updates, 0)?;
            let (zeros, nonzero) = (astype(&is_zero, wide)?, select(&is_zero, 1, &updates)?);
            let zero_count = self.write(&astype(zeros_like(target)?, wide)?, &zeros, Some(ReduceOp::Sum))?;
            let others = divide(self.read(&self.write(target, &nonzero, Some(op))?)?, nonzero)?;
            let of_target = self.write(&ones_like(target)?, &updates, Some(op))?;
            return Ok([of_target, select(subtract(self.read(&zero_count)?, zeros)?, 0, others)?]);
        }
        let hit =
            |value: &Array, result: &Array| astype(logical_or(equal(value, result)?, isnan(value)?)?, wide);
        let (target_hits, update_hits) = (hit(target, result)?, hit(&updates, &results)?);
        let ties = self.write(&target_hits, &update_hits, Some(ReduceOp::Sum))?;
        Ok([divide(target_hits, &ties)?, divide(update_hits, self.read(&ties)?)?])
    }
}

impl Rules for Scatter {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let places = Places(self.axes, &call.inputs[2..]);
        let (target, updates) = (call.tangent_or_zeros(tangents, 0)?, call.tangent_or_zeros(tangents, 1)?);
        Ok(vec![Some(match self.combine {
            None | Some(ReduceOp::Sum) => places.write(&target, &updates, self.combine)?,
            Some(op) => {
                let [of_target, of_updates] = places.weights(call, op)?;
                let from_updates = places.write(
                    &zeros_like(&of_target)?,
                    &multiply(updates, of_updates)?,
                    Some(ReduceOp::Sum),
                )?;
                add(multiply(target, of_target)?, from_updates)?
            }
        })])
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let places = Places(self.axes, &call.inputs[2..]);
        let weights =
            self.combine.filter(|&op| op != ReduceOp::Sum).map(|op| places.weights(call, op)).transpose()?;
        for_each_wanted(cotangents, &wanted[..2], |input, cotangent| {
            let passed = if input == 0 { cotangent.clone() } else { places.read(cotangent)? };
            match (&weights, self.combine) {
                (Some(weights), _) => multiply(passed, conjugate(&weights[input])?),
                (None, Some(_)) => Ok(passed),
                (None, None) if input == 0 => places.write(&passed, &zeros(&[], passed.dtype())?, None),
                (None, None) => select(places.survivors(cotangent)?, passed, 0),
            }
            .map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let (axes, indices) = batch_indices(self.axes, &inputs[2..], size, true)?;
        let rank = indices[0].ndim() - 1 + inputs[0].shape().len() - self.axes.len();
        Ok(vec![scatter(&inputs[0].spread(size)?, axes, &indices, &inputs[1].aligned(rank)?, self.combine)?])
    }
}
