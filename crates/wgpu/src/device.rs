//! The open device: how it is chosen, what it can do, and its compiled shaders.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use unipool_codegen::{KernelCache, Machine, Variant, WORKGROUP};
use unipool_ir::{Dtype, Result, error};
use unipool_runtime::{GpuInfo, Limits, count_compilation};
use wgpu::{DeviceType, Features, naga};

use crate::memory::Allocation;
use crate::native;
use crate::routines::Shader;

/// A compiled shader, with the layout of its arguments and operands.
pub(crate) struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub(crate) struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    pub info: GpuInfo,
    pub limits: wgpu::Limits,
    pub machine: Machine,
    /// Whether the CPU stands in for a GPU. Its shaders leave their loops after 65,535 turns in all.
    pub software: bool,
    pub generated: KernelCache<Variant, Arc<Pipeline>>,
    pub routines: KernelCache<Shader, Arc<Pipeline>>,
    /// Shared memory for the reports of index checks, not in use.
    pub reports: Mutex<Vec<Allocation>>,
    features: Features,
    lost: Arc<OnceLock<String>>,
}

impl Device {
    pub(crate) fn open(allow_software: bool) -> Result<Self> {
        let adapter = choose_adapter(allow_software)?;
        let (about, limits) = (adapter.get_info(), adapter.limits());
        let features = adapter.features() & (Features::SHADER_INT64 | Features::SHADER_F64);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits.clone(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (raw, queue) = native::open(&adapter, &descriptor)
            .map_err(|cause| error!(Runtime, "[wgpu] Could not open {}: {cause}", about.name))?;
        let lost = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        raw.set_device_lost_callback(move |_, cause| _ = on_loss.set(cause));
        raw.on_uncaptured_error(Arc::new(move |cause: wgpu::Error| _ = on_error.set(cause.to_string())));

        let software = about.device_type == DeviceType::Cpu;
        let machine = Machine {
            resident: if software { 1 << 10 } else { 1 << 16 },
            threads: WORKGROUP,
            unroll: if software { 1 } else { 4 },
            window: Some(limits.max_storage_buffer_binding_size.min(1 << 30) as usize),
            alignment: limits.min_storage_buffer_offset_alignment.max(16) as usize,
            address: |memory| Allocation::of(memory).start,
        };
        let info = GpuInfo {
            name: about.name,
            api: native::API,
            architecture: if about.driver.is_empty() { native::API.to_owned() } else { about.driver },
            unified: about.device_type != DeviceType::DiscreteGpu,
            memory: native::memory(&raw),
            // Split reductions bind their totals too.
            limits: Limits { operands: bindings(&limits) / 2, instructions: 96 },
        };
        let (generated, routines, reports) = Default::default();
        Ok(Self { raw, queue, info, limits, machine, software, generated, routines, reports, features, lost })
    }

    /// The most operands of one shader.
    pub(crate) fn bindings(&self) -> usize {
        bindings(&self.limits)
    }

    /// Whether shaders can compute with `dtype`.
    pub(crate) fn has(&self, dtype: Dtype) -> bool {
        match dtype {
            Dtype::I64 | Dtype::U64 => self.features.contains(Features::SHADER_INT64),
            Dtype::F64 => self.features.contains(Features::SHADER_INT64 | Features::SHADER_F64),
            _ => true,
        }
    }

    /// Runs calls into wgpu, and returns what they would have reported by panicking.
    pub(crate) fn checked<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [OutOfMemory, Validation, Internal].map(|filter| self.raw.push_error_scope(filter));
        let value = catch_unwind(AssertUnwindSafe(action));
        let failures: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        match (self.lost.get(), failures.last(), value) {
            (Some(cause), ..) => Err(error!(Runtime, "[wgpu] The device is lost: {cause}")),
            (_, Some(wgpu::Error::OutOfMemory { .. }), _) => Err(error!(Memory, "[wgpu] Out of GPU memory.")),
            (_, Some(failure), _) => Err(error!(Runtime, "[wgpu] {failure}")),
            (.., value) => value.map_err(|_| error!(Runtime, "[wgpu] The driver failed.")),
        }
    }

    /// Whether a submission has ended, waiting up to `timeout` for that.
    pub(crate) fn wait(&self, submission: &wgpu::SubmissionIndex, timeout: Option<Duration>) -> Result<bool> {
        let poll = wgpu::PollType::Wait { submission_index: Some(submission.clone()), timeout };
        match self.checked(|| self.raw.poll(poll))? {
            Ok(_) => Ok(true),
            Err(wgpu::PollError::Timeout) => Ok(false),
            Err(failure) => Err(error!(Runtime, "[wgpu] {failure}")),
        }
    }

    /// Compiles a shader that takes arguments and then `operands` buffers.
    pub(crate) fn compile(&self, source: &str, operands: usize) -> Result<Arc<Pipeline>> {
        use wgpu::BufferBindingType::{Storage, Uniform};
        count_compilation();
        let entry = |binding| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: if binding == 0 { Uniform } else { Storage { read_only: false } },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..=operands as u32).map(entry).collect();
        let compiled = self.checked(|| {
            let descriptor =
                wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
            let checks = wgpu::ShaderRuntimeChecks {
                force_loop_bounding: false,
                ..wgpu::ShaderRuntimeChecks::checked()
            };
            // SAFETY: every loop in our shaders ends, and all other checks stay on.
            let module = unsafe { self.raw.create_shader_module_trusted(descriptor, checks) };
            let layout = self.raw.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            });
            let whole = wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            };
            let compute = self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&self.raw.create_pipeline_layout(&whole)),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            Arc::new(Pipeline { compute, layout })
        });
        // wgpu's own message does not say what is wrong with a shader.
        compiled.or_else(|failure| validate(source).and(Err(failure)))
    }
}

/// Parses and checks a shader, for a device that has every dtype.
pub(crate) fn validate(source: &str) -> Result<(naga::Module, naga::valid::ModuleInfo)> {
    let invalid = |report: String| error!(Runtime, "[wgpu] A shader is invalid: {report}");
    let module =
        naga::front::wgsl::parse_str(source).map_err(|fault| invalid(fault.emit_to_string(source)))?;
    let mut validator =
        naga::valid::Validator::new(naga::valid::ValidationFlags::all(), naga::valid::Capabilities::all());
    let info = validator.validate(&module).map_err(|fault| invalid(fault.emit_to_string(source)))?;
    Ok((module, info))
}

fn bindings(limits: &wgpu::Limits) -> usize {
    // Metal has 31 places for buffers, of which the arguments and the buffers' sizes take two.
    limits.max_storage_buffers_per_shader_stage.min(28) as usize
}

fn choose_adapter(allow_software: bool) -> Result<wgpu::Adapter> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN | wgpu::Backends::METAL,
        flags: wgpu::InstanceFlags::empty().with_env(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    let rank = |adapter: &wgpu::Adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    };
    let best = adapters.into_iter().min_by_key(rank);
    let best = best.ok_or_else(|| error!(Runtime, "[wgpu] Found no Metal or Vulkan device."))?;
    match best.get_info() {
        about if about.device_type == DeviceType::Cpu && !allow_software => Err(error!(
            Runtime,
            "[wgpu] Found no Metal or Vulkan hardware, only the software device {}; UNIPOOL_GPU=wgpu admits it.",
            about.name
        )),
        _ => Ok(best),
    }
}
