//! A plan lowered for certain lengths, layouts and scalars, and kept up to date as those change.

use unipool_ir::Layout;
use unipool_runtime::{Buffer, Tensor};

use super::Plan;
use super::flat::Flat;
use super::jobs::Jobs;
use super::lower::{Action, Frame, Kind, Lowered, Lowerer, Mark, Region, Value};
use super::place::Reasons;
use super::signature::Parameters;

/// The values that a graph starts from.
pub(super) struct Leaves<'a> {
    pub(super) tensors: Vec<Leaf<'a>>,
    pub(super) regions: Vec<Region>,
    /// One for each region.
    pub(super) buffers: Vec<&'a Buffer>,
}

pub(super) struct Leaf<'a> {
    pub(super) step: usize,
    pub(super) region: usize,
    pub(super) tensor: &'a Tensor,
}

/// A graph to be run.
pub(super) struct Request<'a> {
    pub(super) flat: &'a Flat<'a>,
    pub(super) reasons: &'a Reasons,
    pub(super) leaves: &'a Leaves<'a>,
    /// Whether commands need names, as they do in a profile.
    pub(super) named: bool,
}

/// It holds no buffer and no array.
pub(super) struct Executable {
    parameters: Parameters,
    named: bool,
    pub(super) values: Vec<Option<Value>>,
    pub(super) lowered: Lowered,
    /// Where each task starts, and the last one ends.
    marks: Vec<Mark>,
    pub(super) jobs: Jobs,
    /// Each action in words, if they are named.
    pub(super) descriptions: Vec<String>,
}

impl Executable {
    pub(super) fn new(plan: &Plan, request: &Request, parameters: Parameters) -> Self {
        let &Request { flat, reasons, leaves, named } = request;
        let mut values: Vec<Option<Value>> = (0..flat.len()).map(|_| None).collect();
        let actions = Vec::with_capacity(plan.tasks.len());
        let mut lowered = Lowered { regions: leaves.regions.clone(), actions, ..Lowered::default() };
        let mut lowerer = Lowerer::new(&mut lowered, named);
        let mut frame = Frame { flat, reasons, values: &mut values, uses: plan.uses.clone() };
        for &Leaf { step, region, tensor } in &leaves.tensors {
            lowerer.define(
                &mut frame,
                step,
                Value { region, dtype: tensor.dtype, layout: tensor.layout.clone() },
            );
        }
        let mut marks = Vec::with_capacity(plan.tasks.len() + 1);
        marks.push(lowerer.mark());
        for task in &plan.tasks {
            lowerer.task(&mut frame, task);
            marks.push(lowerer.mark());
        }
        let descriptions = lowerer.labels.map(|labels| labels.actions).unwrap_or_default();
        // Lowering has used up what may be donated, and the next request is compared with this one.
        lowered.regions[..leaves.regions.len()].copy_from_slice(&leaves.regions);
        let jobs = wire(&lowered, request, &values, false);
        Self { parameters, named, values, lowered, marks, jobs, descriptions }
    }

    /// The executable for `request`, from that for an earlier one.
    pub(super) fn update(mut self, plan: &Plan, request: &Request, parameters: Parameters) -> Self {
        match self.patch(plan, request, &parameters.changes(&self.parameters)) {
            Some(()) => Self { parameters, ..self },
            None => Self::new(plan, request, parameters),
        }
    }

    /// Lowers again the tasks with a `changed` step, or with an input that has moved. It gives up, and leaves a mess,
    /// unless they use their memory as they did before.
    fn patch(&mut self, plan: &Plan, request: &Request, changed: &[bool]) -> Option<()> {
        let &Request { flat, reasons, leaves, named } = request;
        (named == self.named && leaves.regions.len() == self.marks[0].regions).then_some(())?;
        let mut moved = vec![false; flat.len()];
        for &Leaf { step, region, tensor } in &leaves.tensors {
            let (new, old) = (&leaves.regions[region], &self.lowered.regions[region]);
            let known = self.values[step].as_mut().filter(|known| known.region == region)?;
            (Region { bytes: new.bytes, ..*old } == *new).then_some(())?;
            if new.bytes != old.bytes || !is_same(&known.layout, &tensor.layout) {
                moved[step] = true;
                known.layout = tensor.layout.clone();
            }
        }
        self.lowered.regions[..leaves.regions.len()].copy_from_slice(&leaves.regions);
        let count = self.lowered.actions.len();
        let mut before = Vec::new();
        let mut lowerer = Lowerer::new(&mut self.lowered, named);
        let mut frame = Frame { flat, reasons, values: &mut self.values, uses: Vec::new() };
        let concerns = plan.concerns();
        for (place, (task, marks)) in plan.tasks.iter().zip(self.marks.windows(2)).enumerate() {
            if !concerns.any(place, &moved, changed) {
                continue;
            }
            lowerer.lowered.actions[marks[0].actions..marks[1].actions].iter().for_each(Action::prefetch);
            for &output in &task.outputs {
                let value = frame.values[output].take()?;
                before.push((output, lowerer.lowered.regions[value.region].bytes, value));
            }
            lowerer.return_to(marks[0]);
            lowerer.task(&mut frame, task);
            let end = lowerer.mark();
            (Mark { actions: end.actions - count + marks[0].actions, ..end } == marks[1]).then_some(())?;
            let Lowered { actions, regions, .. } = &mut *lowerer.lowered;
            for place in (marks[0].actions..marks[1].actions).rev() {
                actions[place] = actions.pop().filter(|new| is_wired_alike(new, &actions[place]))?;
            }
            for (output, bytes, old) in before.drain(..) {
                let new = frame.values[output].as_ref().filter(|new| new.region == old.region)?;
                // A view or an update has the size of a region that is not its own, and that may have changed.
                let is_borrowed = new.region < marks[0].regions;
                moved[output] =
                    is_borrowed || bytes != regions[new.region].bytes || !is_same(&new.layout, &old.layout);
            }
        }
        self.lowered.regions[..leaves.regions.len()].copy_from_slice(&leaves.regions);
        if !self.jobs.fit(&self.lowered) {
            self.jobs = wire(&self.lowered, request, &self.values, true);
        }
        Some(())
    }
}

fn wire(lowered: &Lowered, request: &Request, values: &[Option<Value>], vary: bool) -> Jobs {
    let results =
        values.iter().zip(&request.flat.wanted).filter(|step| *step.1).filter_map(|step| step.0.as_ref());
    Jobs::new(lowered, request.leaves.regions.len(), results.map(|value| value.region), vary)
}

/// `==` calls `memcmp` twice, which shows in a model's hundreds of leaves.
#[inline]
fn is_same(a: &Layout, b: &Layout) -> bool {
    a.offset == b.offset && a.axes().eq(b.axes())
}

fn is_wired_alike(new: &Action, old: &Action) -> bool {
    let form = |action: &Action| match &action.kind {
        Kind::Command(command) => Some((command.inputs(), command.is_join(), command.is_on_gpu())),
        Kind::Load(_) | Kind::Collective(_) => None,
    };
    new.regions == old.regions && form(new) == form(old)
}
