//! Convolutions through cuDNN's graph interface, whose plan is kept for each problem.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::sync::Arc;

use unipool_codegen::KernelCache;
use unipool_ir::{Conv, ConvAxis, ConvRole, Dtype, Layout, Result, Shape};
use unipool_runtime::Operand;

use super::{Owned, accepted};
use crate::driver::Handle;
use crate::launcher::Launcher;
use crate::library::functions;
use crate::memory::{Allocation, address};

functions! {
    struct Cudnn in ["libcudnn.so.9"], after ["libcublasLt.so", "libnvrtc.so"];
    fn cudnnCreate(*mut Handle) -> i32;
    fn cudnnDestroy(Handle) -> i32;
    fn cudnnSetStream(Handle, Handle) -> i32;
    fn cudnnBackendCreateDescriptor(i32, *mut Handle) -> i32;
    fn cudnnBackendDestroyDescriptor(Handle) -> i32;
    fn cudnnBackendSetAttribute(Handle, i32, i32, i64, *const c_void) -> i32;
    fn cudnnBackendGetAttribute(Handle, i32, i32, i64, *mut i64, *mut c_void) -> i32;
    fn cudnnBackendFinalize(Handle) -> i32;
    fn cudnnBackendExecute(Handle, Handle, Handle) -> i32;
}

/// `cudnnBackendDescriptorType_t`.
mod kind {
    pub(super) const CONVOLUTION: i32 = 1;
    pub(super) const ENGINE: i32 = 2;
    pub(super) const CONFIGURATION: i32 = 3;
    pub(super) const HEURISTICS: i32 = 4;
    pub(super) const PLAN: i32 = 5;
    pub(super) const FORWARD: i32 = 10;
    pub(super) const FOR_WEIGHT: i32 = 11;
    pub(super) const FOR_INPUT: i32 = 12;
    pub(super) const GRAPH: i32 = 15;
    pub(super) const ADDRESSES: i32 = 16;
    pub(super) const TENSOR: i32 = 17;
}

/// `cudnnBackendAttributeName_t`.
mod name {
    pub(super) const SUM_TYPE: i32 = 100;
    pub(super) const MODE: i32 = 101;
    pub(super) const DILATIONS: i32 = 102;
    pub(super) const STEPS: i32 = 103;
    pub(super) const PADDING_AFTER: i32 = 104;
    pub(super) const PADDING_BEFORE: i32 = 105;
    pub(super) const SPATIAL_AXES: i32 = 106;
    pub(super) const HEURISTIC_MODE: i32 = 200;
    pub(super) const HEURISTIC_GRAPH: i32 = 201;
    pub(super) const SUGGESTIONS: i32 = 202;
    pub(super) const ENGINE: i32 = 300;
    pub(super) const PLAN_HANDLE: i32 = 400;
    pub(super) const CONFIGURATION: i32 = 401;
    pub(super) const WORKSPACE_SIZE: i32 = 402;
    pub(super) const GRAPH_HANDLE: i32 = 800;
    pub(super) const OPERATIONS: i32 = 801;
    pub(super) const ALIGNMENT: i32 = 900;
    pub(super) const ELEMENT_TYPE: i32 = 901;
    pub(super) const LENGTHS: i32 = 902;
    pub(super) const STRIDES: i32 = 903;
    pub(super) const NUMBER: i32 = 906;
    pub(super) const NUMBERS: i32 = 1000;
    pub(super) const ADDRESSES: i32 = 1001;
    pub(super) const WORKSPACE: i32 = 1003;
    pub(super) const NUMERICAL_NOTES: i32 = 1303;
}

/// `cudnnBackendAttributeType_t`.
mod of {
    pub(super) const HANDLE: i32 = 0;
    pub(super) const DATA_TYPE: i32 = 1;
    pub(super) const INT64: i32 = 3;
    pub(super) const FLOAT: i32 = 4;
    pub(super) const DOUBLE: i32 = 5;
    pub(super) const POINTER: i32 = 6;
    pub(super) const CONVOLUTION_MODE: i32 = 7;
    pub(super) const HEURISTIC_MODE: i32 = 8;
    pub(super) const NUMERICAL_NOTE: i32 = 11;
    pub(super) const DESCRIPTOR: i32 = 15;
}

const CROSS_CORRELATION: i32 = 1;
/// The quick heuristic, and then the engines that take nearly anything.
const HEURISTIC_MODES: [i32; 2] = [0, 2];
const USES_TENSOR_CORES: i32 = 0;
/// The notes on engines that lose digits or vary: narrower inputs or sums, FFT, atomics and Winograd.
const INEXACT: std::ops::RangeInclusive<i32> = 1..=8;
const MOST_WORKSPACE: usize = 2 << 30;

/// An attribute's number, its type, and its values.
struct Attribute<'a>(i32, i32, usize, &'a [u8]);

fn attribute<T: bytemuck::Pod>(name: i32, type_code: i32, values: &[T]) -> Attribute<'_> {
    Attribute(name, type_code, values.len(), bytemuck::cast_slice(values))
}

impl Cudnn {
    fn blank(&self, kind: i32) -> Option<Owned> {
        // SAFETY: the two functions belong together.
        unsafe {
            Owned::new(
                |made| (self.cudnnBackendCreateDescriptor)(kind, made),
                self.cudnnBackendDestroyDescriptor,
            )
        }
    }

    /// # Safety
    /// The values must have the size of their type, and descriptors among them must be alive.
    unsafe fn describe(&self, kind: i32, attributes: &[Attribute]) -> Option<Owned> {
        let made = self.blank(kind)?;
        // SAFETY: the caller's promise.
        unsafe {
            for &Attribute(name, type_code, count, bytes) in attributes {
                accepted((self.cudnnBackendSetAttribute)(
                    made.handle,
                    name,
                    type_code,
                    count as i64,
                    bytes.as_ptr().cast(),
                ))?;
            }
            accepted((self.cudnnBackendFinalize)(made.handle)).map(|()| made)
        }
    }

    /// Fills the start of `values`, and says how many there were.
    ///
    /// # Safety
    /// They must have the size of their type, and descriptors must be blank ones of the right kind.
    unsafe fn read<T>(&self, from: &Owned, name: i32, type_code: i32, values: &mut [T]) -> Option<usize> {
        let (mut count, room) = (0, values.len() as i64);
        // SAFETY: the caller's promise.
        let status = unsafe {
            (self.cudnnBackendGetAttribute)(
                from.handle,
                name,
                type_code,
                room,
                &mut count,
                values.as_mut_ptr().cast(),
            )
        };
        accepted(status).map(|()| count.min(room) as usize)
    }
}

/// With the shapes of input, weight and output.
type Problem = (Conv, Dtype, [Shape; 3]);

struct Plan {
    plan: Owned,
    workspace: usize,
}

pub(super) struct State {
    // Plans go before their handle.
    plans: KernelCache<Problem, Option<Arc<Plan>>>,
    handle: OnceCell<Option<Owned>>,
}

impl Default for State {
    fn default() -> Self {
        Self { handle: OnceCell::new(), plans: KernelCache::bounded(1024) }
    }
}

pub(super) fn is_available() -> bool {
    Cudnn::get().is_ok()
}

/// Runs a convolution with symmetric padding on input, weight and output, or returns false if cuDNN
/// is missing or will not.
pub(super) fn convolve(on: Launcher, conv: &Conv, parts: [&Operand; 3]) -> Result<bool> {
    let (state, dtype) = (&on.vendors.cudnn, parts[0].dtype);
    let fits = |part: &&Operand| address(part).is_multiple_of(16) && part.layout.size() < 1 << 31;
    let Some(cudnn) = Cudnn::get().ok().filter(|_| parts.iter().all(fits)) else { return Ok(false) };
    let stream = on.stream();
    // SAFETY: the first two functions belong together, and the stream outlives the handle.
    let create = || unsafe {
        let handle = Owned::new(|handle| (cudnn.cudnnCreate)(handle), cudnn.cudnnDestroy)?;
        accepted((cudnn.cudnnSetStream)(handle.handle, stream)).map(|()| handle)
    };
    let Some(handle) = state.handle.get_or_init(create) else { return Ok(false) };
    let problem = (conv.clone(), dtype, parts.map(|part| part.layout.shape.clone()));
    let Some(plan) = state.plans.get(&problem, || Ok(plan(cudnn, handle, &problem).map(Arc::new)))? else {
        return Ok(false);
    };
    let workspace = Allocation::of(on.scratch.allocate(plan.workspace.max(1))?).address;
    // SAFETY: the plan describes these operands by these numbers, and the workspace is as large as it asked.
    unsafe {
        let addresses = cudnn.describe(
            kind::ADDRESSES,
            &[
                attribute(name::NUMBERS, of::INT64, &[0i64, 1, 2]),
                attribute(name::ADDRESSES, of::POINTER, &parts.map(address)),
                attribute(name::WORKSPACE, of::POINTER, &[workspace]),
            ],
        );
        Ok(addresses.is_some_and(|given| {
            (cudnn.cudnnBackendExecute)(handle.handle, plan.plan.handle, given.handle) == 0
        }))
    }
}

/// The graph of the one operation, after the descriptors that it is made of.
fn graph(cudnn: &Cudnn, handle: &Owned, (conv, dtype, shapes): &Problem) -> Option<Vec<Owned>> {
    // The values of `cudnnDataType_t` for the elements and for the sums.
    let (element, sums) = match dtype {
        Dtype::F32 => (0, 0),
        Dtype::F64 => (1, 1),
        Dtype::F16 => (2, 0),
        _ => (9, 0),
    };
    // cuDNN wants two spatial axes at least, and names the channels second however they are stored.
    let extra = usize::from(conv.axes.len() == 1);
    let each = |filler: usize, number: fn(&ConvAxis) -> usize| -> Vec<usize> {
        std::iter::repeat_n(filler, extra).chain(conv.axes.iter().map(number)).collect()
    };
    let (padding, rank) = (each(0, |axis| axis.padding), conv.axes.len() + extra + 2);
    let mut made = Vec::new();
    // SAFETY: each attribute has its documented type, and `made` keeps the descriptors.
    unsafe {
        for (number, shape) in shapes.iter().enumerate() {
            let stored = Layout::contiguous(&[&shape[..1], &[1][..extra], &shape[1..]].concat());
            let Layout { shape, strides, .. } = stored.pick([0, rank - 1].into_iter().chain(1..rank - 1));
            made.push(cudnn.describe(
                kind::TENSOR,
                &[
                    attribute(name::ALIGNMENT, of::INT64, &[16i64]),
                    attribute(name::ELEMENT_TYPE, of::DATA_TYPE, &[element]),
                    attribute(name::LENGTHS, of::INT64, &shape),
                    attribute(name::STRIDES, of::INT64, &strides),
                    attribute(name::NUMBER, of::INT64, &[number]),
                ],
            )?);
        }
        made.push(cudnn.describe(
            kind::CONVOLUTION,
            &[
                attribute(name::SPATIAL_AXES, of::INT64, &[rank - 2]),
                attribute(name::SUM_TYPE, of::DATA_TYPE, &[sums]),
                attribute(name::MODE, of::CONVOLUTION_MODE, &[CROSS_CORRELATION]),
                attribute(name::DILATIONS, of::INT64, &each(1, |axis| axis.dilation)),
                attribute(name::STEPS, of::INT64, &each(1, |axis| axis.stride)),
                attribute(name::PADDING_AFTER, of::INT64, &padding),
                attribute(name::PADDING_BEFORE, of::INT64, &padding),
            ],
        )?);
        // Each operation has six attributes, with numbers that follow each other.
        let (operation, first) = match conv.role {
            ConvRole::Output => (kind::FORWARD, 700),
            ConvRole::Input => (kind::FOR_INPUT, 706),
            ConvRole::Weight => (kind::FOR_WEIGHT, 712),
        };
        // The factors of the result and of what was there, and then form, weight, input and output.
        let factor = |name, wide: &'static [f64], narrow: &'static [f32]| match dtype {
            Dtype::F64 => attribute(name, of::DOUBLE, wide),
            _ => attribute(name, of::FLOAT, narrow),
        };
        let parts = [3, 1, 0, 2].map(|part| [made[part].handle]);
        let mut attributes: Vec<_> =
            (first + 2..).zip(&parts).map(|(name, part)| attribute(name, of::DESCRIPTOR, part)).collect();
        attributes.extend([factor(first, &[1.0], &[1.0]), factor(first + 1, &[0.0], &[0.0])]);
        made.push(cudnn.describe(operation, &attributes)?);
        made.push(cudnn.describe(
            kind::GRAPH,
            &[
                attribute(name::GRAPH_HANDLE, of::HANDLE, &[handle.handle]),
                attribute(name::OPERATIONS, of::DESCRIPTOR, &[made[4].handle]),
            ],
        )?);
    }
    Some(made)
}

/// The plan of the first engine that cuDNN suggests, and that sums products directly and in a fixed order.
fn plan(cudnn: &Cudnn, handle: &Owned, problem: &Problem) -> Option<Plan> {
    let (descriptors, (conv, dtype, _)) = (graph(cudnn, handle, problem)?, problem);
    let is_unfit = |note: &i32| {
        INEXACT.contains(note) || *note == USES_TENSOR_CORES && *dtype == Dtype::F32 && !conv.tf32
    };
    // SAFETY: each attribute has its documented type, and descriptors are read into blank ones.
    let try_out = |configuration: &Owned| unsafe {
        let (engine, mut notes, mut workspace) = (cudnn.blank(kind::ENGINE)?, [0; 32], [0usize]);
        cudnn.read(configuration, name::ENGINE, of::DESCRIPTOR, &mut [engine.handle])?;
        let count = cudnn.read(&engine, name::NUMERICAL_NOTES, of::NUMERICAL_NOTE, &mut notes)?;
        (!notes[..count].iter().any(is_unfit)).then_some(())?;
        let plan = cudnn.describe(
            kind::PLAN,
            &[
                attribute(name::PLAN_HANDLE, of::HANDLE, &[handle.handle]),
                attribute(name::CONFIGURATION, of::DESCRIPTOR, &[configuration.handle]),
            ],
        )?;
        cudnn.read(&plan, name::WORKSPACE_SIZE, of::INT64, &mut workspace)?;
        (workspace[0] <= MOST_WORKSPACE).then_some(Plan { plan, workspace: workspace[0] })
    };
    HEURISTIC_MODES.into_iter().find_map(|mode| {
        let configurations: Vec<Owned> =
            (0..32).map(|_| cudnn.blank(kind::CONFIGURATION)).collect::<Option<_>>()?;
        let mut handles: Vec<Handle> =
            configurations.iter().map(|configuration| configuration.handle).collect();
        // SAFETY: as above.
        let (_heuristics, count) = unsafe {
            let heuristics = cudnn.describe(
                kind::HEURISTICS,
                &[
                    attribute(name::HEURISTIC_GRAPH, of::DESCRIPTOR, &[descriptors.last()?.handle]),
                    attribute(name::HEURISTIC_MODE, of::HEURISTIC_MODE, &[mode]),
                ],
            )?;
            let count = cudnn.read(&heuristics, name::SUGGESTIONS, of::DESCRIPTOR, &mut handles)?;
            (heuristics, count)
        };
        configurations[..count].iter().find_map(try_out)
    })
}
