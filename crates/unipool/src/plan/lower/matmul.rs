//! Lowers matrix products: finds the fewest and largest matrices that a batch can be seen as.

use unipool_ir::{AxisSet, Dtype, Kernel, Layout, Routine, Shape, Spec};

use super::{Lowerer, Value, Values};

/// A product with up to so many rows is bound by reading its right side.
const THIN: usize = 8;
/// The fewest thin products with one right side that are worth copies to make them one.
const MIN_STACKED: usize = 8;
/// The fewest elements of such a side. Reading a smaller one again costs less than those copies.
const MIN_SHARED: usize = 1 << 10;

impl Lowerer<'_> {
    pub(super) fn product(&mut self, routine: &Routine, inputs: Values, spec: &Spec) -> Value {
        let result = self.allocate(spec, None);
        let mut output = result.clone();
        let mut sides = self.matmul_operands(inputs, &mut output.layout);
        let kernel = Kernel::Routine(routine.clone());
        // A batch of columns is a batch of rows, times the transposes.
        if output.layout.shape.last() == Some(&1) && stacked_axes(&sides[0], &sides[1], 1).is_some() {
            sides.swap(0, 1);
            sides.iter_mut().for_each(|side| side.layout = transposed(&side.layout));
            output.layout = Layout::contiguous(&transposed(&output.layout).shape);
        }
        let [left, right] = &mut sides[..] else { unreachable!("a product has two sides") };
        let rank = output.layout.shape.len();
        let Some(stacked) = stacked_axes(right, left, left.layout.shape[rank - 2]) else {
            self.launch(None, kernel, sides.into_iter().chain([output]), 2);
            return result;
        };

        let kept = || (0..rank - 2).filter(|&axis| !stacked.contains(axis));
        let order: Shape = kept().chain(stacked.iter()).chain(rank - 2..rank).collect();
        let kept_axes = rank - 2 - stacked.len();
        right.layout = right.layout.pick(kept().chain(rank - 2..rank));
        left.layout = left.layout.pick(order.clone());
        if with_rows_merged(&left.layout, kept_axes).is_none() {
            *left = self.copy(left, None);
        }
        output.layout = output.layout.pick(order);
        let room = (!output.layout.is_contiguous())
            .then(|| self.allocate(&Spec::new(&output.layout.shape, output.dtype), None));
        let [left, product] = [&*left, room.as_ref().unwrap_or(&output)].map(|value| {
            value.with_layout(with_rows_merged(&value.layout, kept_axes).expect("its rows are evenly spaced"))
        });
        self.launch(None, kernel, [left, right.clone(), product], 2);
        if let Some(room) = room {
            self.copy_into(&room, output);
        }
        result
    }

    /// The back end's kernel, or else a plain product of copies that last no longer than it.
    pub(super) fn mixed_product(&mut self, tf32: bool, inputs: Values, spec: &Spec) -> Value {
        let result = self.allocate(spec, None);
        let mut output = result.clone();
        let inputs = self.matmul_operands(inputs, &mut output.layout);
        let kernel = Kernel::Routine(Routine::MixedMatmul { tf32, dtype: spec.dtype });
        let operands = [&inputs[0], &inputs[1], &output].map(|value| (value.dtype, &value.layout));
        if unipool_runtime::gpu()
            .is_some_and(|gpu| self.stream().is_gpu() && gpu.supports(&kernel, &operands))
        {
            self.launch(None, kernel, inputs.into_iter().chain([output]), 2);
            return result;
        }
        let [a, b, product] = [&inputs[0], &inputs[1], &output].map(|value| self.wide_stand_in(value));
        for (from, to) in inputs.iter().zip([&a, &b]).filter(|(from, to)| from.dtype != to.dtype) {
            self.copy_into(from, to.clone());
        }
        self.launch(None, Kernel::Routine(Routine::Matmul { tf32 }), [a, b, product.clone()], 2);
        if product.dtype != output.dtype {
            self.copy_into(&product, output);
        }
        result
    }

    /// Matrices of `float32` themselves; else room for them in that dtype, in the same order.
    fn wide_stand_in(&mut self, matrices: &Value) -> Value {
        if matrices.dtype == Dtype::F32 {
            return matrices.clone();
        }
        let mut order: Shape = (0..matrices.layout.shape.len()).collect();
        if matrices.layout.matrix_order().is_some_and(|order| order.transposed) {
            order.swap(matrices.layout.shape.len() - 2, matrices.layout.shape.len() - 1);
        }
        let room = self.allocate(&Spec::new(&matrices.layout.pick(order.clone()).shape, Dtype::F32), None);
        room.with_layout(room.layout.pick(order))
    }

    /// `value`, or a copy, with matrices that BLAS can read. A broadcast batch is copied only once.
    pub(super) fn matrices(&mut self, value: Value) -> Value {
        let Layout { shape, strides, .. } = &value.layout;
        let batch = 0..shape.len() - 2;
        if value.layout.matrix_order().is_some() && strides[batch.clone()].iter().all(|&stride| stride >= 0) {
            return value;
        }
        let repeated: AxisSet = batch.filter(|&axis| strides[axis] == 0).collect();
        let distinct = Layout { shape: repeated.collapse(shape), ..value.layout.clone() };
        let copy = self.copy(&value.with_layout(distinct), None);
        copy.with_layout(copy.layout.broadcast(shape))
    }

    fn matmul_operands(&mut self, mut inputs: Values, output: &mut Layout) -> Values {
        // What a linear layer does, without the work that batches need.
        if let [rows, weights] = &mut inputs[..]
            && weights.layout.shape.len() == 2
            && weights.layout.matrix_order().is_some()
            && rows.layout.is_contiguous()
        {
            (rows.layout, *output) = (rows.layout.as_matrix(), output.as_matrix());
            return inputs;
        }
        let mut inputs: Values = inputs.into_iter().map(|input| self.matrices(input)).collect();
        let batch = output.shape.len() - 2;
        for Value { layout, .. } in &mut inputs {
            let matrix = &layout.shape[layout.shape.len() - 2..];
            *layout = layout.broadcast(&[&output.shape[..batch], matrix].concat());
        }
        // The last batch axes along which the right side repeats are just more rows on the left.
        let [left, right] = &mut inputs[..] else { unreachable!("a product has two sides") };
        let kept = (0..batch).rfind(|&axis| right.layout.strides[axis] != 0).map_or(0, |axis| axis + 1);
        if let Some((rows, product)) =
            with_rows_merged(&left.layout, kept).zip(with_rows_merged(output, kept))
        {
            (left.layout, *output) = (rows, product);
            right.layout = right.layout.pick((0..kept).chain(batch..batch + 2));
        }
        inputs
    }
}

/// The batch axes along which `matrices` repeat and `vectors` do not, if those have `few` lines each and are many.
fn stacked_axes(matrices: &Value, vectors: &Value, few: usize) -> Option<AxisSet> {
    let Layout { shape, strides, .. } = &matrices.layout;
    let repeats = |&axis: &usize| shape[axis] > 1 && strides[axis] == 0 && vectors.layout.strides[axis] != 0;
    let axes: AxisSet = (0..shape.len() - 2).filter(repeats).collect();
    let (count, size): (usize, usize) =
        (axes.select(shape).iter().product(), shape[shape.len() - 2..].iter().product());
    (few <= THIN && count >= MIN_STACKED && size >= MIN_SHARED).then_some(axes)
}

/// Matrices whose rows are those of all but the first `kept` batch axes, if BLAS can read those.
fn with_rows_merged(matrices: &Layout, kept: usize) -> Option<Layout> {
    let mut shape = matrices.shape.clone();
    let rows = shape.drain(kept..shape.len() - 1).product();
    shape.insert(kept, rows);
    matrices.reshape(&shape).filter(|merged| merged.matrix_order().is_some())
}

fn transposed(matrices: &Layout) -> Layout {
    let rank = matrices.shape.len();
    matrices.pick((0..rank - 2).chain([rank - 1, rank - 2]))
}
