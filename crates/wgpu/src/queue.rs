//! Collects a stream's dispatches, and submits them together at its next fence.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use unipool_codegen::{Window, schedule};
use unipool_ir::{Fused, Kernel, Result, error};
use unipool_runtime::{Fence, Launch, Memory, Operand, Queue, Scratch, Verdict};

use crate::backend::TRANSFER;
use crate::device::{Device, Pipeline};
use crate::memory::Allocation;
use crate::{routines, wgsl};

/// The room for the arguments of one submission's dispatches.
const ARGUMENT_BYTES: usize = 1 << 17;

struct Recorded {
    pipeline: Arc<Pipeline>,
    bindings: wgpu::BindGroup,
    grid: [u32; 3],
}

pub(crate) struct Recorder {
    pub device: Arc<Device>,
    dispatches: Vec<Recorded>,
    arguments: Vec<u8>,
    argument_buffer: wgpu::Buffer,
    /// The shared buffers that the dispatches use.
    shared: Vec<wgpu::Buffer>,
}

/// Submits the commands, after which the CPU sees what they wrote to the `shared` buffers.
pub(crate) fn submit<'a>(
    device: &Device,
    mut encoder: wgpu::CommandEncoder,
    shared: impl IntoIterator<Item = &'a wgpu::Buffer>,
) -> Result<wgpu::SubmissionIndex> {
    let to_host = |buffer| wgpu::BufferTransition { buffer, state: wgpu::BufferUses::MAP_READ };
    encoder.transition_resources(shared.into_iter().map(to_host), std::iter::empty());
    device.queue.submit([encoder.finish()]).ok_or_else(|| error!(Runtime, "[wgpu] The device refused work."))
}

impl Recorder {
    pub(crate) fn new(device: Arc<Device>) -> Result<Self> {
        let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size: ARGUMENT_BYTES as u64,
            usage,
            mapped_at_creation: false,
        };
        let argument_buffer = device.checked(|| device.raw.create_buffer(&descriptor))?;
        Ok(Self {
            device,
            dispatches: Vec::new(),
            arguments: Vec::new(),
            argument_buffer,
            shared: Vec::new(),
        })
    }

    pub(crate) fn fused(
        &mut self,
        fused: &Fused,
        inputs: &[Operand],
        outputs: &[Operand],
        scratch: &dyn Scratch,
    ) -> Result<()> {
        let device = self.device.clone();
        schedule(fused, inputs, outputs, &device.machine, scratch, &mut |dispatch| {
            let variant = &dispatch.variant;
            let compile =
                || device.compile(&wgsl::generated(variant, device.software), dispatch.windows.len());
            let pipeline = device.generated.get(variant, compile)?;
            let mut words = vec![0];
            variant.arguments(|argument| words.push(dispatch.argument(argument) as u32));
            words.extend(
                dispatch
                    .constants()
                    .iter()
                    .flat_map(|value| [value.bits() as u32, (value.bits() >> 32) as u32]),
            );
            self.record(pipeline, &words, &dispatch.windows, dispatch.groups, dispatch.parts)
        })
    }

    /// Adds a dispatch of `groups` by `parts` workgroups. A few more groups than that may run.
    pub(crate) fn record(
        &mut self,
        pipeline: Arc<Pipeline>,
        words: &[u32],
        windows: &[Window],
        groups: usize,
        parts: usize,
    ) -> Result<()> {
        let bytes = size_of_val(words).next_multiple_of(16);
        if self.arguments.len() + bytes > ARGUMENT_BYTES {
            self.flush()?;
        }
        let (device, start) = (&self.device, self.arguments.len());
        self.arguments.extend_from_slice(bytemuck::cast_slice(words));
        let alignment = device.limits.min_uniform_buffer_offset_alignment as usize;
        self.arguments.resize((start + bytes).next_multiple_of(alignment), 0);

        let operands =
            windows.iter().map(|window| (&Allocation::of(window.memory).buffer, window.bytes.clone()));
        let entries: Vec<_> =
            ([(&self.argument_buffer, start..start + bytes)].into_iter().chain(operands).zip(0..))
                .map(|((buffer, bytes), binding)| {
                    let (offset, size) =
                        (bytes.start as u64, NonZeroU64::new(bytes.len().next_multiple_of(4) as u64));
                    wgpu::BindGroupEntry {
                        binding,
                        resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }),
                    }
                })
                .collect();
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let bindings = device.checked(|| device.raw.create_bind_group(&descriptor))?;

        let shared = windows.iter().filter(|window| window.memory.host_address().is_some());
        self.shared.extend(shared.map(|window| Allocation::of(window.memory).buffer.clone()));
        let layers = groups.div_ceil(device.limits.max_compute_workgroups_per_dimension as usize);
        let grid = [groups.div_ceil(layers), parts, layers].map(|count| count as u32);
        self.dispatches.push(Recorded { pipeline, bindings, grid });
        Ok(())
    }

    fn flush(&mut self) -> Result<wgpu::SubmissionIndex> {
        let device = &self.device;
        self.shared.sort_unstable();
        self.shared.dedup();
        let submission = device.checked(|| {
            let mut encoder = device.raw.create_command_encoder(&Default::default());
            if !self.dispatches.is_empty() {
                device.queue.write_buffer(&self.argument_buffer, 0, &self.arguments);
                let mut pass = encoder.begin_compute_pass(&Default::default());
                for Recorded { pipeline, bindings, grid: [x, y, z] } in &self.dispatches {
                    pass.set_pipeline(&pipeline.compute);
                    pass.set_bind_group(0, bindings, &[]);
                    pass.dispatch_workgroups(*x, *y, *z);
                }
            }
            submit(device, encoder, &self.shared)
        });
        self.dispatches.clear();
        self.arguments.clear();
        self.shared.clear();
        submission?
    }
}

impl Queue for Recorder {
    fn upload(&mut self, from: &[u8], to: &dyn Memory) -> Result<()> {
        let to = Allocation::of(to);
        // wgpu writes buffers ahead of the next submission, which must not hold earlier work.
        let mut earlier = self.flush()?;
        for (index, piece) in from.chunks(TRANSFER).enumerate() {
            let (device, at) = (&self.device, to.start + index * TRANSFER);
            let (words, rest) = piece.split_at(piece.len() / 4 * 4);
            let mut last = [0; 4];
            last[..rest.len()].copy_from_slice(rest);
            device.checked(|| {
                device.queue.write_buffer(&to.buffer, at as u64, words);
                device.queue.write_buffer(
                    &to.buffer,
                    (at + words.len()) as u64,
                    &last[..rest.len().next_multiple_of(4)],
                );
            })?;
            // Each piece has staging memory of its own until it has arrived.
            if piece.len() == TRANSFER {
                device.wait(&earlier, None)?;
                earlier = self.flush()?;
            }
        }
        Ok(())
    }

    unsafe fn launch(&mut self, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<Option<Verdict>> {
        match launch.kernel {
            Kernel::Fused(fused) => self.fused(fused, launch.inputs, launch.outputs, scratch).map(|()| None),
            Kernel::Routine(routine) => {
                routines::launch(self, routine, launch.inputs, &launch.outputs[0], scratch)
            }
        }
    }

    fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(Submitted { submission: self.flush()?, device: self.device.clone() }))
    }
}

struct Submitted {
    submission: wgpu::SubmissionIndex,
    device: Arc<Device>,
}

impl Fence for Submitted {
    fn wait(&self, timeout: Duration) -> Result<bool> {
        self.device.wait(&self.submission, Some(timeout))
    }
}
