//! Brings the operands of a routine into the form that its kernel is promised.

use smallvec::smallvec;
use unipool_ir::{Kernel, Routine, Shape, Spec, broadcast_shapes};

use super::{Lowerer, Value, Values};

impl Lowerer<'_> {
    pub(super) fn routine(&mut self, routine: &Routine, mut inputs: Values, specs: &[&Spec]) -> Values {
        let results: Values = match routine {
            Routine::Matmul { .. } => return smallvec![self.product(routine, inputs, specs[0])],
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
