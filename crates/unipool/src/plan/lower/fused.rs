//! Lowers a fused kernel: lines its operands up with its space, and finds memory for its results.

use unipool_ir::{Fused, Kernel, Layout, Primitive, Scalar, Shape, small_copy};

use super::{Frame, Lowerer, Results, Value};
use crate::plan::flat::Flat;
use crate::plan::task::{Access, Constant, Extent, FusedWork, Task};

/// The operands of the launch that is being put together. One serves all of a plan's, which saves moving them.
#[derive(Default)]
pub(super) struct Operands {
    pub(super) inputs: Vec<Value>,
    pub(super) outputs: Vec<Value>,
    /// The regions that several members of a horizontal launch read, in order.
    pub(super) shared: Vec<usize>,
}

impl Operands {
    pub(super) fn counts(&self) -> [usize; 2] {
        [self.inputs.len(), self.outputs.len()]
    }

    /// Puts `kernel` and its operands, which start at `first`, over another shape, if strides can say that.
    pub(super) fn reshape(&mut self, first: [usize; 2], kernel: &mut Fused, shape: &[usize]) -> Option<()> {
        if !kernel.shape.iter().eq(shape) {
            for operand in self.inputs[first[0]..].iter_mut().chain(&mut self.outputs[first[1]..]) {
                operand.layout = operand.layout.reshape(shape)?;
            }
            kernel.shape = small_copy(shape);
        }
        Some(())
    }
}

impl Lowerer<'_> {
    pub(super) fn fused(
        &mut self,
        frame: &Frame,
        task: &Task,
        work: &FusedWork,
        results: &mut Results,
    ) -> Option<()> {
        let kernel = self.bind(frame, task, work, results)?;
        (self.launch_bound(Kernel::Fused(kernel)) || task.parts.is_empty()).then_some(())
    }

    /// Launches `kernel` on the operands so far. Returns whether the stream's own processor runs it.
    pub(super) fn launch_bound(&mut self, kernel: Kernel) -> bool {
        let Operands { mut inputs, mut outputs, .. } = std::mem::take(&mut self.operands);
        let count = inputs.len();
        let is_native = self.launch(None, kernel, inputs.drain(..).chain(outputs.drain(..)), count);
        self.operands = Operands { inputs, outputs, shared: Vec::new() };
        is_native
    }

    /// Adds the operands and the results of `work`, which is all of `task` or some of it.
    pub(super) fn bind(
        &mut self,
        frame: &Frame,
        task: &Task,
        work: &FusedWork,
        results: &mut Results,
    ) -> Option<Fused> {
        let flat = frame.flat;
        let kernel = Fused {
            program: work.program.clone(),
            shape: space(flat, work),
            reduced: work.reduced,
            constants: work.constants.iter().map(|constant| constant.value(flat)).collect(),
            counters: work.counters.iter().copied().collect(),
        };
        let line_up =
            |value: &Value, access| Some(value.with_layout(fit(flat, work, &kernel, &value.layout, access)?));
        let (first, mut copy) = (self.operands.counts(), None);
        for load in &work.loads {
            let value = frame.value(load.step);
            let input = match line_up(value, load) {
                // Only the lines of a rotation can fail to fit a kernel that has replaced no others.
                None if task.parts.is_empty() => {
                    line_up(copy.get_or_insert_with(|| self.copy(value, None)), load)?
                }
                input => input?,
            };
            self.operands.inputs.push(input);
        }
        if let Some(update) = work.update {
            let (target, part) = self.update_in_place(frame, task, update)?;
            let part = target.with_layout(part.reshape(&flat.spec(work.stores[0].over).shape)?);
            for store in &work.stores {
                self.operands.outputs.push(line_up(&part, store)?);
            }
            results.push((update, target));
            return Some(kernel);
        }
        let is_map = task.parts.is_empty() && kernel.reduced.is_empty();
        for (place, store) in work.stores.iter().enumerate() {
            let spec = flat.spec(store.step);
            if store.extent != Extent::Half(1) {
                let dead = (is_map && store.extent == Extent::Point)
                    .then(|| self.dead_input(&kernel, first, place, spec.bytes()));
                let result = match dead.flatten() {
                    Some(region) => {
                        Value { region, dtype: spec.dtype, layout: Layout::contiguous(&spec.shape) }
                    }
                    None => self.allocate(spec, None),
                };
                results.push((store.step, result));
            }
            self.operands.outputs.push(line_up(&results[results.len() - 1].1, store)?);
        }
        Some(kernel)
    }

    /// The result of a slice update and the part of it that is still to be written, unless `task` also reads it.
    fn update_in_place(&mut self, frame: &Frame, task: &Task, update: usize) -> Option<(Value, Layout)> {
        let Some(Primitive::SliceUpdate(slice)) = frame.flat.primitive(update) else {
            unreachable!("it is an update")
        };
        let target = frame.value(frame.flat.operands(update)[0]);
        let reads = task.inputs.iter().filter(|&&input| frame.value(input).region == target.region).count();
        let target = (reads == 1).then(|| self.writable(target.clone(), &[]))?;
        let part = slice.apply(&target.layout);
        Some((target, part))
    }

    /// A region that a store of a plain map can take over, since each of its elements is read only at the point
    /// that writes it. The store depends on it, so it has no failure that the result would not have anyway.
    /// The operands of `kernel` start at `first`.
    fn dead_input(&mut self, kernel: &Fused, first: [usize; 2], store: usize, bytes: usize) -> Option<usize> {
        let fills =
            |input: &Value| input.layout.is_contiguous() && input.layout.size() * input.dtype.size() == bytes;
        let is_behind = |place: usize| {
            kernel.program.stores.len() == 1
                || kernel.program.dependencies(|input| u64::from(input == place))[store] == 1
        };
        (0..self.operands.inputs.len() - first[0]).find_map(|place| {
            let (inputs, outputs) = (&self.operands.inputs[first[0]..], &self.operands.outputs[first[1]..]);
            let region = inputs[place].region;
            let memory = self.lowered.regions[region];
            let fits = (memory.bytes, memory.mode) == (bytes, None)
                && inputs.iter().all(|input| input.region != region || fills(input))
                && outputs.iter().all(|output| output.region != region)
                && self.operands.shared.binary_search(&region).is_err()
                && is_behind(place);
            (fits && self.can_overwrite(region)).then_some(region)
        })
    }
}

fn space(flat: &Flat, work: &FusedWork) -> Shape {
    let spec = flat.spec(work.space);
    if work.rotation.is_none() {
        return small_copy(&spec.shape);
    }
    let (batch, features) = (spec.shape[0], spec.shape[spec.shape.len() - 1]);
    small_copy(&[batch, spec.size() / (batch * features), features / 2])
}

/// `layout` over the space of `kernel`.
fn fit(flat: &Flat, work: &FusedWork, kernel: &Fused, layout: &Layout, access: &Access) -> Option<Layout> {
    let Fused { shape, reduced, .. } = kernel;
    let is_traditional =
        || work.rotation.and_then(|step| flat.rotation(step)).is_some_and(|rotation| rotation.traditional);
    // The given feature of each pair, where the last two axes are those within and across pairs.
    let half = |pairs: Layout, half: usize| {
        let within = pairs.shape.len() - if is_traditional() { 1 } else { 2 };
        let offset = pairs.offset.wrapping_add_signed(half as isize * pairs.strides[within]);
        Layout { offset, ..pairs.pick((0..pairs.shape.len()).filter(|&axis| axis != within)) }
    };
    Some(match access.extent {
        Extent::Point if access.over == work.space => layout.broadcast(shape),
        Extent::Point => layout.broadcast(&flat.spec(access.over).shape).reshape(shape)?,
        Extent::Row { keepdims: true } | Extent::Column => layout.broadcast(shape),
        Extent::Row { keepdims: false } => {
            let Layout { strides, offset, .. } = layout.broadcast(&reduced.remove(shape));
            Layout { shape: shape.clone(), strides: reduced.insert(&strides, 0), offset }
        }
        Extent::Key(word) => {
            let (last, mut strides) = (layout.shape.len() - 1, layout.strides.clone());
            let offset = layout.offset.wrapping_add_signed(word as isize * strides.remove(last));
            strides.resize(shape.len(), 0);
            Layout { shape: shape.clone(), strides, offset }
        }
        Extent::Half(which) => {
            let pairs = if is_traditional() {
                [shape[0], shape[1], shape[2], 2]
            } else {
                [shape[0], shape[1], 2, shape[2]]
            };
            half(layout.broadcast(&flat.spec(access.over).shape).reshape(&pairs)?, which)
        }
        // Of signed rates, the second feature has the positive one.
        Extent::Pair if layout.shape.len() == 2 => half(layout.clone(), 1).broadcast(shape),
        Extent::Pair => layout.broadcast(shape),
        Extent::Example => layout.reshape(&[layout.size(), 1, 1])?.broadcast(shape),
    })
}

impl Constant {
    fn value(self, flat: &Flat) -> Scalar {
        match self {
            Self::Literal(value) => value,
            Self::Count(step, axes, dtype) => Scalar::from_i128(
                axes.select(&flat.spec(step).shape).iter().product::<usize>() as i128,
                dtype,
            ),
            Self::Of(step) => match (flat.primitive(step), flat.norm(step)) {
                (Some(&Primitive::Fill(value, _)), _) => value,
                (_, Some(norm)) => Scalar::from_f64(norm.eps, flat.spec(step).dtype.widened()),
                _ => flat.rotation(step).expect("no other step has a scalar").factor.into(),
            },
        }
    }
}
