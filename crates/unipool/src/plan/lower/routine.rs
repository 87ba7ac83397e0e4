//! Brings the operands of a routine into the form that its kernel is promised.

use smallvec::smallvec;
use unipool_ir::{AxisSet, Dtype, Kernel, Layout, Routine, Shape, Spec, broadcast_shapes};

use super::{Lowerer, Value, Values};

impl Lowerer<'_> {
    pub(super) fn routine(&mut self, routine: &Routine, mut inputs: Values, specs: &[&Spec]) -> Values {
        let results: Values = match routine {
            &Routine::MixedMatmul { tf32, .. } => {
                return smallvec![self.mixed_product(tf32, inputs, specs[0])];
            }
            Routine::Conv(conv) if self.suits_subpixel(conv, specs[0]) => {
                return smallvec![self.subpixel(conv, inputs, specs[0])];
            }
            Routine::Scatter { .. } => [self.writable(inputs.remove(0), &inputs)].into_iter().collect(),
            _ => specs.iter().map(|spec| self.allocate(spec, None)).collect(),
        };
        let mut outputs = results.clone();
        let inputs = match routine {
            Routine::Matmul { .. } => self.matmul_operands(inputs, &mut outputs[0].layout),
            Routine::GatherMatmul { .. } => {
                let prepare = |(place, input)| if place < 2 { self.matrices(input) } else { input };
                inputs.into_iter().enumerate().map(prepare).collect()
            }
            Routine::GatherQuantizedMatmul(_) | Routine::GatherQuantizedMatmulUntransposed(_) => {
                let apart = inputs[3].layout.lines_apart();
                let is_stack =
                    apart.is_some() && inputs[4..].iter().all(|part| part.layout.lines_apart() == apart);
                let prepare = |(place, input)| match place {
                    1 | 2 => input,
                    3.. if is_stack => input,
                    _ => self.contiguous(input),
                };
                inputs.into_iter().enumerate().map(prepare).collect()
            }
            Routine::SegmentedMatmul { .. } => {
                let prepare =
                    |(place, input)| if place < 2 { self.matrices(input) } else { self.contiguous(input) };
                inputs.into_iter().enumerate().map(prepare).collect()
            }
            Routine::Attention(settings) | Routine::AttentionGradient(settings) => {
                let lines = if let Routine::Attention(_) = routine { 3 } else { 5 };
                let prepare = |(place, input): (usize, Value)| {
                    let is_ready = if place < lines {
                        input.layout.strides[3] == 1
                    } else {
                        place == lines && settings.masked
                    };
                    if is_ready { input } else { self.contiguous(input) }
                };
                inputs.into_iter().enumerate().map(prepare).collect()
            }
            Routine::QuantizedAttention(settings, _) => {
                let prepare = |(place, input): (usize, Value)| {
                    let is_ready = place == 3 && settings.masked || input.layout.strides.get(3) == Some(&1);
                    if is_ready { input } else { self.contiguous(input) }
                };
                inputs.into_iter().enumerate().map(prepare).collect()
            }
            Routine::QuantizedMatmul(_) => {
                for input in inputs.iter_mut().filter(|input| !input.layout.is_contiguous()) {
                    *input = self.copy(input, None);
                }
                (inputs[0].layout, outputs[0].layout) =
                    (inputs[0].layout.as_matrix(), outputs[0].layout.as_matrix());
                inputs
            }
            Routine::Custom(kernel) if !kernel.contiguous => inputs,
            Routine::Gather(_) => {
                broadcast_indices(&mut inputs[1..]);
                inputs
            }
            &Routine::Scatter { axes, .. } => {
                let mut shape = broadcast_indices(&mut inputs[1..]);
                shape.extend(axes.remove(&outputs[0].layout.shape));
                inputs[0].layout = inputs[0].layout.broadcast(&shape);
                inputs
            }
            _ => inputs.into_iter().map(|input| self.contiguous(input)).collect(),
        };
        let count = inputs.len();
        self.launch(None, Kernel::Routine(routine.clone()), inputs.into_iter().chain(outputs), count);
        results
    }

    /// The back end's kernel, or else a plain product of copies that last no longer than it.
    fn mixed_product(&mut self, tf32: bool, inputs: Values, spec: &Spec) -> Value {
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
    fn matrices(&mut self, value: Value) -> Value {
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
        // Batch axes along which the right side repeats are just more rows on the left.
        let [left, right] = &mut inputs[..] else { unreachable!("a product has two sides") };
        let kept = (0..batch).rfind(|&axis| right.layout.strides[axis] != 0).map_or(0, |axis| axis + 1);
        let with_rows_merged = |layout: &Layout| {
            let mut shape = layout.shape.clone();
            let rows = shape.drain(kept..=batch).product();
            shape.insert(kept, rows);
            layout.reshape(&shape).filter(|merged| merged.matrix_order().is_some())
        };
        if let Some((rows, product)) = with_rows_merged(&left.layout).zip(with_rows_merged(output)) {
            (left.layout, *output) = (rows, product);
            right.layout = right.layout.pick((0..kept).chain(batch..batch + 2));
        }
        inputs
    }
}

/// Gives all index arrays their common shape, and returns it.
fn broadcast_indices(indices: &mut [Value]) -> Shape {
    let common = indices
        .iter()
        .try_fold(Shape::new(), |shape, index| broadcast_shapes("", &shape, &index.layout.shape));
    let shape = common.expect("shape inference has checked them");
    indices.iter_mut().for_each(|index| index.layout = index.layout.broadcast(&shape));
    shape
}
