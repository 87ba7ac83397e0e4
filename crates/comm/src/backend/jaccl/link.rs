//! A channel over one queue pair.
//!
//! Bytes pass through slots of registered memory. A rank sends only as many messages as the other has
//! slots free, and numbers them, so that even an unreliable connection never loses one unnoticed.

use std::collections::VecDeque;
use std::ffi::{CStr, c_int};
use std::io;

use unipool_ir::{Result, error};

use super::adapter::{Adapter, PORT, failed, made};
use super::verbs::{
    Attributes, Completion, Gid, Opaque, QueuePair, QueuePairOptions, Route, Segment, WorkRequest,
};
use crate::channel::{Channel, Span};
use crate::environment;
use crate::wire::{Fields, record};

/// Messages with data that may be under way.
const CREDITS: u32 = 8;
/// In each direction. Credits go back in batches of half, so two messages of that kind can be under way too.
const SLOTS: usize = CREDITS as usize + 2;
/// A message starts with its number and the credits that it returns.
const PREFIX: usize = 8;
const PAGE: usize = 16 << 10;
const RELIABLE: c_int = 2;
const UNRELIABLE: c_int = 3;
/// The id of every request to send; one to receive has its slot.
const SENT: u64 = u64::MAX;

pub(super) struct Link {
    adapter: Adapter,
    completions: Opaque,
    pair: *mut QueuePair,
    kind: c_int,
    /// The slots to send from, then those to receive into.
    memory: Span,
    key: u32,
    posted: u64,
    completed: u64,
    /// How many messages had been posted with the last one that held data.
    data_posted: u64,
    arrived: u32,
    credits: u32,
    owed: u32,
    /// The slot and the unread data of each message.
    unread: VecDeque<(usize, Span)>,
    /// Reported only when it matters: a peer may exit as soon as its data has arrived.
    broken: Option<String>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Link {}

impl Link {
    /// The size of [`Link::address`].
    pub(super) const ADDRESS: usize = 28;

    /// One end of a link, with about `bytes` of registered memory.
    pub(super) fn new(adapter: Adapter, bytes: usize) -> Result<Self> {
        let Adapter { verbs, context, domain, .. } = adapter;
        let len = (bytes / (2 * SLOTS)).next_multiple_of(4096) * 2 * SLOTS;
        let room = Span::writing(vec![0u8; len + PAGE].leak());
        let memory = room.slice(room.start.align_offset(PAGE), len);
        const LOCAL_WRITE: c_int = 1;
        // SAFETY: the memory is never freed, and the adapter's objects are open.
        let (key, completions) = unsafe {
            let region = made(
                (verbs.ibv_reg_mr)(domain, memory.start, len, LOCAL_WRITE),
                "lock memory (see ulimit -l)",
            )?;
            (
                (*region).local_key,
                made((verbs.ibv_create_cq)(context, 2 * SLOTS as c_int, 0, 0, 0), "make a queue")?,
            )
        };
        let create = |kind| {
            let (send_queue, receive_queue, capacity) =
                (completions, completions, [SLOTS as u32, SLOTS as u32, 1, 1, 0]);
            let mut options = QueuePairOptions {
                context: 0,
                send_queue,
                receive_queue,
                shared_queue: 0,
                capacity,
                kind,
                signal_all: 1,
            };
            // SAFETY: the options name open objects.
            made(unsafe { (verbs.ibv_create_qp)(domain, &mut options) }, "make a queue pair")
                .map(|pair| (pair, kind))
        };
        let (pair, kind) =
            match environment::text("UNIPOOL_RDMA_UNRELIABLE").is_some_and(|value| value != "0") {
                true => create(UNRELIABLE),
                false => create(RELIABLE).or_else(|_| create(UNRELIABLE)),
            }?;
        let link = Self {
            adapter,
            completions,
            pair,
            kind,
            memory,
            key,
            posted: 0,
            completed: 0,
            data_posted: 0,
            arrived: 0,
            credits: CREDITS,
            owed: 0,
            unread: VecDeque::new(),
            broken: None,
        };
        const ACCESS_PARTITION_AND_PORT: c_int = 8 | 16 | 32;
        link.advance(
            Attributes { state: 1, port: PORT, ..Attributes::default() },
            ACCESS_PARTITION_AND_PORT,
            0,
        )?;
        (SLOTS..2 * SLOTS)
            .try_for_each(|slot| link.post(slot, link.slot(slot)))
            .map_err(|_| failed("expect messages"))?;
        Ok(link)
    }

    /// What the other end needs to know.
    pub(super) fn address(&self) -> [u8; Self::ADDRESS] {
        let Adapter { gid, lid, mtu, .. } = self.adapter;
        // SAFETY: the queue pair is open.
        let number = unsafe { (*self.pair).number };
        record(&[
            &gid.1.0,
            &number.to_le_bytes(),
            &lid.to_le_bytes(),
            &[mtu as u8, self.kind as u8],
            &(self.memory.len as u32).to_le_bytes(),
        ])
    }

    /// Aims it at the other end. It may send once that has done the same.
    pub(super) fn connect(&self, address: &[u8]) -> Result<()> {
        let mut fields = Fields(address);
        let (gid, peer_number, lid) =
            (Gid(fields.take()), fields.number(), u16::from_le_bytes(fields.take()));
        let ([mtu, kind], bytes) = (fields.take(), fields.number());
        if c_int::from(kind) != self.kind || bytes as usize != self.memory.len {
            return Err(error!(
                Runtime,
                "The two ends of a link differ: compare their devices and UNIPOOL_RDMA_UNRELIABLE."
            ));
        }
        let (own_gid, is_global) = (self.adapter.gid.0, u8::from(gid != Gid::default()));
        let route = Route { gid, own_gid, hop_limit: 64, lid, is_global, port: PORT, ..Route::default() };
        let mtu = self.adapter.mtu.min(mtu.into());
        const ROUTE_MTU_SEQUENCE_AND_PEER: c_int = 128 | 256 | 4096 | 1 << 20;
        const NOT_READY_TIMER_AND_READS: c_int = 1 << 15 | 1 << 17;
        let receiving =
            Attributes { state: 2, mtu, peer_number, route, not_ready_timer: 12, ..Attributes::default() };
        self.advance(receiving, ROUTE_MTU_SEQUENCE_AND_PEER, NOT_READY_TIMER_AND_READS)?;
        const SEQUENCE: c_int = 1 << 16;
        const TIMEOUT_RETRIES_AND_READS: c_int = 512 | 1024 | 2048 | 8192;
        // Seven tries of a second each.
        let sending =
            Attributes { state: 3, timeout: 18, retries: 7, not_ready_retries: 7, ..Attributes::default() };
        self.advance(sending, SEQUENCE, TIMEOUT_RETRIES_AND_READS)
    }

    /// Moves the queue pair to its next state, setting the `fields` and, if it is reliable, some more.
    fn advance(&self, mut attributes: Attributes, fields: c_int, if_reliable: c_int) -> Result<()> {
        const STATE: c_int = 1;
        let fields = STATE | fields | if self.kind == RELIABLE { if_reliable } else { 0 };
        // SAFETY: the queue pair is open.
        match unsafe { (self.adapter.verbs.ibv_modify_qp)(self.pair, &mut attributes, fields) } {
            0 => Ok(()),
            _ => Err(failed("connect a queue pair")),
        }
    }

    fn slot(&self, slot: usize) -> Span {
        self.memory.part(slot, 2 * SLOTS, 1)
    }

    /// Hands `bytes` of a slot to the adapter, to be sent or written.
    fn post(&self, slot: usize, bytes: Span) -> io::Result<()> {
        const SEND: c_int = 2;
        let segment = Segment {
            address: bytes.start.expose_provenance() as u64,
            bytes: bytes.len as u32,
            local_key: self.key,
        };
        let (id, segments) =
            (if slot < SLOTS { SENT } else { slot as u64 }, (&raw const segment).expose_provenance());
        let mut request =
            WorkRequest { id, segments, segment_count: 1, opcode: SEND, ..WorkRequest::default() };
        // SAFETY: the bytes are registered, and are left alone until the request has completed.
        let status = unsafe {
            let context = &*self.adapter.context;
            (if slot < SLOTS { context.post_send } else { context.post_recv })(
                self.pair,
                &mut request,
                &mut std::ptr::null_mut(),
            )
        };
        if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
    }

    fn has_free_slot(&self) -> bool {
        self.posted - self.completed < SLOTS as u64
    }

    /// Sends what fits of `parts`, with the credits that are owed, and says how much that was.
    unsafe fn dispatch(&mut self, parts: &[Span]) -> usize {
        let index = (self.posted % SLOTS as u64) as usize;
        let (slot, mut filled) = (self.slot(index), 0);
        let prefix = [self.posted as u32, std::mem::take(&mut self.owed)].map(u32::to_le_bytes);
        for part in [Span::reading(prefix.as_flattened())].iter().chain(parts) {
            let length = part.len.min(slot.len - filled);
            // SAFETY: the slot is free, and the caller vouches for the parts.
            unsafe { slot.slice(filled, length).copy_from(part.slice(0, length)) };
            filled += length;
        }
        self.posted += 1;
        let outcome = self.post(index, slot.slice(0, filled));
        self.note(outcome);
        filled - PREFIX
    }

    fn note(&mut self, outcome: io::Result<()>) {
        if let Err(cause) = outcome {
            self.broken.get_or_insert_with(|| cause.to_string());
        }
    }

    /// Takes in what has completed, and returns credits.
    fn poll(&mut self) {
        let mut completions = [Completion::default(); 2 * SLOTS];
        // SAFETY: it writes at most that many.
        let count = unsafe {
            ((*self.adapter.context).poll_cq)(self.completions, 2 * SLOTS as c_int, completions.as_mut_ptr())
        };
        self.note(if count < 0 { Err(io::Error::other("RDMA cannot poll its queue")) } else { Ok(()) });
        for completion in &completions[..count.max(0) as usize] {
            let outcome = self.complete(completion);
            self.note(outcome);
        }
        if self.owed >= CREDITS / 2 && self.has_free_slot() && self.broken.is_none() {
            // SAFETY: it reads no memory of a caller.
            unsafe { self.dispatch(&[]) };
        }
    }

    fn complete(&mut self, &Completion { id, status, bytes, .. }: &Completion) -> io::Result<()> {
        if status != 0 {
            // SAFETY: it gives a static string.
            let text = unsafe { CStr::from_ptr((self.adapter.verbs.ibv_wc_status_str)(status)) };
            return Err(io::Error::other(format!("RDMA reports {text:?}")));
        } else if id == SENT {
            self.completed += 1;
            return Ok(());
        }
        let (slot, mut prefix) = (id as usize, [0; PREFIX]);
        // SAFETY: the adapter has finished with the slot.
        unsafe { Span::writing(&mut prefix).copy_from(self.slot(slot).slice(0, PREFIX)) };
        let mut fields = Fields(&prefix);
        if fields.number() != self.arrived || (bytes as usize) < PREFIX {
            return Err(io::Error::other("the link dropped a message"));
        }
        (self.arrived, self.credits) =
            (self.arrived.wrapping_add(1), self.credits.saturating_add(fields.number()));
        match self.slot(slot).slice(0, bytes as usize).after(PREFIX) {
            data if data.len > 0 => self.unread.push_back((slot, data)),
            _ => self.post(slot, self.slot(slot))?,
        }
        Ok(())
    }

    fn health(&self) -> io::Result<()> {
        self.broken.clone().map_or(Ok(()), |cause| Err(io::Error::other(cause)))
    }
}

impl Channel for Link {
    unsafe fn send(&mut self, head: Span, body: Span) -> io::Result<usize> {
        self.poll();
        self.health()?;
        if self.credits == 0 || !self.has_free_slot() {
            return Ok(0);
        }
        (self.credits, self.data_posted) = (self.credits - 1, self.posted + 1);
        // SAFETY: the caller's promise.
        Ok(unsafe { self.dispatch(&[head, body]) })
    }

    unsafe fn receive(&mut self, into: Span) -> io::Result<usize> {
        self.poll();
        let Some((slot, data)) = self.unread.pop_front() else { return self.health().map(|()| 0) };
        let length = data.len.min(into.len);
        // SAFETY: the adapter has finished with the slot, and the caller vouches for the rest.
        unsafe { into.slice(0, length).copy_from(data.slice(0, length)) };
        if length < data.len {
            self.unread.push_front((slot, data.after(length)));
        } else {
            let outcome = self.post(slot, self.slot(slot));
            self.note(outcome);
            self.owed += 1;
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<bool> {
        self.poll();
        if self.completed < self.data_posted {
            return self.health().map(|()| false);
        }
        Ok(self.owed < CREDITS / 2 || self.broken.is_some())
    }
}
