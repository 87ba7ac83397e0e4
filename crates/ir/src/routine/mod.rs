//! Operations with kernels of their own: what each computes, and what a back end may rely on.
//!
//! No operand of a launch is empty. Outputs are contiguous, and so are inputs, unless a routine says
//! otherwise. An *index* input has one of the four 32- and 64-bit integer dtypes; negative indices
//! count from the end, and one that is out of range touches no memory and fails the launch with
//! [`index_error`].

mod attention;
mod conv;
mod custom;
mod fft;
mod linalg;
mod packing;

use std::sync::Arc;

pub use attention::Attention;
pub use conv::{Conv, ConvAxis, ConvRole};
pub use custom::{
    CustomCode, CustomInput, CustomKernel, InternedCode, KernelSource, Language, MathMode, TemplateValue,
};
pub use fft::Fft;
pub use linalg::{Breakdown, Linalg};
pub use packing::{Format, Mode};
use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use crate::{
    AxisSet, BinaryOp, Dtype, Error, ReduceOp, Result, Shape, Spec, Specs, Tuple, bail, broadcast_shapes,
    ensure, error, small_from_fn,
};

/// An operation that is not a fused program.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Routine {
    /// `[.., M, K] × [.., K, N]`, in any dtype but `bool`, summed in `float32` or wider.
    ///
    /// A launch has both inputs broadcast to the output's batch axes, with strides that are not
    /// negative, and each has a [`matrix_order`](crate::Layout::matrix_order).
    Matmul {
        /// Whether `float32` inputs may be rounded to TF32.
        tf32: bool,
    },
    /// `[.., M, K] × [K, N]` as in `float32`, where a side or the result is stored in 16-bit floats. A launch has the
    /// rows as one matrix, and is laid out as for [`Routine::Matmul`]. Without a kernel it is lowered as casts and that.
    MixedMatmul {
        /// Whether `float32` inputs may be rounded to TF32.
        tf32: bool,
        /// That of the result.
        dtype: Dtype,
    },
    /// From `a [A, M, K]`, `b [B, K, N]` and two index inputs of one shape and dtype, the products
    /// `a[left[i]] × b[right[i]]`. The matrices are laid out as for [`Routine::Matmul`], and the
    /// indices have any strides.
    GatherMatmul {
        /// Whether `float32` inputs may be rounded to TF32.
        tf32: bool,
    },
    /// From `a [M, K]`, `b [K, N]` and `uint32` pairs `[.., 2]`, the products `a[:, s..e] × b[s..e]`;
    /// zero where `s >= e`, an index error where `e > K`. Laid out as for [`Routine::Matmul`].
    SegmentedMatmul {
        /// Whether `float32` inputs may be rounded to TF32.
        tf32: bool,
    },
    /// From a source and one index input for each of the axes, all of one dtype, an array whose shape
    /// is that of the indices followed by the source's other axes.
    ///
    /// A launch has the indices broadcast to one shape, and any strides in any input.
    Gather(AxisSet),
    /// The reverse of a gather: from a target, updates that broadcast to the gather's shape, and the
    /// indices, the target with the updates applied.
    ///
    /// A launch's inputs are only the updates and indices, broadcast and with any strides. Its output
    /// already holds the target, with its axes stored in any order.
    Scatter {
        /// The indexed axes.
        axes: AxisSet,
        /// How an update joins what is there; sums are kept in a wide type. Without it an update
        /// replaces, and of several for one place the last in row-major order stays.
        combine: Option<ReduceOp>,
    },
    /// A running fold along one axis, kept in a wide type and blocked so that it does not stall.
    Scan {
        /// An operation with an [identity](BinaryOp::identity).
        op: BinaryOp,
        /// The axis.
        axis: usize,
        /// Whether it runs from the end.
        reverse: bool,
        /// Whether an element takes part in its own result.
        inclusive: bool,
    },
    /// The running sum of the last axis in `float32`, from left to right and rounded at each step. It has no
    /// derivative, and is for results that depend on that very rounding.
    SequentialSum,
    /// A stable ascending sort of the last axis. NaN comes last; the two zeros are equal.
    Sort {
        /// Whether to give the `uint32` positions instead of the values.
        indices: bool,
    },
    /// Like a sort, but only element `kth` need be in its place, with none greater before it and
    /// none less after it. Both forms arrange the same input alike.
    Partition {
        /// The place along the last axis.
        kth: usize,
        /// Whether to give the `uint32` positions instead of the values.
        indices: bool,
    },
    /// From sorted rows `[.., N]` and values `[.., M]`, the `uint32` places at which to insert them.
    SearchSorted {
        /// Whether a value goes after its equals.
        right: bool,
    },
    /// What older exported functions hold for a [`Primitive::Random`](crate::Primitive::Random) of one axis. No graph
    /// has it.
    RandomBits(usize),
    /// A convolution or one of its gradients.
    Conv(Conv),
    /// A Fourier transform.
    Fft(Fft),
    /// A matrix factorisation or solver.
    Linalg(Linalg),
    /// Attention.
    Attention(Attention),
    /// Attention of up to [`Attention::MAX_PACKED_QUERIES`] queries to keys and values that are quantized, in the
    /// affine mode with 2, 4 or 8 bits. `k` and `v` are their packed words, and the last four inputs are the scales
    /// and biases of one and then the other, laid out as those are. It only stands in for a composition.
    #[serde(skip)]
    QuantizedAttention(Attention, Format),
    /// From `q`, `k`, `v`, the result of [`Routine::Attention`], its cotangent and any mask and sinks, the cotangents
    /// of the first three, each stored as `[B, position, head, feature]`, and that of any sinks. The first five inputs
    /// are laid out as `q` is there.
    AttentionGradient(Attention),
    /// From rows `x [.., K]`, packed weights `[N, ..]`, their scales and, if affine, their biases, `x × wᵀ`.
    /// The scales and biases of affine weights have the dtype of `x`. A launch has the rows as one matrix.
    QuantizedMatmul(Format),
    /// From `x [A, M, K]`, two index inputs of one shape and dtype, and a stack `[B, N, ..]` of such weights,
    /// the products `x[left[i]] × w[right[i]]ᵀ`. The indices have any strides, and the parts of the stack one
    /// [`Layout::lines_apart`](crate::Layout::lines_apart).
    GatherQuantizedMatmul(Format),
    /// The same with a stack `[B, K, ..]` whose lines are the rows of the right side: `x[left[i]] × w[right[i]]`.
    GatherQuantizedMatmulUntransposed(Format),
    /// A user's kernel. It is code that can do anything, so a file that holds one is read only on request.
    Custom(Arc<CustomKernel>),
}

/// The variable that has indices clamped before any kernel sees them.
pub const INDEX_CHECK: &str = "UNIPOOL_INDEX_CHECK";

/// The failure of a launch that met `index` on an axis of `length`.
pub fn index_error(index: i128, length: usize) -> Error {
    let way_out = match length {
        0 => String::new(),
        _ => format!(" For a program that discards such entries, set {INDEX_CHECK}=clamp."),
    };
    error!(Index, "[index] Index {index} is out of range for an axis of length {length}.{way_out}")
}

impl Routine {
    pub(crate) fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        match self {
            Self::AttentionGradient(attention) => {
                attention.infer_gradient(inputs).ok_or_else(|| self.refusal(inputs))
            }
            Self::Linalg(linalg) => linalg.infer(inputs),
            Self::Custom(kernel) => kernel.infer(inputs),
            _ => Ok(smallvec![self.infer_one(inputs)?]),
        }
    }

    #[cold]
    fn refusal(&self, inputs: &[&Spec]) -> Error {
        error!(Value, "[{}] It cannot take the inputs {inputs:?}.", crate::variant_name(self))
    }

    /// The first result.
    pub(crate) fn infer_one(&self, inputs: &[&Spec]) -> Result<Spec> {
        let spec = match (self, inputs) {
            (Self::Matmul { .. }, [a, b]) => {
                let matrix = product_shape(a, b)?;
                let (left, right) = (&a.shape[..a.shape.len() - 2], &b.shape[..b.shape.len() - 2]);
                Some(joined(&broadcast_shapes("matmul", left, right)?, &matrix, a.dtype))
            }
            (&Self::MixedMatmul { tf32, dtype }, [a, b]) => {
                let fits = [a.dtype, b.dtype, dtype].iter().all(|dtype| dtype.widened() == Dtype::F32);
                let [a, b] = [a, b].map(|side| Spec::new(&side.shape, Dtype::F32));
                let product = Self::Matmul { tf32 }.infer_one(&[&a, &b])?;
                (fits && b.shape.len() == 2 && b.shape[0] > 0).then_some(Spec { dtype, ..product })
            }
            (Self::GatherMatmul { .. }, [a, b, left, right]) => {
                let fits = a.shape.len() == 3 && b.shape.len() == 3 && left == right && is_index(left.dtype);
                fits.then_some(joined(&left.shape, &product_shape(a, b)?, a.dtype))
            }
            (Self::SegmentedMatmul { .. }, [a, b, segments]) => {
                let fits = a.shape.len() == 2 && b.shape.len() == 2 && segments.dtype == Dtype::U32;
                let matrix = product_shape(a, b)?;
                segments.shape.strip_suffix(&[2]).filter(|_| fits).map(|s| joined(s, &matrix, a.dtype))
            }
            (&Self::Gather(axes), [source, indices @ ..]) => Some(gathered(source, axes, indices)?),
            (&Self::Scatter { axes, combine }, [target, updates, indices @ ..]) => {
                let wanted = gathered(target, axes, indices)?;
                wanted.validate("scatter")?;
                ensure!(
                    broadcast_shapes("", &updates.shape, &wanted.shape).is_ok_and(|s| s == wanted.shape),
                    "[scatter] Updates of shape {} cannot be broadcast to {}.",
                    Tuple(&updates.shape),
                    Tuple(&wanted.shape)
                );
                let combines = combine.is_none_or(|op| op.combine().dtype(target.dtype).is_some());
                (combines && updates.dtype == target.dtype).then(|| (*target).clone())
            }
            (&Self::Scan { op, axis, .. }, [a]) => {
                let folds = op.identity(a.dtype).is_some() && op.dtype(a.dtype).is_some();
                (folds && axis < a.shape.len()).then(|| (*a).clone())
            }
            (Self::SequentialSum, [a]) => {
                (a.dtype == Dtype::F32 && !a.shape.is_empty()).then(|| (*a).clone())
            }
            (&Self::Sort { indices }, [a]) => sorted(a, indices)?,
            (&Self::Partition { kth, indices }, [a]) => sorted(a, indices)?.filter(|_| kth < last(a)),
            (Self::SearchSorted { .. }, [rows, values]) => {
                let batch = |x: &Spec| x.shape.split_last().map(|(_, batch)| Shape::from_slice(batch));
                let fits = rows.dtype == values.dtype && batch(rows) == batch(values);
                sorted(rows, true)?.filter(|_| fits).map(|_| Spec::new(&values.shape, Dtype::U32))
            }
            (Self::Conv(conv), [a, b]) => Some(conv.infer(a, b)?),
            (Self::Fft(fft), [a]) => fft.infer(a),
            (Self::Attention(attention), _) => attention.infer(inputs),
            (&Self::QuantizedAttention(attention, format), _) => attention.infer_packed(format, inputs),
            (Self::QuantizedMatmul(format), [x, weights @ ..]) => format
                .columns(x, weights, 2)
                .map(|columns| joined(&x.shape[..x.shape.len() - 1], &[columns], x.dtype)),
            (Self::GatherQuantizedMatmul(format), [x, left, right, weights @ ..]) => {
                let fits = x.shape.len() == 3 && left == right && is_index(left.dtype);
                let columns = format.columns(x, weights, 3).filter(|_| fits);
                columns.map(|columns| joined(&left.shape, &[x.shape[1], columns], x.dtype))
            }
            (Self::GatherQuantizedMatmulUntransposed(format), [x, left, right, weights @ ..]) => {
                let fits = x.shape.len() == 3 && left == right && is_index(left.dtype);
                let columns = weights.get(1).and_then(|scales| last(scales).checked_mul(format.group_size()));
                let lines = |&columns: &usize| format.columns(&Spec::new(&[columns], x.dtype), weights, 3);
                let columns = columns.filter(|columns| fits && lines(columns) == Some(x.shape[2]));
                columns.map(|columns| joined(&left.shape, &[x.shape[1], columns], x.dtype))
            }
            (Self::AttentionGradient(_) | Self::Linalg(_) | Self::Custom(_), _) => {
                self.infer(inputs)?.into_iter().next()
            }
            _ => None,
        };
        spec.ok_or_else(|| self.refusal(inputs))
    }
}

fn is_index(dtype: Dtype) -> bool {
    dtype.is_integer() && dtype.size() >= 4
}

fn last(a: &Spec) -> usize {
    a.shape.last().copied().unwrap_or(0)
}

#[inline]
fn joined(outer: &[usize], inner: &[usize], dtype: Dtype) -> Spec {
    let length = |axis| if axis < outer.len() { outer[axis] } else { inner[axis - outer.len()] };
    Spec { shape: small_from_fn(outer.len() + inner.len(), length), dtype }
}

fn product_shape(a: &Spec, b: &Spec) -> Result<[usize; 2]> {
    ensure!(
        a.dtype == b.dtype && a.dtype != Dtype::Bool,
        "[matmul] Cannot multiply matrices of {} and {}.",
        a.dtype,
        b.dtype
    );
    match (&a.shape[..], &b.shape[..]) {
        (&[.., rows, inner], &[.., other, columns]) if inner == other => Ok([rows, columns]),
        _ => bail!(
            "[matmul] The last axis of shape {} must match the second to last of shape {}.",
            Tuple(&a.shape),
            Tuple(&b.shape)
        ),
    }
}

fn gathered(source: &Spec, axes: AxisSet, indices: &[&Spec]) -> Result<Spec> {
    ensure!(
        !indices.is_empty()
            && axes.len() == indices.len()
            && axes.fits(source.shape.len())
            && indices.iter().all(|index| is_index(index.dtype) && index.dtype == indices[0].dtype),
        "[index] Shape {} cannot be indexed by {indices:?}.",
        Tuple(&source.shape)
    );
    let shape =
        indices.iter().try_fold(Shape::new(), |s, index| broadcast_shapes("index", &s, &index.shape))?;
    Ok(joined(&shape, &axes.remove(&source.shape), source.dtype))
}

fn sorted(a: &Spec, indices: bool) -> Result<Option<Spec>> {
    ensure!(
        u32::try_from(last(a)).is_ok(),
        "[sort] An axis of {} is too long: the limit is {}.",
        last(a),
        u32::MAX
    );
    Ok((!a.shape.is_empty()).then(|| Spec::new(&a.shape, if indices { Dtype::U32 } else { a.dtype })))
}
