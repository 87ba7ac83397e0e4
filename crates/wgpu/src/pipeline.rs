//! Compiles shaders, and keeps them.

use std::borrow::Cow;
use std::num::{NonZeroU32, NonZeroU64};

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use unipool_codegen::KernelCache;
use unipool_ir::{Result, error};
use unipool_runtime::count_compilation;
use wgpu_hal::{self as hal, Device as _, PipelineError, ShaderError};
use wgpu_types::{BindGroupLayoutEntry, BindingType, BufferBindingType, ShaderRuntimeChecks, ShaderStages};

use crate::device::Device;
use crate::generated::Generated;
use crate::matrices::Matrices;
use crate::native::{self, raw};
use crate::operand::Binding;
use crate::profile::Profile;
use crate::routines::Shader;

/// The most bytes of arguments: those of a kernel with as many operands and axes as there can be.
pub(crate) const ARGUMENT_BYTES: usize = 1 << 14;

/// All that the text of a shader depends on, besides the device.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Generated(Generated),
    Written(Shader),
}

impl Source {
    pub(crate) fn bindings(&self) -> &[Binding] {
        match self {
            Self::Generated(shader) => &shader.bindings,
            Self::Written(shader) => shader.bindings(),
        }
    }

    /// The cooperative matrices that it multiplies.
    pub(crate) fn matrices(&self) -> Option<Matrices> {
        match self {
            Self::Generated(..) => None,
            Self::Written(shader) => shader.matrices(),
        }
    }

    pub(crate) fn text(&self, profile: &Profile) -> String {
        match self {
            Self::Generated(shader) => crate::text::generated(shader, profile),
            Self::Written(shader) => shader.text(profile),
        }
    }
}

/// A compiled shader. Its operands are bind group 0, and its arguments immediate or else group 1.
pub(crate) struct Pipeline {
    pub compute: raw::ComputePipeline,
    pub layout: raw::PipelineLayout,
    pub operands: &'static raw::BindGroupLayout,
    /// The length of its binding arrays, or one if it has none.
    pub members: usize,
    pub immediate: bool,
}

/// What is in a bind group.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Holds {
    Operands { bindings: usize, members: usize },
    Arguments,
}

/// None of these is ever freed.
#[derive(Default)]
pub(crate) struct Pipelines {
    pub compiled: KernelCache<Source, &'static Pipeline>,
    layouts: KernelCache<Holds, &'static raw::BindGroupLayout>,
}

impl Device {
    pub(crate) fn group_layout(&self, holds: Holds) -> Result<&'static raw::BindGroupLayout> {
        let storage = BindingType::Buffer {
            ty: BufferBindingType::Storage { read_only: false },
            has_dynamic_offset: false,
            min_binding_size: None,
        };
        let uniform = BindingType::Buffer {
            ty: BufferBindingType::Uniform,
            has_dynamic_offset: true,
            min_binding_size: NonZeroU64::new(ARGUMENT_BYTES as u64),
        };
        let (ty, bindings, members) = match holds {
            Holds::Operands { bindings, members } => (storage, bindings, members),
            Holds::Arguments => (uniform, 1, 1),
        };
        self.pipelines.layouts.get(&holds, || {
            let count = NonZeroU32::new(members as u32).filter(|_| members > 1);
            let entry =
                |binding| BindGroupLayoutEntry { binding, visibility: ShaderStages::COMPUTE, ty, count };
            let entries: Vec<_> = (0..bindings as u32).map(entry).collect();
            let flags = hal::BindGroupLayoutFlags::empty();
            let descriptor = hal::BindGroupLayoutDescriptor { label: None, flags, entries: &entries };
            // SAFETY: the entries are in order, and within the device's limits.
            let layout = unsafe { self.raw.create_bind_group_layout(&descriptor) };
            Ok(&*Box::leak(Box::new(layout.map_err(|cause| self.failure(cause, "describe operands"))?)))
        })
    }

    /// The pipeline of `source`, which is compiled if this is its first use.
    pub(crate) fn pipeline(&self, source: &Source) -> Result<&'static Pipeline> {
        self.pipelines.compiled.get(source, || {
            #[cfg(feature = "check-msl")]
            crate::text::check_metal(source)?;
            Ok(&*Box::leak(Box::new(self.compile(&source.text(&self.profile), source.matrices())?)))
        })
    }

    pub(crate) fn compile(&self, text: &str, matrices: Option<Matrices>) -> Result<Pipeline> {
        const WHAT: &str = "compile a shader";
        count_compilation();
        let (module, info) = validate(text)?;
        let Needs { bindings, members, immediate_bytes } = Needs::of(&module);
        let operands = self.group_layout(Holds::Operands { bindings, members })?;
        let immediate = immediate_bytes > 0;
        let groups = [Some(operands), Some(self.group_layout(Holds::Arguments)?)];
        let layout = hal::PipelineLayoutDescriptor {
            label: None,
            flags: hal::PipelineLayoutFlags::empty(),
            bind_group_layouts: &groups[..if immediate { 1 } else { 2 }],
            immediate_size: immediate_bytes as u32,
        };
        let runtime_checks =
            ShaderRuntimeChecks { force_loop_bounding: false, ..ShaderRuntimeChecks::checked() };
        let shader = hal::NagaShader { module: Cow::Owned(module), info, debug_source: None };
        let rejected = |cause: String| error!(Runtime, "[wgpu] A shader failed to compile: {cause}");
        // SAFETY: the module is valid, and the layout is made from its own bindings. Every loop in our
        // shaders ends, and every access to a buffer is checked. A pipeline does not need its module.
        unsafe {
            let descriptor = hal::ShaderModuleDescriptor { label: None, runtime_checks };
            let module = native::shader_module(&self.raw, &descriptor, shader, matrices);
            let module = module.map_err(|cause| match cause {
                ShaderError::Device(cause) => self.failure(cause, WHAT),
                ShaderError::Compilation(cause) => rejected(cause),
            })?;
            let built =
                self.raw.create_pipeline_layout(&layout).map_err(PipelineError::Device).and_then(|layout| {
                    let stage = hal::ProgrammableStage {
                        module: &module,
                        entry_point: "main",
                        constants: &Default::default(),
                        zero_initialize_workgroup_memory: false,
                    };
                    let descriptor =
                        hal::ComputePipelineDescriptor { label: None, layout: &layout, stage, cache: None };
                    match self.raw.create_compute_pipeline(&descriptor) {
                        Ok(compute) => Ok(Pipeline { compute, layout, operands, members, immediate }),
                        Err(cause) => {
                            self.raw.destroy_pipeline_layout(layout);
                            Err(cause)
                        }
                    }
                });
            self.raw.destroy_shader_module(module);
            built.map_err(|cause| match cause {
                PipelineError::Device(cause) => self.failure(cause, WHAT),
                cause => rejected(cause.to_string()),
            })
        }
    }
}

/// What a shader takes of a device.
pub(crate) struct Needs {
    pub bindings: usize,
    /// The buffers of each.
    pub members: usize,
    pub immediate_bytes: usize,
}

impl Needs {
    pub(crate) fn of(module: &naga::Module) -> Self {
        let mut needs = Self { bindings: 0, members: 1, immediate_bytes: 0 };
        for (_, variable) in module.global_variables.iter() {
            let kind = &module.types[variable.ty].inner;
            if let naga::TypeInner::BindingArray { size: naga::ArraySize::Constant(length), .. } = kind {
                needs.members = length.get() as usize;
            }
            let bytes = || kind.size(module.to_ctx()) as usize;
            match variable.space {
                naga::AddressSpace::Storage { .. } => needs.bindings += 1,
                naga::AddressSpace::Immediate => needs.immediate_bytes += bytes(),
                _ => {}
            }
        }
        needs
    }
}

/// The workgroup memory that a shader uses.
#[cfg(any(test, feature = "check-msl"))]
pub(crate) fn workgroup_bytes(module: &naga::Module, info: &ModuleInfo) -> usize {
    let used =
        module.global_variables.iter().filter(|&(handle, _)| !info.get_entry_point(0)[handle].is_empty());
    let shared = used.filter(|(_, variable)| variable.space == naga::AddressSpace::WorkGroup);
    shared
        .map(|(_, variable)| {
            module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16) as usize
        })
        .sum()
}

/// Parses and checks a shader, for a device that has every feature.
pub(crate) fn validate(text: &str) -> Result<(naga::Module, ModuleInfo)> {
    let invalid = |report: String| error!(Runtime, "[wgpu] A shader failed to compile: {report}");
    let module = naga::front::wgsl::parse_str(text).map_err(|fault| invalid(fault.emit_to_string(text)))?;
    // That analysis cannot tell that the threads of a subgroup take a branch together.
    let flags = ValidationFlags::all() - ValidationFlags::CONTROL_FLOW_UNIFORMITY;
    let info = Validator::new(flags, Capabilities::all()).validate(&module);
    let info = info.map_err(|fault| invalid(fault.emit_to_string(text)))?;
    Ok((module, info))
}
