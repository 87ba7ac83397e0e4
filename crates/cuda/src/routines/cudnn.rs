//! Convolutions through cuDNN, whose choice of algorithm is remembered for each problem.

use std::cell::OnceCell;
use std::sync::Arc;

use unipool_codegen::KernelCache;
use unipool_ir::{Conv, ConvAxis, ConvRole, Dtype, Result, Shape};
use unipool_runtime::Operand;

use super::{Owned, accepted};
use crate::driver::{Address, Handle};
use crate::library::functions;
use crate::memory::{Allocation, address};
use crate::queue::Launcher;

functions! {
    struct Cudnn in ["libcudnn.so.9"], after ["libcublasLt.so", "libnvrtc.so"];
    fn cudnnCreate(*mut Handle) -> i32;
    fn cudnnDestroy(Handle) -> i32;
    fn cudnnSetStream(Handle, Handle) -> i32;
    fn cudnnCreateTensorDescriptor(*mut Handle) -> i32;
    fn cudnnDestroyTensorDescriptor(Handle) -> i32;
    fn cudnnSetTensorNdDescriptorEx(Handle, i32, i32, i32, *const i32) -> i32;
    fn cudnnCreateFilterDescriptor(*mut Handle) -> i32;
    fn cudnnDestroyFilterDescriptor(Handle) -> i32;
    fn cudnnSetFilterNdDescriptor(Handle, i32, i32, i32, *const i32) -> i32;
    fn cudnnCreateConvolutionDescriptor(*mut Handle) -> i32;
    fn cudnnDestroyConvolutionDescriptor(Handle) -> i32;
    fn cudnnSetConvolutionNdDescriptor(Handle, i32, *const i32, *const i32, *const i32, i32, i32) -> i32;
    fn cudnnSetConvolutionGroupCount(Handle, i32) -> i32;
    fn cudnnSetConvolutionMathType(Handle, i32) -> i32;
    fn cudnnGetConvolutionForwardAlgorithm_v7(Handle, Handle, Handle, Handle, Handle, i32, *mut i32, *mut Candidate) -> i32;
    fn cudnnGetConvolutionBackwardDataAlgorithm_v7(Handle, Handle, Handle, Handle, Handle, i32, *mut i32, *mut Candidate) -> i32;
    fn cudnnGetConvolutionBackwardFilterAlgorithm_v7(Handle, Handle, Handle, Handle, Handle, i32, *mut i32, *mut Candidate) -> i32;
    fn cudnnGetConvolutionForwardWorkspaceSize(Handle, Handle, Handle, Handle, Handle, i32, *mut usize) -> i32;
    fn cudnnGetConvolutionBackwardDataWorkspaceSize(Handle, Handle, Handle, Handle, Handle, i32, *mut usize) -> i32;
    fn cudnnGetConvolutionBackwardFilterWorkspaceSize(Handle, Handle, Handle, Handle, Handle, i32, *mut usize) -> i32;
    fn cudnnConvolutionForward(
        Handle, *const u64, Handle, Address, Handle, Address, Handle, i32, Address, usize, *const u64, Handle, Address,
    ) -> i32;
    fn cudnnConvolutionBackwardData(
        Handle, *const u64, Handle, Address, Handle, Address, Handle, i32, Address, usize, *const u64, Handle, Address,
    ) -> i32;
    fn cudnnConvolutionBackwardFilter(
        Handle, *const u64, Handle, Address, Handle, Address, Handle, i32, Address, usize, *const u64, Handle, Address,
    ) -> i32;
}

const CHANNELS_LAST: i32 = 1;
const CROSS_CORRELATION: i32 = 1;
const TENSOR_CORES: i32 = 1;
const NO_TENSOR_CORES: i32 = 3;
const MOST_WORKSPACE: usize = 2 << 30;

/// `cudnnConvolutionFwdAlgoPerf_t`, and its twins for the gradients.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Candidate {
    algorithm: i32,
    status: i32,
    time: f32,
    memory: usize,
    deterministic: i32,
    math: i32,
    reserved: [i32; 3],
}

/// With the shapes of input, weight and output.
type Problem = (Conv, Dtype, [Shape; 3]);

struct Plan {
    /// Of input, weight and output.
    arrays: [Owned; 3],
    convolution: Owned,
    algorithm: i32,
    workspace: usize,
}

pub(super) struct State {
    handle: OnceCell<Option<Owned>>,
    plans: KernelCache<Problem, Option<Arc<Plan>>>,
}

impl Default for State {
    fn default() -> Self {
        Self { handle: OnceCell::new(), plans: KernelCache::bounded(1024) }
    }
}

pub(super) fn is_available() -> bool {
    Cudnn::get().is_ok()
}

/// Which of input, weight and output are cuDNN's two sources and its result.
fn order(role: ConvRole) -> [usize; 3] {
    match role {
        ConvRole::Output => [0, 1, 2],
        ConvRole::Input => [1, 2, 0],
        ConvRole::Weight => [0, 2, 1],
    }
}

/// Runs a convolution with symmetric padding on input, weight and output, or returns false if cuDNN
/// is missing or will not.
pub(super) fn convolve(on: Launcher, conv: &Conv, parts: [&Operand; 3]) -> Result<bool> {
    let (state, dtype) = (&on.vendors.cudnn, parts[0].dtype);
    let fits = |part: &&Operand| address(part).is_multiple_of(16) && part.layout.size() < 1 << 31;
    let Some(cudnn) = Cudnn::get().ok().filter(|_| parts.iter().all(fits)) else { return Ok(false) };
    // SAFETY: the first two functions belong together, and the stream outlives the handle.
    let create = || unsafe {
        let handle = Owned::new(|handle| (cudnn.cudnnCreate)(handle), cudnn.cudnnDestroy)?;
        accepted((cudnn.cudnnSetStream)(handle.handle, on.stream.handle)).map(|()| handle)
    };
    let Some(handle) = state.handle.get_or_init(create) else { return Ok(false) };
    let problem = (conv.clone(), dtype, parts.map(|part| part.layout.shape.clone()));
    let Some(plan) = state.plans.get(&problem, || Ok(plan(cudnn, handle, &problem).map(Arc::new)))? else {
        return Ok(false);
    };

    let run = match conv.role {
        ConvRole::Output => cudnn.cudnnConvolutionForward,
        ConvRole::Input => cudnn.cudnnConvolutionBackwardData,
        ConvRole::Weight => cudnn.cudnnConvolutionBackwardFilter,
    };
    let workspace =
        if plan.workspace > 0 { Allocation::of(on.scratch.allocate(plan.workspace)?).address } else { 0 };
    let one = if dtype == Dtype::F64 { 1f64.to_bits() } else { 1f32.to_bits().into() };
    let [a, b, c] = order(conv.role).map(|part| (plan.arrays[part].handle, address(parts[part])));
    // SAFETY: the plan describes these operands, and the workspace is as large as it asked.
    let status = unsafe {
        run(
            handle.handle,
            &one,
            a.0,
            a.1,
            b.0,
            b.1,
            plan.convolution.handle,
            plan.algorithm,
            workspace,
            plan.workspace,
            &0,
            c.0,
            c.1,
        )
    };
    Ok(status == 0)
}

fn plan(cudnn: &Cudnn, handle: &Owned, (conv, dtype, shapes): &Problem) -> Option<Plan> {
    // The values of `cudnnDataType_t` for the elements and for the sums.
    let (element, sums) = match dtype {
        Dtype::F32 => (0, 0),
        Dtype::F64 => (1, 1),
        Dtype::F16 => (2, 0),
        _ => (9, 0),
    };
    // cuDNN wants two spatial axes at least, and names the channels second however they are stored.
    let extra = usize::from(conv.axes.len() == 1);
    let [x, w, y] = shapes.each_ref().map(|shape| {
        let (last, spatial) = (shape[shape.len() - 1], &shape[1..shape.len() - 1]);
        [&[shape[0], last], &[1][..extra], spatial]
            .concat()
            .into_iter()
            .map(|length| length as i32)
            .collect::<Vec<_>>()
    });
    let each = |filler: i32, number: fn(&ConvAxis) -> usize| -> Vec<i32> {
        std::iter::repeat_n(filler, extra).chain(conv.axes.iter().map(|axis| number(axis) as i32)).collect()
    };
    let (padding, stride, dilation) =
        (each(0, |axis| axis.padding), each(1, |axis| axis.stride), each(1, |axis| axis.dilation));
    let (rank, math) = (
        x.len() as i32,
        if dtype.is_half() || (*dtype == Dtype::F32 && conv.tf32) { TENSOR_CORES } else { NO_TENSOR_CORES },
    );
    // The algorithms that sum products directly; those by FFT and Winograd lose digits.
    let (suggest, measure, direct): (_, _, &[i32]) = match conv.role {
        ConvRole::Output => (
            cudnn.cudnnGetConvolutionForwardAlgorithm_v7,
            cudnn.cudnnGetConvolutionForwardWorkspaceSize,
            &[0, 1, 2],
        ),
        ConvRole::Input => (
            cudnn.cudnnGetConvolutionBackwardDataAlgorithm_v7,
            cudnn.cudnnGetConvolutionBackwardDataWorkspaceSize,
            &[0, 1],
        ),
        ConvRole::Weight => (
            cudnn.cudnnGetConvolutionBackwardFilterAlgorithm_v7,
            cudnn.cudnnGetConvolutionBackwardFilterWorkspaceSize,
            &[0, 1, 3],
        ),
    };
    // SAFETY: each object goes with its own functions, and each list has the length that is given.
    unsafe {
        let tensor = |lengths: &[i32]| {
            let made = Owned::new(
                |made| (cudnn.cudnnCreateTensorDescriptor)(made),
                cudnn.cudnnDestroyTensorDescriptor,
            )?;
            accepted((cudnn.cudnnSetTensorNdDescriptorEx)(
                made.handle,
                CHANNELS_LAST,
                element,
                rank,
                lengths.as_ptr(),
            ))
            .map(|()| made)
        };
        let filter =
            Owned::new(|made| (cudnn.cudnnCreateFilterDescriptor)(made), cudnn.cudnnDestroyFilterDescriptor)?;
        accepted((cudnn.cudnnSetFilterNdDescriptor)(
            filter.handle,
            element,
            CHANNELS_LAST,
            rank,
            w.as_ptr(),
        ))?;
        let arrays = [tensor(&x)?, filter, tensor(&y)?];
        let convolution = Owned::new(
            |made| (cudnn.cudnnCreateConvolutionDescriptor)(made),
            cudnn.cudnnDestroyConvolutionDescriptor,
        )?;
        let (form, [a, b, c]) = (convolution.handle, order(conv.role).map(|part| arrays[part].handle));
        accepted((cudnn.cudnnSetConvolutionNdDescriptor)(
            form,
            rank - 2,
            padding.as_ptr(),
            stride.as_ptr(),
            dilation.as_ptr(),
            CROSS_CORRELATION,
            sums,
        ))?;
        accepted((cudnn.cudnnSetConvolutionGroupCount)(form, conv.groups as i32))?;
        accepted((cudnn.cudnnSetConvolutionMathType)(form, math))?;

        let (mut candidates, mut found) = ([Candidate::default(); 16], 0);
        accepted(suggest(
            handle.handle,
            a,
            b,
            form,
            c,
            candidates.len() as i32,
            &mut found,
            candidates.as_mut_ptr(),
        ))?;
        let usable = |candidate: &&Candidate| {
            candidate.status == 0 && candidate.deterministic == 1 && direct.contains(&candidate.algorithm)
        };
        let (algorithm, workspace) =
            candidates[..found as usize].iter().filter(usable).find_map(|candidate| {
                let mut bytes = 0;
                accepted(measure(handle.handle, a, b, form, c, candidate.algorithm, &mut bytes))?;
                (bytes <= MOST_WORKSPACE).then_some((candidate.algorithm, bytes))
            })?;
        Some(Plan { arrays, convolution, algorithm, workspace })
    }
}
