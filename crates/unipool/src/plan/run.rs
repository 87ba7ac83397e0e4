//! Carries out a plan: works out layouts, makes buffers and queues jobs. Nothing here can fail or wait.

use smallvec::SmallVec;
use unipool_ir::{Fused, Kernel, Layout, Primitive, Slice, Spec, StorageMode, View};
use unipool_runtime::{Batch, Tensor};

use super::{Extent, FusedWork, Lane, Plan, Shortcut, Work};
use crate::graph::{Op, Tape};

pub(super) type Tensors = SmallVec<[Tensor; 4]>;

impl Plan {
    /// `values` holds the leaves on entry, and the wanted steps on return.
    pub(super) fn run(&self, tape: &Tape, values: &mut [Option<Tensor>], batch: &mut Batch) {
        let mut uses = self.uses.clone();
        for task in &self.tasks {
            // Half of all tasks are views, and most of those can take over the tensor that they look at.
            if let (&Work::Step(index), &[input]) = (&task.work, &task.inputs[..])
                && let Some(Primitive::View(view)) = tape.steps[index].node().primitive()
                && let (spec, Some(tensor)) = (&tape.steps[index].node().spec, &mut values[input])
                && uses[input] == 1
                && spec.dtype == tensor.dtype
                && spec.size() > 0
                && let Some(layout) = view.apply(&tensor.layout, tensor.dtype, spec)
            {
                (tensor.layout, uses[input]) = (layout, 0);
                values[index] = values[input].take().filter(|_| uses[index] > 0);
                continue;
            }
            // The last reader gets the tensor itself, and so may find that it can overwrite it.
            let read = |&input: &usize| {
                uses[input] -= 1;
                let value = if uses[input] == 0 { values[input].take() } else { values[input].clone() };
                value.expect("a task comes after its inputs")
            };
            let inputs: Tensors = task.inputs.iter().map(read).collect();
            let mut keep = |index: usize, tensor| values[index] = (uses[index] > 0).then_some(tensor);
            match (&task.work, task.lane) {
                (Work::Fused(work), Some(lane)) => {
                    let outputs = Launcher { batch, lane }.fused(tape, work, inputs);
                    work.outputs.iter().zip(outputs).for_each(|(&(index, _), tensor)| keep(index, tensor));
                }
                (&Work::Step(index), lane) => {
                    let outputs = match (&tape.steps[index].node().op, lane) {
                        (Op::Call(function), _) => function.run(inputs, batch),
                        (_, Some(lane)) => Launcher { batch, lane }.step(tape, index, inputs),
                        (_, None) => inputs,
                    };
                    tape.outputs(index).zip(outputs).for_each(|(index, tensor)| keep(index, tensor));
                }
                (Work::Fused(_), None) => unreachable!("every primitive has a stream"),
            }
        }
    }
}

/// Queues work on one stream.
pub(super) struct Launcher<'a> {
    pub(super) batch: &'a mut Batch,
    pub(super) lane: Lane,
}

impl Launcher<'_> {
    fn fused(&mut self, tape: &Tape, work: &FusedWork, mut inputs: Tensors) -> Tensors {
        let Fused { shape, reduced, .. } = &work.kernel;
        let fit = |layout: &Layout, extent| match extent {
            Extent::Row { keepdims: false } => {
                let Layout { strides, offset, .. } = layout.broadcast(&reduced.remove(shape));
                Layout { shape: shape.clone(), strides: reduced.insert(&strides, 0), offset }
            }
            _ => layout.broadcast(shape),
        };
        inputs
            .iter_mut()
            .zip(&work.inputs)
            .for_each(|(input, &extent)| input.layout = fit(&input.layout, extent));
        let results: Tensors = work
            .outputs
            .iter()
            .map(|&(index, _)| Tensor::new(&tape.steps[index].node().spec, None))
            .collect();
        let spread = |(result, &(_, extent)): (&Tensor, _)| result.with_layout(fit(&result.layout, extent));
        let outputs: Tensors = results.iter().zip(&work.outputs).map(spread).collect();
        self.batch
            .launch(self.lane, Kernel::Fused(work.kernel.clone()), &inputs, &outputs, || work.name(tape));
        results
    }

    fn step(&mut self, tape: &Tape, index: usize, mut inputs: Tensors) -> Tensors {
        let node = tape.steps[index].node();
        let specs: SmallVec<[&Spec; 1]> =
            tape.outputs(index).map(|output| &tape.steps[output].node().spec).collect();
        if let Some(Primitive::Collective(collective)) = node.primitive() {
            return self.collective(collective, inputs, &node.spec);
        }
        if specs.iter().all(|spec| spec.size() == 0) {
            return specs.iter().map(|spec| self.nothing(spec, &inputs)).collect();
        }
        let spec = &node.spec;
        let output = match &node.op {
            Op::Load(source) => {
                let (output, source) = (Tensor::new(spec, None), source.clone());
                self.batch.fill(self.lane, &output, move |bytes| source(bytes));
                output
            }
            Op::Primitive(Primitive::Routine(routine)) => return self.routine(routine, inputs, &specs),
            Op::Shortcut(Shortcut::Rotation(rotation)) => self.rotate(rotation, inputs, spec),
            Op::Primitive(Primitive::View(view)) => self.view(view, &inputs[0], spec),
            Op::Primitive(Primitive::Contiguous { allow_column_major }) => {
                let Tensor { layout, buffer, .. } = &inputs[0];
                let packed = layout.is_contiguous() || *allow_column_major && layout.is_column_major();
                // A small part of a large buffer is copied too, so that the rest can be freed.
                let compact = buffer.bytes() <= spec.bytes() + (16 << 10);
                if packed && compact { inputs.swap_remove(0) } else { self.copy(&inputs[0], None) }
            }
            &Op::Primitive(Primitive::Stored(mode)) => self.copy(&inputs[0], Some(mode)),
            &Op::Primitive(Primitive::Concatenate(axis)) => self.concatenate(&inputs, axis, spec),
            Op::Primitive(Primitive::SliceUpdate(slice)) => {
                let target = self.writable(inputs.remove(0));
                self.copy_into(&inputs[0], &target.with_layout(slice.apply(&target.layout)));
                target
            }
            Op::Primitive(Primitive::Depends) => {
                self.batch.join(self.lane, &inputs, &[]);
                inputs.swap_remove(0)
            }
            op => unreachable!("{} does not run by itself", op.name()),
        };
        SmallVec::from_elem(output, 1)
    }

    /// An empty result, which still inherits the failure of its inputs.
    pub(super) fn nothing(&mut self, spec: &Spec, inputs: &[Tensor]) -> Tensor {
        let output = Tensor::new(spec, None);
        self.batch.join(self.lane, inputs, std::slice::from_ref(&output));
        output
    }

    fn view(&mut self, view: &View, input: &Tensor, spec: &Spec) -> Tensor {
        let over = |tensor: &Tensor| {
            let layout = view.apply(&tensor.layout, tensor.dtype, spec)?;
            let aligned = spec.dtype.size() <= tensor.dtype.size() || !tensor.buffer.is_adopted();
            aligned.then(|| Tensor { buffer: tensor.buffer.clone(), dtype: spec.dtype, layout })
        };
        over(input).or_else(|| over(&self.copy(input, None))).expect("every view fits a contiguous copy")
    }

    fn concatenate(&mut self, inputs: &[Tensor], axis: usize, spec: &Spec) -> Tensor {
        let output = Tensor::new(spec, None);
        let mut part = Slice::whole(&spec.shape);
        for input in inputs {
            part.shape[axis] = input.layout.shape[axis];
            self.copy_into(input, &output.with_layout(part.apply(&output.layout)));
            part.start[axis] += part.shape[axis];
        }
        output
    }

    /// `tensor` itself if nothing else can see its bytes, else a copy.
    pub(super) fn writable(&mut self, tensor: Tensor) -> Tensor {
        if tensor.layout.is_dense() && tensor.buffer.can_donate(self.lane) {
            tensor
        } else {
            self.copy(&tensor, None)
        }
    }

    pub(super) fn contiguous(&mut self, tensor: Tensor) -> Tensor {
        if tensor.layout.is_contiguous() { tensor } else { self.copy(&tensor, None) }
    }

    pub(super) fn copy(&mut self, from: &Tensor, mode: Option<StorageMode>) -> Tensor {
        let output = Tensor::new(&Spec::new(&from.layout.shape, from.dtype), mode);
        self.copy_into(from, &output);
        output
    }

    pub(super) fn copy_into(&mut self, from: &Tensor, to: &Tensor) {
        let (inputs, outputs) =
            ([from.with_layout(from.layout.broadcast(&to.layout.shape))], std::slice::from_ref(to));
        if to.layout.size() == 0 {
            return self.batch.join(self.lane, &inputs, outputs);
        }
        let kernel = Kernel::Fused(Fused::copy(&to.layout.shape, from.dtype, to.dtype));
        self.batch.launch(self.lane, kernel, &inputs, outputs, || "copy".to_owned());
    }
}

impl FusedWork {
    /// The names of its steps, each once.
    pub(super) fn name(&self, tape: &Tape) -> String {
        let mut names: Vec<String> = Vec::new();
        for name in self.members.iter().map(|&index| tape.steps[index].node().op.name()) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names.join("+")
    }
}

/// Copies `from` into a new, contiguous buffer, outside any plan.
pub(crate) fn copy_on(lane: Lane, from: &Tensor) -> unipool_ir::Result<Tensor> {
    unipool_runtime::ensure_not_forked()?;
    let mut batch = Batch::default();
    let lock = crate::graph::lock();
    let copy = Launcher { batch: &mut batch, lane }.copy(from, None);
    drop(lock);
    batch.assist()?;
    copy.buffer.wait().map(|()| copy)
}
