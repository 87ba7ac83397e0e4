//! One submission's commands, with the memory that only they use.

use std::num::NonZeroU64;
use std::ops::Range;

use smallvec::SmallVec;
use unipool_ir::Result;
use unipool_runtime::Memory;
use wgpu_hal::{self as hal, CommandEncoder as _, Device as _};

use crate::device::Device;
use crate::memory::{Allocation, Placement};
use crate::native::{self, Watch, raw};
use crate::pipeline::{ARGUMENT_BYTES, Holds, Pipeline};
use crate::submissions::{Fate, Submission};

/// The room for one submission's small uploads, and for the arguments that are not immediate.
pub(crate) const ARENA_BYTES: usize = 1 << 16;

/// Who waits at a barrier.
#[derive(Clone, Copy)]
pub(crate) enum Readers {
    Device,
    Host,
}

/// Buffers as a shader binds them. It must not be used once one of them is freed.
pub(crate) struct Group {
    raw: Option<raw::BindGroup>,
    device: &'static Device,
}

impl Group {
    /// Binds the `ranges` of each of `members` in turn. With several, each binding is an array.
    ///
    /// # Safety
    /// The ranges must suit the layout and the device's limits, and lie within their buffers.
    pub(crate) unsafe fn new<'a>(
        device: &'static Device,
        layout: &raw::BindGroupLayout,
        members: usize,
        ranges: impl Iterator<Item = (&'a Allocation, Range<usize>)>,
    ) -> Result<Self> {
        let bind = |(memory, bytes): (&'a Allocation, Range<usize>)| {
            let size = NonZeroU64::new(bytes.len() as u64).expect("no operand is empty");
            hal::BufferBinding::new_unchecked(&*memory.buffer, bytes.start as u64, size)
        };
        let ranges: SmallVec<[_; 8]> = ranges.collect();
        let (bindings, count) = (ranges.len() / members, members as u32);
        let array = |binding: usize| ranges[binding..].iter().step_by(bindings).cloned().map(bind);
        let buffers: SmallVec<[_; 8]> = (0..bindings).flat_map(array).collect();
        let entry = |binding| hal::BindGroupEntry { binding, resource_index: binding * count, count };
        let entries: SmallVec<[_; 8]> = (0..bindings as u32).map(entry).collect();
        let descriptor = hal::BindGroupDescriptor {
            label: None,
            layout,
            buffers: &buffers,
            entries: &entries,
            samplers: &[],
            textures: &[],
            acceleration_structures: &[],
            external_textures: &[],
        };
        // SAFETY: the caller's.
        let group = unsafe { device.raw.create_bind_group(&descriptor) };
        Ok(Self { raw: Some(group.map_err(|cause| device.failure(cause, "bind operands"))?), device })
    }

    fn raw(&self) -> &raw::BindGroup {
        self.raw.as_ref().expect("a group is whole until it is dropped")
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: its owners keep a group until the commands that use it have ended.
        self.raw.take().into_iter().for_each(|group| unsafe { self.device.raw.destroy_bind_group(group) });
    }
}

/// It is begun, filled and submitted, and once that has ended can be begun again.
pub(crate) struct Commands {
    device: &'static Device,
    encoder: raw::CommandEncoder,
    submitted: Option<raw::CommandBuffer>,
    in_pass: bool,
    arena: Option<(Group, Allocation)>,
    arena_used: usize,
    /// Groups that this submission may be the last to use.
    pub retired: Vec<Group>,
    pub fate: Fate,
    /// Of the operands of its launches.
    pub bytes: usize,
    pub transfers: bool,
}

impl Commands {
    pub(crate) fn new(device: &'static Device) -> Result<Self> {
        let descriptor = hal::CommandEncoderDescriptor { label: None, queue: &device.queue };
        // SAFETY: the queue is the device's own.
        let encoder = unsafe { device.raw.create_command_encoder(&descriptor) };
        let encoder = encoder.map_err(|cause| device.failure(cause, "record work"))?;
        Ok(Self {
            device,
            encoder,
            submitted: None,
            in_pass: false,
            arena: None,
            arena_used: 0,
            retired: Vec::new(),
            fate: Fate::default(),
            bytes: 0,
            transfers: false,
        })
    }

    /// Starts recording.
    ///
    /// # Safety
    /// It must be new, or its submission must have ended. The other methods may be called only between
    /// this one and [`Commands::submit`].
    pub(crate) unsafe fn begin(&mut self) -> Result<()> {
        self.retired.clear();
        (self.arena_used, self.bytes, self.transfers) = (0, 0, false);
        self.fate = Fate::default();
        // SAFETY: nothing of the encoder is in use.
        unsafe {
            self.encoder.reset_all(self.submitted.take().into_iter());
            self.encoder.begin_encoding(None).map_err(|cause| self.device.failure(cause, "record work"))
        }
    }

    /// Makes `readers` wait for the commands so far, and see what those wrote.
    pub(crate) fn barrier(&mut self, readers: Readers) {
        // SAFETY: the encoder is recording.
        unsafe { native::barrier(&self.device.raw, &self.encoder, readers) }
    }

    pub(crate) fn has_room(&self, bytes: usize) -> bool {
        self.arena_used + bytes <= ARENA_BYTES
    }

    /// Copies `bytes`, for which there is room, into the arena, and gives their offset.
    fn stash(&mut self, bytes: &[u8]) -> Result<usize> {
        assert!(self.has_room(bytes.len()));
        let (device, offset) = (self.device, self.arena_used);
        let (_, arena) = match &mut self.arena {
            Some(arena) => arena,
            none => {
                let arena = Allocation::new(device, ARENA_BYTES + ARGUMENT_BYTES, Placement::Aperture)?;
                let range = [(&arena, 0..ARGUMENT_BYTES)].into_iter();
                // SAFETY: the range is that of the layout, and stays in the buffer at any offset in the arena.
                let group = unsafe { Group::new(device, device.group_layout(Holds::Arguments)?, 1, range) }?;
                none.insert((group, arena))
            }
        };
        let start = arena.host_address().expect("the arena is mapped");
        // SAFETY: there is room, and no command that is in flight reads the arena.
        unsafe { start.add(offset).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        let alignment = device.limits.min_uniform_buffer_offset_alignment.max(16) as usize;
        self.arena_used = (offset + bytes.len()).next_multiple_of(alignment);
        Ok(offset)
    }

    /// # Safety
    /// The operands and arguments must be those of the pipeline, and the operands outlive the submission.
    pub(crate) unsafe fn dispatch(
        &mut self,
        pipeline: &Pipeline,
        operands: &Group,
        arguments: &[u32],
        grid: [u32; 3],
    ) -> Result<()> {
        let offset =
            (!pipeline.immediate).then(|| self.stash(bytemuck::cast_slice(arguments))).transpose()?;
        self.enter_pass();
        let (encoder, layout) = (&mut self.encoder, &pipeline.layout);
        // SAFETY: the encoder is recording, and the rest is the caller's.
        unsafe {
            encoder.set_compute_pipeline(&pipeline.compute);
            encoder.set_bind_group(layout, 0, operands.raw(), &[]);
            match offset.zip(self.arena.as_ref()) {
                Some((offset, (group, _))) => {
                    encoder.set_bind_group(layout, 1, group.raw(), &[offset as u32])
                }
                None => encoder.set_immediates(layout, 0, arguments),
            }
            encoder.dispatch_workgroups(grid);
        }
        Ok(())
    }

    /// The encoder with no pass open, for one that wgpu knows nothing of. Only a new pass ends that of a copy.
    #[cfg(target_vendor = "apple")]
    pub(crate) fn between_passes(&mut self) -> &raw::CommandEncoder {
        self.enter_pass();
        self.leave_pass();
        &self.encoder
    }

    fn enter_pass(&mut self) {
        if !std::mem::replace(&mut self.in_pass, true) {
            let pass = hal::ComputePassDescriptor { label: None, timestamp_writes: None };
            // SAFETY: the encoder is recording, and no pass is open.
            unsafe { self.encoder.begin_compute_pass(&pass) };
        }
    }

    fn leave_pass(&mut self) {
        if std::mem::take(&mut self.in_pass) {
            // SAFETY: a pass is open.
            unsafe { self.encoder.end_compute_pass() };
        }
    }

    /// Copies `bytes`, rounded up to whole words, between two offsets from the starts of allocations.
    ///
    /// # Safety
    /// Both must hold those bytes, and outlive the submission.
    pub(crate) unsafe fn copy(&mut self, from: (&Allocation, usize), to: (&Allocation, usize), bytes: usize) {
        self.leave_pass();
        self.transfers = true;
        // SAFETY: the caller's, and the encoder is recording outside a pass.
        unsafe { copy(&mut self.encoder, from, to, bytes) }
    }

    /// Writes `bytes`, for which there is room, to the start of `to`.
    ///
    /// # Safety
    /// As for [`Commands::copy`].
    pub(crate) unsafe fn write(&mut self, bytes: &[u8], to: &Allocation) -> Result<()> {
        let offset = self.stash(bytes)?;
        self.leave_pass();
        self.transfers = true;
        let (_, arena) = self.arena.as_ref().expect("the bytes are in it");
        // SAFETY: as in `copy`.
        unsafe { copy(&mut self.encoder, (arena, offset), (to, 0), bytes.len()) };
        Ok(())
    }

    /// Hands the commands to the device. Once they have ended, the CPU sees what they wrote.
    ///
    /// # Safety
    /// `self` must not be dropped while they run.
    pub(crate) unsafe fn submit(&mut self) -> Result<u64> {
        self.leave_pass();
        self.barrier(Readers::Host);
        let device = self.device;
        let submission = Submission {
            watch: Watch::new(&self.encoder),
            fate: self.fate.clone(),
            transfers: self.transfers,
        };
        // SAFETY: the encoder is recording, and the commands stay in `self`.
        unsafe {
            let commands = self.encoder.end_encoding();
            let commands =
                commands.map_err(|cause| device.lose(format_args!("it refused work ({cause})")))?;
            device.submit(self.submitted.insert(commands), submission)
        }
    }
}

/// # Safety
/// As for [`Commands::copy`], with an encoder that is recording outside a pass.
unsafe fn copy(
    encoder: &mut raw::CommandEncoder,
    (from, source): (&Allocation, usize),
    (to, target): (&Allocation, usize),
    bytes: usize,
) {
    let (src_offset, dst_offset) = ((from.start + source) as u64, (to.start + target) as u64);
    let size = NonZeroU64::new(bytes.next_multiple_of(4) as u64);
    let region = size.map(|size| hal::BufferCopy { src_offset, dst_offset, size });
    if region.is_some() {
        // SAFETY: the caller's.
        unsafe { encoder.copy_buffer_to_buffer(&from.buffer, &to.buffer, region.into_iter()) }
    }
}
