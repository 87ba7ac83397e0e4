//! Turns tasks into commands: works out layouts, and which memory each result takes. Nothing here can fail or
//! wait, or touches a buffer.

mod fused;
mod horizontal;
mod linear;
mod matmul;
mod routine;
mod step;
mod subpixel;

use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{Collective, Dtype, Fused, Kernel, Layout, Spec, StorageMode, Tuple};
use unipool_runtime::{Buffer, Command, Donation, Views};

use self::fused::Operands;
use super::flat::Flat;
use super::place::Reasons;
use super::task::{Task, Work};
use super::{StreamRef, iota};
use crate::Device;

/// Memory for one or more values: a leaf's buffer, or some that a run will have to find.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Region {
    pub(super) bytes: usize,
    /// Unless it has the default.
    pub(super) mode: Option<StorageMode>,
    pub(super) adopted: bool,
    pub(super) donation: Donation,
}

impl Region {
    pub(super) fn of(buffer: &Buffer, donation: Donation) -> Self {
        Self { bytes: buffer.bytes(), mode: buffer.unusual_mode(), adopted: buffer.is_adopted(), donation }
    }
}

/// A tensor in a region.
#[derive(Clone, PartialEq)]
pub(super) struct Value {
    pub(super) region: usize,
    pub(super) dtype: Dtype,
    pub(super) layout: Layout,
}

impl Value {
    fn with_layout(&self, layout: Layout) -> Self {
        Self { region: self.region, dtype: self.dtype, layout }
    }
}

type Values = SmallVec<[Value; 4]>;
/// Steps with their values.
type Results = Vec<(usize, Value)>;

pub(super) struct Action {
    pub(super) stream: StreamRef,
    /// That of each operand.
    pub(super) regions: SmallVec<[u32; 6]>,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Command(Arc<Command>),
    /// Reads the file of this step.
    Load(usize),
    Collective(Box<(Collective, Option<Value>, Value)>),
}

/// How much has been lowered.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Mark {
    pub(super) actions: usize,
    pub(super) regions: usize,
    pub(super) answers: usize,
}

/// What lowering has made of some tasks.
#[derive(Default)]
pub(super) struct Lowered {
    pub(super) actions: Vec<Action>,
    pub(super) regions: Vec<Region>,
    /// Each region that a task has [asked](Lowerer::ask) about, and the answer.
    pub(super) answers: Vec<(usize, bool)>,
}

/// The values of one plan's steps.
pub(super) struct Frame<'a> {
    pub(super) flat: &'a Flat<'a>,
    pub(super) reasons: &'a Reasons,
    pub(super) values: &'a mut [Option<Value>],
    /// How many readers of each step are still to come. It is empty when a task is lowered again.
    pub(super) uses: Vec<u32>,
}

impl Frame<'_> {
    fn value(&self, step: usize) -> &Value {
        self.values[step].as_ref().expect("a task comes after its inputs")
    }
}

pub(super) struct Lowerer<'a> {
    /// New actions come last, also when a task is lowered again.
    pub(super) lowered: &'a mut Lowered,
    next_region: usize,
    /// What the current task has replaced. If it falls back on its parts, some may turn out to be a later task's.
    replaced: Vec<(usize, Region)>,
    liveness: Liveness,
    stream: Option<StreamRef>,
    operands: Operands,
    /// Empty between tasks.
    results: Results,
    /// Present if commands get names.
    pub(super) labels: Option<Labels>,
}

enum Liveness {
    /// How many values that are yet to be read lie in each region.
    Counted(Vec<u32>),
    /// A task is being lowered again, and is told what it was told before, from this answer on. With `None` it
    /// has asked something else.
    Recalled(Option<usize>),
}

#[derive(Default)]
pub(super) struct Labels {
    /// The name of the current task, and its result and stream in words.
    task: (String, String),
    /// A description of each action.
    pub(super) actions: Vec<String>,
}

impl<'a> Lowerer<'a> {
    /// Starts on a plan. The regions so far are those of its leaves.
    pub(super) fn new(lowered: &'a mut Lowered, named: bool) -> Self {
        let next_region = lowered.regions.len();
        let liveness = Liveness::Counted(vec![0; next_region]);
        let (replaced, operands, results) = Default::default();
        Self {
            lowered,
            next_region,
            replaced,
            liveness,
            stream: None,
            operands,
            results,
            labels: named.then(Labels::default),
        }
    }

    /// Returns to where a task started, to lower it again.
    pub(super) fn return_to(&mut self, start: Mark) {
        self.next_region = start.regions;
        self.liveness = Liveness::Recalled(Some(start.answers));
    }

    pub(super) fn mark(&self) -> Mark {
        let answers = match self.liveness {
            Liveness::Counted(_) => self.lowered.answers.len(),
            Liveness::Recalled(next) => next.unwrap_or(usize::MAX),
        };
        Mark { actions: self.lowered.actions.len(), regions: self.next_region, answers }
    }

    /// Gives a step its value.
    pub(super) fn define(&mut self, frame: &mut Frame, step: usize, value: Value) {
        if let Liveness::Counted(holders) = &mut self.liveness {
            holders[value.region] += u32::from(frame.uses[step] > 0);
        }
        frame.values[step] = Some(value);
    }

    pub(super) fn task(&mut self, frame: &mut Frame, task: &Task) {
        self.count_reads(frame, &task.inputs, -1);
        self.stream = task.stream;
        if let Some(labels) = &mut self.labels {
            labels.task = label(frame, task);
        }
        let start = self.mark();
        self.replaced.clear();
        let mut results = std::mem::take(&mut self.results);
        let outcome = match &task.work {
            Work::Step => {
                self.step(frame, task, &mut results);
                Some(())
            }
            Work::Detach => {
                results.push((task.members[0], self.detach(frame, task)));
                Some(())
            }
            Work::Iota => {
                iota::view(frame.flat.spec(task.members[0])).map(|view| results.push((task.members[0], view)))
            }
            Work::Fused(work) => self.fused(frame, task, work, &mut results),
            Work::Horizontal => self.horizontal(frame, task, &mut results),
            Work::Linear(work, prologue) => self.linear(frame, task, work, prologue.as_deref(), &mut results),
        };
        for (step, value) in results.drain(..).filter(|_| outcome.is_some()) {
            self.define(frame, step, value);
        }
        self.results = results;
        if outcome.is_some() {
            return;
        }
        self.operands = Operands::default();
        self.replaced.drain(..).for_each(|(region, old)| self.lowered.regions[region] = old);
        self.next_region = start.regions;
        self.lowered.actions.truncate(start.actions);
        task.parts.iter().for_each(|part| self.count_reads(frame, &part.inputs, 1));
        task.parts.iter().for_each(|part| self.task(frame, part));
    }

    fn count_reads(&mut self, frame: &mut Frame, steps: &[usize], change: i32) {
        let Liveness::Counted(holders) = &mut self.liveness else { return };
        for &step in steps {
            let before = frame.uses[step];
            frame.uses[step] = before.wrapping_add_signed(change);
            if let Some(value) = frame.values[step].as_ref().filter(|_| before == 0 || frame.uses[step] == 0)
            {
                holders[value.region] = holders[value.region].wrapping_add_signed(change);
            }
        }
    }

    fn stream(&self) -> StreamRef {
        self.stream.expect("every primitive has a stream")
    }

    /// Whether no later task reads `region` and nothing else can see it. The current task may still read it.
    fn can_overwrite(&mut self, region: usize) -> bool {
        let stream = self.stream();
        self.ask(region, |holders, donation| holders == 0 && donation.allows(stream))
    }

    /// A `question` about how many values in `region` later tasks read, and about who else uses it.
    fn ask(&mut self, region: usize, question: impl FnOnce(u32, Donation) -> bool) -> bool {
        match &mut self.liveness {
            Liveness::Counted(holders) => {
                let answer = question(holders[region], self.lowered.regions[region].donation);
                self.lowered.answers.push((region, answer));
                answer
            }
            Liveness::Recalled(next) => {
                let known =
                    next.and_then(|next| self.lowered.answers.get(next)).filter(|known| known.0 == region);
                *next = next.zip(known).map(|(next, _)| next + 1);
                known.is_some_and(|known| known.1)
            }
        }
    }

    /// A contiguous value in a new region.
    fn allocate(&mut self, spec: &Spec, mode: Option<StorageMode>) -> Value {
        let region = self.next_region;
        self.next_region += 1;
        let new = Region { bytes: spec.bytes(), mode, adopted: false, donation: Donation::Anywhere };
        match self.lowered.regions.get_mut(region) {
            Some(old) => self.replaced.push((region, std::mem::replace(old, new))),
            None => self.lowered.regions.push(new),
        }
        if let Liveness::Counted(holders) = &mut self.liveness {
            holders.resize(self.lowered.regions.len(), 0);
        }
        Value { region, dtype: spec.dtype, layout: Layout::contiguous(&spec.shape) }
    }

    /// `name` is for a step that serves the task, rather than doing its work.
    fn push(&mut self, name: Option<&str>, regions: SmallVec<[u32; 6]>, kind: Kind) {
        let stream = self.stream();
        for &region in &regions {
            let donation = &mut self.lowered.regions[region as usize].donation;
            *donation = donation.after_use(stream);
        }
        if let Some(Labels { task: (task, rest), actions }) = &mut self.labels {
            actions.resize(self.lowered.actions.len(), String::new());
            actions.push(name.map_or(format!("{task} {rest}"), |name| format!("{name} for {task} {rest}")));
        }
        self.lowered.actions.push(Action { stream, regions, kind });
    }

    /// `operands` are the inputs and then the outputs. Returns whether the stream's own processor runs it.
    fn launch(
        &mut self,
        name: Option<&str>,
        kernel: Kernel,
        operands: impl IntoIterator<Item = Value>,
        inputs: usize,
    ) -> bool {
        let (regions, views) = split(operands);
        let profiled = self.labels.as_ref().map(|labels| name.unwrap_or(&labels.task.0).to_owned());
        let command = Arc::new(Command::launch(self.stream(), kernel, views, inputs, profiled));
        let is_native = command.is_on_gpu() == self.stream().is_gpu();
        self.push(name, regions, Kind::Command(command));
        is_native
    }

    /// Waits for `inputs`, and hands their failure on to any `output`.
    fn join(&mut self, inputs: &[Value], output: Option<&Value>) {
        let (regions, views) = split(inputs.iter().chain(output).cloned());
        if !regions.is_empty() {
            self.push(None, regions, Kind::Command(Arc::new(Command::join(views, inputs.len()))));
        }
    }

    /// `value` itself if nothing else can see its bytes, not even the task's `other` inputs; else a copy.
    fn writable(&mut self, value: Value, others: &[Value]) -> Value {
        let is_alone = others.iter().all(|other| other.region != value.region);
        if is_alone && value.layout.is_dense() {
            if self.can_overwrite(value.region) {
                return value;
            }
            if let Some(heir) = self.hand_over(&value) {
                return heir;
            }
        }
        self.copy(&value, None)
    }

    /// A copy of a dense `value` that costs nothing if the other streams that have read it are through by then.
    fn hand_over(&mut self, value: &Value) -> Option<Value> {
        let Region { bytes, mode, .. } = self.lowered.regions[value.region];
        let all = Spec::new(&[value.layout.size()], value.dtype);
        let is_dead = |holders, donation| holders == 0 && donation != Donation::Nowhere;
        (all.bytes() == bytes && self.ask(value.region, is_dead)).then(|| {
            let heir = self.allocate(&all, mode);
            let kernel = Kernel::Fused(Fused::copy(&all.shape, all.dtype, all.dtype));
            let (regions, views) = split([value.with_layout(heir.layout.clone()), heir.clone()]);
            let name = self.labels.as_ref().map(|_| "copy".to_owned());
            let command = Command::launch(self.stream(), kernel, views, 1, name).handing_over();
            self.push(Some("hand-over"), regions, Kind::Command(Arc::new(command)));
            heir.with_layout(value.layout.clone())
        })
    }

    fn contiguous(&mut self, value: Value) -> Value {
        if value.layout.is_contiguous() { value } else { self.copy(&value, None) }
    }

    /// Copies a value outside any plan.
    pub(super) fn copy_on(&mut self, stream: StreamRef, from: &Value) -> Value {
        self.stream = Some(stream);
        self.copy(from, None)
    }

    fn copy(&mut self, from: &Value, mode: Option<StorageMode>) -> Value {
        let output = self.allocate(&Spec::new(&from.layout.shape, from.dtype), mode);
        self.copy_into(from, output.clone());
        output
    }

    fn copy_into(&mut self, from: &Value, to: Value) {
        let from = from.with_layout(from.layout.broadcast(&to.layout.shape));
        if to.layout.size() == 0 {
            return self.join(&[from], Some(&to));
        }
        let kernel = Kernel::Fused(Fused::copy(&to.layout.shape, from.dtype, to.dtype));
        self.launch(Some("copy"), kernel, [from, to], 1);
    }
}

fn split(operands: impl IntoIterator<Item = Value>) -> (SmallVec<[u32; 6]>, Views) {
    let operands = operands.into_iter();
    let count = operands.size_hint().0;
    let (mut regions, mut views) = (SmallVec::with_capacity(count), Views::with_capacity(count));
    for Value { region, dtype, layout } in operands {
        regions.push(region as u32);
        views.push((dtype, layout));
    }
    (regions, views)
}

/// The names of a task's steps, each once; and its first result, its stream and the reason for that.
fn label(frame: &Frame, task: &Task) -> (String, String) {
    let flat = frame.flat;
    let mut names: Vec<String> = Vec::new();
    let shown = task.members.iter().filter(|&&step| task.members.len() == 1 || flat.view(step).is_none());
    for name in shown.map(|&step| flat.node(step).op.name()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let (step, result) =
        (task.members[0], flat.spec(task.outputs.first().copied().unwrap_or(task.members[0])));
    let why = match frame.reasons.get(&step) {
        Some([cpu, gpu]) => format!("chosen: cpu {:.1} us, gpu {:.1} us", cpu * 1e6, gpu * 1e6),
        None if flat.node(step).stream.is_some_and(|stream| stream.device() == Device::Auto) => {
            "there is no GPU".to_owned()
        }
        None => "as recorded".to_owned(),
    };
    let stream = task.stream.map_or(String::new(), |stream| format!("{stream:?}"));
    (names.join("+"), format!("-> {} {} on {stream} ({why})", result.dtype, Tuple(&result.shape)))
}
