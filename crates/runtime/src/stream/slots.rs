//! The memory of a running sequence: the buffers that it was given, its own blocks and its slab.

use std::sync::{Arc, Weak};

use unipool_ir::{Error, Result};

use super::job::bug;
use super::wiring::Home;
use crate::memory::block::{Block, Kind};
use crate::memory::buffer::Storage;
use crate::memory::health::{Health, Pending};
use crate::memory::residency::{Origin, gpu_kind};
use crate::{Buffer, Event, Wiring, default_storage_mode, pool};

enum State {
    /// Not yet used, or used for the last time.
    Idle,
    Whole(Arc<Storage>),
    Part(Health),
    /// Written, and no longer kept alive. The GPU may yet say that it refused to write it.
    Delivered(Weak<Storage>),
}

pub(super) struct Slots {
    wiring: Arc<Wiring>,
    states: Vec<State>,
    slab: Option<Arc<Block>>,
}

/// An operand's bytes, within reach of a command's processor.
pub(super) struct Held {
    pub(super) block: Arc<Block>,
    /// Where they start in the block.
    pub(super) offset: usize,
    /// That of an input, or what an output is to inherit.
    pub(super) pending: Pending,
    /// Whether their writer is known to have ended.
    pub(super) settled: bool,
}

impl Held {
    /// Bytes of no account.
    pub(super) fn anything(bytes: usize, on_gpu: bool, event: Event) -> Result<Self> {
        let block = allocate(bytes, on_gpu, event)?;
        if on_gpu {
            block.mark_used(event);
        }
        Ok(Self::unchecked(block))
    }

    fn unchecked(block: Arc<Block>) -> Self {
        Self { block, offset: 0, pending: Pending::default(), settled: false }
    }
}

fn allocate(bytes: usize, on_gpu: bool, event: Event) -> Result<Arc<Block>> {
    if on_gpu {
        pool::allocate(gpu_kind(default_storage_mode()), bytes, Some(event.stream))
    } else {
        pool::allocate(Kind::Host, bytes, None)
    }
}

impl Slots {
    pub(super) fn new(wiring: Arc<Wiring>, bound: Vec<Arc<Storage>>) -> Self {
        let mut bound = bound.into_iter();
        let state = |home| match home {
            Home::Bound => State::Whole(bound.next().expect("each bound slot has a buffer")),
            _ => State::Idle,
        };
        Self { states: wiring.slots.iter().map(|slot| slot.home).map(state).collect(), wiring, slab: None }
    }

    fn open(&mut self, slot: u32) -> &mut State {
        let state = &mut self.states[slot as usize];
        if matches!(state, State::Idle) {
            *state = match self.wiring.slots[slot as usize].home {
                Home::Block(bytes) => State::Whole(Buffer::new(bytes, None).0.clone()),
                _ => State::Part(Health::default()),
            };
        }
        state
    }

    /// The first `reach` bytes of a slot, for the command `event`. What it `writes` may hold results already.
    pub(super) fn hold(
        &mut self,
        slot: u32,
        reach: usize,
        writes: bool,
        on_gpu: bool,
        event: Event,
    ) -> Result<Held> {
        let home = self.wiring.slots[slot as usize].home;
        match (self.open(slot), home) {
            (State::Whole(storage), _) if reach <= storage.bytes => {
                match (event.stream.gpu.filter(|_| on_gpu), writes) {
                    (None, false) => storage.read_on_host().map(Held::unchecked),
                    (None, true) => storage.write_on_host(Origin::Computed).map(Held::unchecked),
                    (Some(gpu), false) => {
                        let (block, pending, settled) = storage.read_on_gpu(gpu, event)?;
                        Ok(Held { block, offset: 0, pending, settled })
                    }
                    (Some(gpu), true) => storage.write_on_gpu(gpu, event).map(Held::unchecked),
                }
            }
            (State::Part(health), Home::Part { offset, bytes }) if reach <= bytes => {
                health.status()?;
                let pending = health.pending.clone();
                let block = match &self.slab {
                    Some(slab) => slab.clone(),
                    None => self.slab.insert(allocate(self.wiring.slab_bytes, on_gpu, event)?).clone(),
                };
                Ok(Held { block, offset, pending, settled: false })
            }
            _ => Err(bug(&"an operand of a kernel is empty or out of bounds")),
        }
    }

    /// Moves the memory of `source` to `heir`, if both have their own and no other stream still needs it.
    pub(super) fn hand_over(&mut self, source: u32, heir: u32, event: Event) -> bool {
        self.open(heir);
        match [source, heir].map(|slot| &self.states[slot as usize]) {
            [State::Whole(source), State::Whole(heir)] => source.hand_over(heir, event),
            _ => false,
        }
    }

    pub(super) fn with_health<T>(&mut self, slot: u32, visit: impl FnOnce(&mut Health) -> T) -> T {
        match self.open(slot) {
            State::Whole(storage) => visit(&mut storage.contents.lock().health),
            State::Part(health) => visit(health),
            State::Idle | State::Delivered(_) => unreachable!("no command uses a slot after its last use"),
        }
    }

    /// Hands on the failure of `source`, known or yet to show.
    pub(super) fn inherit(&mut self, heir: u32, source: u32, event: Event) {
        let health = self.with_health(source, |health| {
            _ = health.status();
            health.clone()
        });
        self.with_health(heir, |heir| heir.inherit(health, event));
    }

    pub(super) fn fail(&mut self, slot: u32, error: &Error) {
        match self.open(slot) {
            State::Whole(storage) => storage.fail(error),
            State::Delivered(storage) => storage.upgrade().iter().for_each(|storage| storage.fail(error)),
            State::Part(health) => health.fail(error),
            State::Idle => {}
        }
    }

    /// Lets go of whatever the command at `place` was the last to use.
    pub(super) fn release(&mut self, used: &[u32], place: usize, event: Event) {
        for &slot in used {
            let (plan, state) = (&self.wiring.slots[slot as usize], &mut self.states[slot as usize]);
            match state {
                _ if plan.last_use > place => {}
                State::Whole(storage)
                    if event.stream.is_gpu() && plan.last_write.is_some() && plan.home == Home::Bound =>
                {
                    *state = State::Delivered(Arc::downgrade(storage));
                }
                State::Delivered(_) => {}
                _ => *state = State::Idle,
            }
        }
        if let Some(slab) = self.slab.take_if(|_| place == self.wiring.slab_last_use)
            && event.stream.is_gpu()
        {
            slab.mark_used(event);
        }
    }
}
