//! Lowers a fused kernel: lines its operands up with its space, and finds memory for its results.

use unipool_ir::{Fused, Kernel, Layout, Primitive, Scalar, Shape, small_copy};

use super::{Frame, Lowerer, Results, Value, Values};
use crate::plan::flat::Flat;
use crate::plan::task::{Access, Constant, Extent, FusedWork, Task};

/// A fused kernel with its operands.
pub(super) struct Bound {
    pub(super) kernel: Fused,
    pub(super) inputs: Values,
    pub(super) outputs: Values,
}

impl Bound {
    /// The same over another shape of as many points, if strides can say that.
    pub(super) fn reshape(mut self, shape: &[usize]) -> Option<Self> {
        for operand in self.inputs.iter_mut().chain(&mut self.outputs) {
            operand.layout = operand.layout.reshape(shape)?;
        }
        self.kernel.shape = small_copy(shape);
        Some(self)
    }
}

impl Lowerer<'_> {
    pub(super) fn fused(&mut self, frame: &Frame, task: &Task, work: &FusedWork) -> Option<Results> {
        let mut results = Results::new();
        let Bound { kernel, inputs, outputs } = self.bind(frame, task, work, &mut results)?;
        let count = inputs.len();
        let is_native = self.launch(None, Kernel::Fused(kernel), inputs.into_iter().chain(outputs), count);
        (is_native || task.parts.is_empty()).then_some(results)
    }

    /// The operands of `work`, which is all of `task` or some of it. Its results are added to `results`.
    pub(super) fn bind(
        &mut self,
        frame: &Frame,
        task: &Task,
        work: &FusedWork,
        results: &mut Results,
    ) -> Option<Bound> {
        let flat = frame.flat;
        let kernel = Fused {
            program: work.program.clone(),
            shape: space(flat, work),
            reduced: work.reduced,
            constants: work.constants.iter().map(|constant| constant.value(flat)).collect(),
            counters: work.counters.clone(),
        };
        let line_up =
            |value: &Value, access| Some(value.with_layout(fit(flat, work, &kernel, &value.layout, access)?));
        let (mut inputs, mut copy) = (Values::with_capacity(work.loads.len()), None);
        for load in &work.loads {
            let value = frame.value(load.step);
            inputs.push(match line_up(value, load) {
                // Only the lines of a rotation can fail to fit a kernel that has replaced no others.
                None if task.parts.is_empty() => {
                    line_up(copy.get_or_insert_with(|| self.copy(value, None)), load)?
                }
                input => input?,
            });
        }
        let mut outputs = Values::new();
        if let Some(update) = work.update {
            let Some(Primitive::SliceUpdate(slice)) = flat.primitive(update) else {
                unreachable!("it is an update")
            };
            let target = frame.value(flat.operands(update)[0]);
            let is_shared = |&&input: &&usize| frame.value(input).region == target.region;
            if task.inputs.iter().filter(is_shared).count() > 1
                || inputs.iter().any(|input| input.region == target.region)
            {
                return None;
            }
            let target = self.writable(target.clone(), &[]);
            let part = slice.apply(&target.layout);
            for store in &work.stores {
                outputs
                    .push(line_up(&target.with_layout(part.reshape(&flat.spec(store.over).shape)?), store)?);
            }
            results.push((update, target));
            return Some(Bound { kernel, inputs, outputs });
        }
        for (place, store) in work.stores.iter().enumerate() {
            let spec = flat.spec(store.step);
            if store.extent != Extent::Half(1) {
                let is_map =
                    task.parts.is_empty() && kernel.reduced.is_empty() && store.extent == Extent::Point;
                let dead = is_map
                    .then(|| self.dead_input(&kernel, place, spec.bytes(), &inputs, &outputs))
                    .flatten();
                let taken = dead.map(|region| Value {
                    region,
                    dtype: spec.dtype,
                    layout: Layout::contiguous(&spec.shape),
                });
                results.push((store.step, taken.unwrap_or_else(|| self.allocate(spec, None))));
            }
            outputs.push(line_up(&results[results.len() - 1].1, store)?);
        }
        Some(Bound { kernel, inputs, outputs })
    }

    /// A region that a store of a plain map can take over, since each of its elements is read only at the point
    /// that writes it. The store depends on it, so it has no failure that the result would not have anyway.
    fn dead_input(
        &mut self,
        kernel: &Fused,
        store: usize,
        bytes: usize,
        inputs: &[Value],
        taken: &[Value],
    ) -> Option<usize> {
        let fills =
            |input: &Value| input.layout.is_contiguous() && input.layout.size() * input.dtype.size() == bytes;
        let is_behind = |place: usize| {
            kernel.program.stores.len() == 1
                || kernel.program.dependencies(|input| u64::from(input == place))[store] == 1
        };
        inputs.iter().enumerate().find_map(|(place, &Value { region, .. })| {
            let memory = self.lowered.regions[region];
            let fits = (memory.bytes, memory.mode) == (bytes, None)
                && inputs.iter().all(|input| input.region != region || fills(input))
                && taken.iter().all(|output| output.region != region)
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
        Extent::Row { keepdims: true } => layout.broadcast(shape),
        Extent::Row { keepdims: false } => {
            let Layout { strides, offset, .. } = layout.broadcast(&reduced.remove(shape));
            Layout { shape: shape.clone(), strides: reduced.insert(&strides, 0), offset }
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
                _ => flat
                    .rotation(step)
                    .and_then(|rotation| rotation.position)
                    .expect("no other step has a scalar")
                    .into(),
            },
        }
    }
}
