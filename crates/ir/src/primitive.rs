//! The operations that graphs are made of, and the shapes of their results.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use crate::view::check_broadcast;
use crate::{
    AxisSet, BinaryOp, Dtype, ReduceOp, Result, Routine, Scalar, Shape, Slice, Spec, Specs, Tuple, UnaryOp,
    View, bail, broadcast_shapes, ensure, error, variant_name,
};

/// What a [`Primitive::Reduce`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reduction {
    /// A fold of the elements.
    Fold(ReduceOp),
    /// Their sum over their count, divided before it is narrowed.
    Mean,
}

/// Where an array's bytes may be kept. It changes speed and memory use, never a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum StorageMode {
    /// One copy, which CPU and GPU both use in place. The default on unified memory.
    Shared,
    /// Kept where it is computed, and mirrored when the other processor first reads it. The default
    /// beside a discrete GPU.
    Managed,
    /// Only in the GPU's memory once the GPU has used it. Each CPU read takes a temporary copy.
    Private,
}

/// One node of a graph. Public operations are compositions of these.
///
/// Exported functions store this by the names of its variants and fields, and of the types within it, so
/// those may be added to but not changed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Primitive {
    /// An array with one value everywhere.
    Fill(Scalar, Shape),
    /// The numbers from zero up to a length, as 32- or 64-bit integers.
    Iota(usize, Dtype),
    /// From `uint32` keys `[.., 2]`, an array of this shape for each, of its [random words](crate::Expr::Random).
    Random(Shape),
    /// A function of each element.
    Unary(UnaryOp),
    /// A function of two inputs of one dtype, which broadcast.
    Binary(BinaryOp),
    /// Chooses between its second and third input by its first; all three broadcast.
    Select,
    /// Converts each element.
    Cast(Dtype),
    /// Folds some axes, of which there is at least one.
    Reduce {
        /// What it computes.
        reduction: Reduction,
        /// The folded axes.
        axes: AxisSet,
        /// Whether they stay, with length one.
        keepdims: bool,
    },
    /// Moves no bytes, if it can be helped.
    View(View),
    /// The input, stored in row-major order.
    Contiguous {
        /// Whether column-major order will do too.
        allow_column_major: bool,
    },
    /// A copy of the input in a storage mode.
    Stored(StorageMode),
    /// Joins its inputs along an axis.
    Concatenate(usize),
    /// The first input with a part replaced by the second, which broadcasts to it.
    SliceUpdate(Slice),
    /// The first input, not to be had before the others are computed.
    Depends,
    /// An operation with a kernel of its own.
    Routine(Routine),
    /// An operation among processes. Its group means nothing to another program, so it is never stored.
    #[serde(skip)]
    Collective(crate::Collective),
}

impl Primitive {
    /// A lower-case name for messages and plans.
    pub fn name(&self) -> String {
        match self {
            Self::Collective(collective) => collective.op.name().to_owned(),
            Self::Unary(op) => variant_name(op),
            Self::Binary(op) => variant_name(op),
            Self::Reduce { reduction: Reduction::Fold(op), .. } => variant_name(op),
            Self::Reduce { reduction, .. } => variant_name(reduction),
            Self::View(view) => variant_name(view),
            Self::Routine(Routine::Linalg(linalg)) => variant_name(linalg),
            Self::Routine(Routine::Custom(kernel)) => kernel.code.name().to_owned(),
            Self::Routine(routine) => variant_name(routine),
            _ => variant_name(self),
        }
    }

    /// The shapes and dtypes of the results.
    ///
    /// This is the gate that keeps kernels in bounds: it refuses any inputs and attributes that
    /// they could not run safely, wherever those came from.
    pub fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let specs = match self {
            Self::Routine(routine) => routine.infer(inputs)?,
            _ => smallvec![self.unchecked_spec(inputs)?],
        };
        specs.iter().try_for_each(|spec| self.validate(spec))?;
        Ok(specs)
    }

    /// [`Primitive::infer`] for a primitive with one result.
    #[inline]
    pub fn infer_one(&self, inputs: &[&Spec]) -> Result<Spec> {
        let spec = self.unchecked_spec(inputs)?;
        self.validate(&spec)?;
        Ok(spec)
    }

    #[inline]
    fn validate(&self, spec: &Spec) -> Result<()> {
        if spec.is_valid() { Ok(()) } else { spec.validate(&self.name()) }
    }

    fn unchecked_spec(&self, inputs: &[&Spec]) -> Result<Spec> {
        let refuse = |dtype: Dtype| error!(Value, "[{}] Arrays of {dtype} are not supported.", self.name());
        let broadcast = |a: &[usize], b: &[usize]| {
            broadcast_shapes("", a, b).or_else(|_| broadcast_shapes(&self.name(), a, b))
        };
        Ok(match (self, inputs) {
            (Self::Fill(value, shape), []) => Spec::new(shape, value.dtype()),
            (&Self::Iota(length, dtype), []) if dtype.is_integer() && dtype.size() >= 4 => {
                Spec::new(&[length], dtype)
            }
            (Self::Random(shape), [keys]) if keys.dtype == Dtype::U32 && keys.shape.last() == Some(&2) => {
                let words = shape.iter().fold(1usize, |words, &length| words.saturating_mul(length));
                ensure!(u32::try_from(words).is_ok(), "[random] One key cannot give {words} words.");
                Spec::new(&[&keys.shape[..keys.shape.len() - 1], shape].concat(), Dtype::U32)
            }
            (Self::Unary(op), [a]) => Spec::new(&a.shape, op.dtype(a.dtype).ok_or_else(|| refuse(a.dtype))?),
            (Self::Binary(op), [a, b]) if a.dtype == b.dtype => Spec {
                dtype: op.dtype(a.dtype).ok_or_else(|| refuse(a.dtype))?,
                shape: broadcast(&a.shape, &b.shape)?,
            },
            (Self::Select, [mask, a, b]) if mask.dtype == Dtype::Bool && a.dtype == b.dtype => {
                Spec { shape: broadcast(&mask.shape, &broadcast(&a.shape, &b.shape)?)?, dtype: a.dtype }
            }
            (&Self::Cast(dtype), [a]) => Spec::new(&a.shape, dtype),
            (&Self::Reduce { reduction, axes, keepdims }, [a])
                if !axes.is_empty() && axes.fits(a.shape.len()) =>
            {
                let dtype = match reduction {
                    Reduction::Fold(op) => op.combine().dtype(a.dtype),
                    Reduction::Mean => BinaryOp::Divide.dtype(a.dtype),
                };
                let shape = if keepdims { axes.collapse(&a.shape) } else { axes.remove(&a.shape) };
                Spec { shape, dtype: dtype.ok_or_else(|| refuse(a.dtype))? }
            }
            (Self::Routine(routine), _) => routine.infer_one(inputs)?,
            (Self::Collective(collective), _) => collective.infer(inputs)?,
            (Self::View(view), [a]) => view.infer(a)?,
            (Self::Contiguous { .. } | Self::Stored(_), [a]) | (Self::Depends, [a, ..]) => (*a).clone(),
            (&Self::Concatenate(axis), [first, rest @ ..]) if axis < first.shape.len() => {
                concatenate(axis, first, rest)?
            }
            (Self::SliceUpdate(slice), [a, update]) if a.dtype == update.dtype => {
                slice.validate(&a.shape)?;
                check_broadcast(&update.shape, &slice.shape)?;
                (*a).clone()
            }
            _ => bail!("[{}] It cannot take the inputs {inputs:?}.", self.name()),
        })
    }
}

fn concatenate(axis: usize, first: &Spec, rest: &[&Spec]) -> Result<Spec> {
    let others = AxisSet::EMPTY.with(axis);
    let mut joined = first.clone();
    for next in rest {
        ensure!(
            next.dtype == first.dtype && others.collapse(&next.shape) == others.collapse(&first.shape),
            "[concatenate] Shapes {} and {} must agree in all but axis {axis}.",
            Tuple(&first.shape),
            Tuple(&next.shape)
        );
        joined.shape[axis] = joined.shape[axis].saturating_add(next.shape[axis]);
    }
    Ok(joined)
}
