//! Rotary position embedding.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use unipool_ir::{Dtype, Result, Slice, Tuple, ensure};

use crate::deferred::Call;
use crate::graph::{Node, Trace};
use crate::ops::{
    add, astype, broadcast_to, concatenate, cos, expand_dims, flip, index_dtype, iota, multiply, narrow,
    reciprocal, reshape_to, sin, subtract, update_slice,
};
use crate::plan::{Rotation, Shortcut};
use crate::{Arg, Array, Number, Operand, Stream};

/// How fast each pair of features turns.
#[derive(Clone, Copy, Debug)]
pub enum Frequencies<'a> {
    /// Pair `i` of `n` turns by one radian every `base^(i / n)` positions.
    Base(f64),
    /// The positions to a radian, for each pair.
    Periods(&'a Array),
}

/// The settings of [`rope`].
#[derive(Clone, Copy, Debug)]
pub struct Rope<'a> {
    /// How many of the features turn, from the first on.
    pub dims: usize,
    /// Whether a pair is two neighbours, rather than feature `i` and feature `i + dims / 2`.
    pub traditional: bool,
    /// How fast they turn.
    pub frequencies: Frequencies<'a>,
    /// What positions are multiplied by.
    pub scale: f64,
}

impl Rope<'_> {
    /// The angle for one position of each feature, negative for the first of a pair. Then a rotation is
    /// `x * cos + swapped * sin` for both, and so one kernel.
    fn signed_rates(&self, base: f64) -> Result<Array> {
        /// The bits of the base, the number of pairs, and whether they are neighbours.
        type Key = (u64, usize, bool);
        thread_local! {
            /// Every layer of a model asks for the same one or two at every token.
            static RECENT: RefCell<Vec<(Key, Array)>> = const { RefCell::new(Vec::new()) };
        }
        let pairs = self.dims / 2;
        let key = (base.to_bits(), pairs, self.traditional);
        if let Some(rates) = RECENT
            .with_borrow(|recent| recent.iter().find(|entry| entry.0 == key).map(|entry| entry.1.clone()))
        {
            return Ok(rates);
        }
        let rate = |feature: usize| {
            let (pair, second) = if self.traditional {
                (feature / 2, feature % 2)
            } else {
                (feature % pairs, feature / pairs)
            };
            (base.powf(-(pair as f64) / pairs as f64) * [-1.0, 1.0][second]) as f32
        };
        let rates = Array::build(&self.pair_shape(), Dtype::F32, |bytes| {
            let features = bytes.as_chunks_mut().0.iter_mut().enumerate();
            features.for_each(|(feature, bytes)| *bytes = rate(feature).to_ne_bytes());
            Ok(())
        })?;
        RECENT.with_borrow_mut(|recent| {
            recent.truncate(7);
            recent.insert(0, (key, rates.clone()));
        });
        Ok(rates)
    }

    /// The cosine and sine of each feature's angle at each position.
    fn table(&self, positions: Array) -> Result<[Array; 2]> {
        let angles = match self.frequencies {
            Frequencies::Base(base) => multiply(positions, self.signed_rates(base)?)?,
            Frequencies::Periods(periods) => {
                let second = astype(iota(2, (!self.traditional).into(), Dtype::I32)?, Dtype::F32)?;
                let periods = if self.traditional { expand_dims(periods, 1)? } else { periods.clone() };
                // With the shape of the table, the rates need no kernel of their own.
                let shape =
                    [&positions.shape()[..positions.ndim().saturating_sub(2)], &self.pair_shape()].concat();
                let rates = reciprocal(astype(broadcast_to(&periods, &shape)?, Dtype::F32)?)?;
                multiply(positions, multiply(rates, subtract(multiply(second, 2)?, 1)?)?)?
            }
        };
        Ok([cos(&angles)?, sin(&angles)?])
    }

    /// The table for `length` positions from `offset` on: that of the call before, if a graph still holds it.
    fn shared_table(
        &self,
        offset: i128,
        length: usize,
        positions: impl FnOnce() -> Result<Array>,
    ) -> Result<[Array; 2]> {
        /// The first word is the bits of the base, or the address of the periods.
        type Key = ([u64; 2], i128, [usize; 2], [bool; 2], Stream);
        /// With any periods, whose address no other node can have meanwhile.
        type Known = (Key, [Weak<Node>; 2], Option<Weak<Node>>);
        thread_local! {
            static LATEST: RefCell<Option<Known>> = const { RefCell::new(None) };
        }
        let (source, periods) = match self.frequencies {
            Frequencies::Base(base) => (base.to_bits(), None),
            Frequencies::Periods(periods) => {
                (Arc::as_ptr(&periods.0).addr() as u64, Some(Arc::downgrade(&periods.0)))
            }
        };
        let kind = [self.traditional, periods.is_some()];
        let key = ([source, self.scale.to_bits()], offset, [length, self.dims], kind, Stream::current()?);
        let known = LATEST.with_borrow(|latest| {
            let (_, [cosines, sines], _) = latest.as_ref().filter(|(known, ..)| *known == key)?;
            Some([cosines.upgrade()?, sines.upgrade()?].map(Array))
        });
        // One that has been scheduled may have failed.
        if let Some(table) = known.filter(|table| !table[0].is_scheduled()) {
            return Ok(table);
        }
        let table = self.table(positions()?)?;
        LATEST.set(Some((key, table.each_ref().map(|part| Arc::downgrade(&part.0)), periods)));
        Ok(table)
    }

    /// The rotation of one position as one node, if that can be had. Features that do not turn stay where they are.
    fn shortcut(&self, x: &Array, factor: f32, offsets: Option<&Array>) -> Result<Option<Array>> {
        let (last, is_partial) = (x.ndim() - 1, x.shape()[x.ndim() - 1] > self.dims);
        if x.shape()[last - 1] != 1 {
            return Ok(None);
        }
        let (rates, periods) = match self.frequencies {
            Frequencies::Base(base) => (self.signed_rates(base)?, false),
            Frequencies::Periods(periods) => (astype(periods, Dtype::F32)?, true),
        };
        let part = is_partial.then(|| narrow(x, last, 0, self.dims)).transpose()?;
        let turning = part.as_ref().unwrap_or(x);
        let inputs: &[&Array] =
            if let Some(offsets) = offsets { &[turning, &rates, offsets] } else { &[turning, &rates] };
        let rotation = Shortcut::Rotation(Rotation { traditional: self.traditional, periods, factor });
        match rotation.record(x.dtype(), inputs)? {
            Some(turned) if is_partial => update_slice(x, Slice::whole(turned.shape()), &turned).map(Some),
            turned => Ok(turned),
        }
    }

    fn defer(&self, x: &Array, offset: Arg) -> Result<Array> {
        let (base, periods) = match self.frequencies {
            Frequencies::Base(base) => (Some(base.into()), None),
            Frequencies::Periods(periods) => (None, Some(periods)),
        };
        let offsets = if let Arg::Array(offsets) = offset { Some(offsets) } else { None };
        let call =
            Call::Rope { dims: self.dims, traditional: self.traditional, base, scale: self.scale.into() };
        call.defer(&[Some(x), periods, offsets])
    }

    fn pair_shape(&self) -> [usize; 2] {
        if self.traditional { [self.dims / 2, 2] } else { [2, self.dims / 2] }
    }
}

/// Turns pairs of features of `x [B, .., T, D]` by angles that grow with the position along `T`. The first
/// position is `offset`: a number, or an array with one element or one for each of `B`.
pub fn rope(x: &Array, settings: Rope, offset: impl Operand) -> Result<Array> {
    // Any other number is likely to be the length of a cache.
    if Trace::defers() && matches!(offset.arg(), Arg::Array(_) | Arg::Number(Number::Int(0))) {
        return settings.defer(x, offset.arg());
    }
    let (rank, dims) = (x.ndim(), settings.dims);
    ensure!(
        rank >= 3 && x.dtype().is_float(),
        "[rope] The input must be floats with at least three axes, not {x:?}."
    );
    let (length, features) = (x.shape()[rank - 2], x.shape()[rank - 1]);
    ensure!(
        dims > 0 && dims.is_multiple_of(2) && dims <= features,
        "[rope] {dims} of {features} features cannot be paired."
    );
    ensure!(
        offset.arg().dtype().is_integer(),
        "[rope] The offset must be an integer, not {}.",
        offset.arg().dtype()
    );
    if let Frequencies::Periods(periods) = settings.frequencies {
        let (pairs, given) = (dims / 2, Tuple(periods.shape()));
        ensure!(periods.shape() == [pairs], "[rope] The frequencies must have shape ({pairs}), not {given}.");
    }
    let steps = |reach: usize| iota(length, 2, index_dtype(reach.saturating_add(length)));
    let [cosines, sines] = match offset.arg() {
        Arg::Number(Number::Int(offset)) if length == 1 => {
            let position = (offset as f64 * settings.scale) as f32;
            match settings.shortcut(x, position, None)? {
                Some(turned) => return Ok(turned),
                None => settings.shared_table(offset, length, || Array::constant(position))?,
            }
        }
        Arg::Number(Number::Int(offset)) => settings.shared_table(offset, length, || {
            let steps = steps(offset.unsigned_abs().try_into().unwrap_or(usize::MAX))?;
            multiply(add(steps, Number::Int(offset))?, settings.scale)
        })?,
        Arg::Number(_) => unreachable!("the offset is an integer"),
        Arg::Array(offsets) => {
            let fits = offsets.ndim() <= 1 && [1, x.shape()[0]].contains(&offsets.size());
            ensure!(
                fits,
                "[rope] Offsets of shape {} do not fit a batch of {}.",
                Tuple(offsets.shape()),
                x.shape()[0]
            );
            if let Some(turned) = settings.shortcut(x, settings.scale as f32, Some(offsets))? {
                return Ok(turned);
            }
            let each = reshape_to(offsets, &[vec![offsets.size()], vec![1; rank]].concat())?;
            settings.table(multiply(add(astype(steps(0)?, Dtype::F32)?, each)?, settings.scale)?)?
        }
    };
    let turning = narrow(x, rank - 1, 0, dims)?;
    let pairs = reshape_to(&turning, &[&x.shape()[..rank - 1], &settings.pair_shape()].concat())?;
    let swapped = flip(&pairs, if settings.traditional { -1 } else { -2 })?;
    let turned = astype(add(multiply(pairs, cosines)?, multiply(swapped, sines)?)?, x.dtype())?;
    let turned = reshape_to(&turned, turning.shape())?;
    if dims == features {
        Ok(turned)
    } else {
        concatenate(&[turned, narrow(x, rank - 1, dims, features - dims)?], -1)
    }
}
