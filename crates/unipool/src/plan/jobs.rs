//! Cuts lowered actions into jobs, and queues those on the buffers of one run.

use std::ops::Range;
use std::sync::Arc;

use unipool_comm::Group;
use unipool_ir::Result;
use unipool_runtime::{Batch, Buffer, Command, Donation, Tensor, Wiring, prefetch_shared};

use super::StreamRef;
use super::lower::{Action, Kind, Lowered, Lowerer, Region, Value};
use crate::graph::{self, GraphLock, Source};

pub(super) struct Jobs {
    jobs: Vec<Job>,
    /// The regions besides those of the leaves that outlast a job, and so need a buffer.
    shared: Vec<usize>,
    /// The others, with the bytes that they have been given.
    private: Vec<(usize, usize)>,
}

enum Job {
    /// Neighbouring commands of one stream, with the region of each slot that takes a buffer.
    Commands(Range<usize>, Arc<Wiring>, Vec<usize>),
    Other(usize),
}

/// The buffers of one run, by region.
pub(super) struct Buffers<'a> {
    leaves: &'a [&'a Buffer],
    others: Vec<Option<Buffer>>,
}

impl Buffers<'_> {
    fn get(&self, region: usize) -> &Buffer {
        match region.checked_sub(self.leaves.len()) {
            None => self.leaves[region],
            Some(other) => self.others[other].as_ref().expect("what outlasts a job has a buffer"),
        }
    }

    pub(super) fn tensor(&self, value: &Value) -> Tensor {
        Tensor { buffer: self.get(value.region).clone(), dtype: value.dtype, layout: value.layout.clone() }
    }
}

impl Action {
    fn command(&self) -> Option<&Arc<Command>> {
        if let Kind::Command(command) = &self.kind { Some(command) } else { None }
    }

    /// Says that it is about to be replaced.
    pub(super) fn prefetch(&self) {
        self.command().inspect(|command| prefetch_shared(command, size_of::<Command>()));
    }
}

impl Jobs {
    /// The first regions are those of `leaves` leaves. If sizes `vary`, intermediates get room to grow.
    pub(super) fn new(
        lowered: &Lowered,
        leaves: usize,
        results: impl Iterator<Item = usize>,
        vary: bool,
    ) -> Self {
        let Lowered { actions, regions, .. } = lowered;
        let runs = || actions.chunk_by(|a, b| a.stream == b.stream && a.command().and(b.command()).is_some());
        let mut is_shared: Vec<bool> = regions.iter().map(|region| region.mode.is_some()).collect();
        (0..leaves).chain(results).for_each(|region| is_shared[region] = true);
        // For each region the latest job to use it, and its slot there.
        let mut latest = vec![None; regions.len()];
        for (job, run) in runs().enumerate() {
            for &region in run.iter().flat_map(|action| &action.regions) {
                let other = latest[region as usize].replace((job, 0)).is_some_and(|(other, _)| other != job);
                is_shared[region as usize] |= other || run[0].command().is_none();
            }
        }
        latest.fill(None);
        let (mut jobs, mut private, mut start) = (Vec::new(), Vec::new(), 0);
        for (job, run) in runs().enumerate() {
            let places = start..start + run.len();
            start = places.end;
            if run[0].command().is_none() {
                jobs.push(Job::Other(places.start));
                continue;
            }
            let (mut slots, mut bound) = (Vec::new(), Vec::new());
            let slot = |&region: &u32| {
                let region = region as usize;
                if let Some((_, slot)) = latest[region].filter(|&(user, _)| user == job) {
                    return slot;
                }
                let bytes = regions[region].bytes;
                let room = if vary { Wiring::room_for(bytes) } else { bytes };
                if is_shared[region] {
                    bound.push(region);
                } else {
                    private.push((region, room));
                }
                slots.push((!is_shared[region]).then_some(room));
                latest[region].insert((job, slots.len() as u32 - 1)).1
            };
            let operands = run.iter().flat_map(|action| &action.regions).map(slot).collect();
            let commands = run.iter().filter_map(Action::command).map(Arc::as_ref);
            jobs.push(Job::Commands(
                places,
                Arc::new(Wiring::new(run[0].stream, commands, operands, slots)),
                bound,
            ));
        }
        Self { jobs, shared: (leaves..regions.len()).filter(|&region| is_shared[region]).collect(), private }
    }

    /// Whether the intermediates still have the sizes that their memory was planned for.
    pub(super) fn fit(&self, lowered: &Lowered) -> bool {
        self.private.iter().all(|&(region, room)| {
            let bytes = lowered.regions[region].bytes;
            room == bytes || room == Wiring::room_for(bytes)
        })
    }

    /// `source` gives the file of a step that is loaded.
    pub(super) fn queue<'a>(
        &self,
        lowered: &Lowered,
        leaves: &'a [&'a Buffer],
        source: impl Fn(usize) -> Source,
        batch: &mut Batch,
    ) -> Buffers<'a> {
        let Lowered { actions, regions, .. } = lowered;
        let mut buffers = Buffers { leaves, others: vec![None; regions.len() - leaves.len()] };
        for &region in &self.shared {
            buffers.others[region - leaves.len()] =
                Some(Buffer::new(regions[region].bytes, regions[region].mode));
        }
        for job in &self.jobs {
            match job {
                Job::Commands(places, wiring, bound) => {
                    let own = actions[places.clone()].iter().filter_map(Action::command);
                    own.clone().for_each(|command| prefetch_shared(command, 0));
                    let mut commands = Vec::with_capacity(places.len());
                    commands.extend(own.cloned());
                    batch.run(
                        actions[places.start].stream,
                        commands,
                        wiring,
                        bound.iter().map(|&region| buffers.get(region)),
                    );
                }
                &Job::Other(place) => match &actions[place] {
                    &Action { stream, kind: Kind::Load(step), ref regions } => {
                        let source = source(step);
                        batch.fill(stream, buffers.get(regions[0] as usize), move |bytes| source(bytes));
                    }
                    Action { stream, kind: Kind::Collective(trade), .. } => {
                        let (collective, input, output) = &**trade;
                        // The group's connections are the parent's.
                        if let Err(error) = unipool_runtime::ensure_not_forked() {
                            batch.fill(stream, buffers.get(output.region), |_| Err(error));
                            continue;
                        }
                        let input = input.as_ref().map(|input| buffers.tensor(input));
                        Group::numbered(collective.group).enqueue(
                            batch,
                            stream,
                            &collective.op,
                            input.as_ref(),
                            &buffers.tensor(output),
                        );
                    }
                    Action { kind: Kind::Command(_), .. } => unreachable!("commands run in sequences"),
                },
            }
        }
        buffers
    }
}

/// Copies `from` into a new, contiguous buffer, outside any plan.
pub(crate) fn copy_on(stream: StreamRef, from: &Tensor) -> Result<Tensor> {
    let mut batch = Batch::default();
    let copy = queue_copy(&graph::lock(), stream, from, &mut batch)?;
    batch.assist()?;
    copy.buffer.wait().map(|()| copy)
}

/// The first half of [`copy_on`], which does not wait.
pub(crate) fn queue_copy(
    _lock: &GraphLock,
    stream: StreamRef,
    from: &Tensor,
    batch: &mut Batch,
) -> Result<Tensor> {
    let region = Region::of(&from.buffer, Donation::Nowhere);
    let mut lowered = Lowered { regions: vec![region], ..Lowered::default() };
    let value = Value { region: 0, dtype: from.dtype, layout: from.layout.clone() };
    let copy = Lowerer::new(&mut lowered, unipool_runtime::profile::is_recording()).copy_on(stream, &value);
    let jobs = Jobs::new(&lowered, 1, [copy.region].into_iter(), false);
    Ok(jobs.queue(&lowered, &[&from.buffer], |_| unreachable!("nothing is loaded"), batch).tensor(&copy))
}
