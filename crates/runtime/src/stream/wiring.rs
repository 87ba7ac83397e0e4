//! The memory plan of a sequence of commands: where each operand lives, and for how long.

use std::ops::Range;

use crate::{Command, Stream};

/// A larger intermediate gets a block of its own, which returns to the pool after its last use.
const MAX_PART: usize = 1 << 20;
/// The slab is held from its first use to its last, so this bounds what it adds to the peak.
const MAX_SLAB: usize = 8 << 20;
/// Parts below this size are packed apart, since one that lives long would split a gap that larger ones take in turn.
const SMALL_PART: usize = 64 << 10;
const ALIGNMENT: usize = 256;

/// Where the bytes of a slot are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    /// In the next of the buffers that the job is given.
    Bound,
    /// In a block of this size, which the job takes from the pool.
    Block(usize),
    /// In the slab.
    Part { offset: usize, bytes: usize },
}

/// Memory that some operands share. Uses are the places of commands in the sequence.
pub(crate) struct Slot {
    pub(crate) home: Home,
    pub(crate) first_use: usize,
    pub(crate) last_use: usize,
    pub(crate) last_write: Option<usize>,
}

/// Connects the operands of some commands to buffers, and to intermediates that no other job sees.
pub struct Wiring {
    pub(crate) slots: Vec<Slot>,
    /// The slot of each operand of each command.
    pub(crate) operands: Vec<u32>,
    pub(crate) slab_bytes: usize,
    pub(crate) slab_last_use: usize,
}

impl Wiring {
    /// The room for an intermediate whose size varies. Small ones get up to an eighth more, so that one which
    /// grows with each token, as a mask does, seldom needs a new wiring.
    pub fn room_for(bytes: usize) -> usize {
        match bytes {
            ..=MAX_PART => bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(1)),
            _ => bytes,
        }
    }

    /// `operands` has the slot of each operand of each command; slots are numbered by their first use. Each is
    /// an intermediate of some size or, with `None`, a buffer that comes with the job.
    pub fn new<'a>(
        stream: &Stream,
        commands: impl Iterator<Item = &'a Command>,
        operands: Vec<u32>,
        intermediates: impl IntoIterator<Item = Option<usize>>,
    ) -> Self {
        let slot = |bytes: Option<usize>| Slot {
            home: match bytes {
                None => Home::Bound,
                Some(bytes @ ..=MAX_PART) => Home::Part { offset: 0, bytes },
                Some(bytes) => Home::Block(bytes),
            },
            first_use: usize::MAX,
            last_use: 0,
            last_write: None,
        };
        let mut slots: Vec<Slot> = intermediates.into_iter().map(slot).collect();
        let mut wires = operands.iter();
        for (place, command) in commands.enumerate() {
            let falls_back = stream.is_gpu() && command.kernel.is_some() && !command.on_gpu;
            for (operand, &slot) in wires.by_ref().take(command.views.len()).enumerate() {
                let slot = &mut slots[slot as usize];
                slot.first_use = slot.first_use.min(place);
                slot.last_use = place;
                if operand >= command.inputs {
                    slot.last_write = Some(place);
                }
                // What both processors touch must be free to move between their memories.
                if let Home::Part { bytes, .. } = slot.home
                    && falls_back
                {
                    slot.home = Home::Block(bytes);
                }
            }
        }
        let mut wiring = Self { slots, operands, slab_bytes: 0, slab_last_use: 0 };
        wiring.pack(|bytes| bytes < SMALL_PART);
        wiring.pack(|bytes| bytes >= SMALL_PART);
        wiring
    }

    /// Gives each part of a `chosen` size the first gap that is free for as long as it lives, after the slab so far.
    fn pack(&mut self, chosen: fn(usize) -> bool) {
        let base = self.slab_bytes;
        // In the order of their offsets, each with its last use.
        let mut taken: Vec<(Range<usize>, usize)> = Vec::new();
        for slot in &mut self.slots {
            let Home::Part { bytes, .. } = slot.home else { continue };
            if !chosen(bytes) {
                continue;
            }
            taken.retain(|&(_, last_use)| last_use >= slot.first_use);
            let length = bytes.max(1).next_multiple_of(ALIGNMENT);
            let start_of_gap = |gap: usize| gap.checked_sub(1).map_or(base, |before| taken[before].0.end);
            let gap = (0..taken.len()).find(|&gap| start_of_gap(gap) + length <= taken[gap].0.start);
            let gap = gap.unwrap_or(taken.len());
            let offset = start_of_gap(gap);
            // The bound on the live parts keeps this search linear in the plan.
            if offset + length > MAX_SLAB || taken.len() == 64 {
                slot.home = Home::Block(bytes);
                continue;
            }
            taken.insert(gap, (offset..offset + length, slot.last_use));
            slot.home = Home::Part { offset, bytes };
            self.slab_bytes = self.slab_bytes.max(offset + length);
            self.slab_last_use = self.slab_last_use.max(slot.last_use);
        }
    }
}
