//! Products of floats through cuBLASLt, whose choice of algorithm is remembered for each problem.
//!
//! It takes matrices by columns, so it is asked for the transposed product, with the sides swapped.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::sync::Arc;

use unipool_codegen::{KernelCache, Product};
use unipool_ir::{Dtype, Layout, MatrixOrder, Result, error};
use unipool_runtime::Operand;

use super::{Owned, accepted};
use crate::driver::{Address, Handle, for_this_machine};
use crate::launcher::Launcher;
use crate::library::functions;
use crate::memory::{Allocation, address};

functions! {
    struct Lt in for_this_machine(&["libcublasLt.so.13", "libcublasLt.so.12"]), after [];
    fn cublasLtCreate(*mut Handle) -> i32;
    fn cublasLtDestroy(Handle) -> i32;
    fn cublasLtMatmulDescCreate(*mut Handle, i32, i32) -> i32;
    fn cublasLtMatmulDescDestroy(Handle) -> i32;
    fn cublasLtMatmulDescSetAttribute(Handle, i32, *const c_void, usize) -> i32;
    fn cublasLtMatrixLayoutCreate(*mut Handle, i32, u64, u64, i64) -> i32;
    fn cublasLtMatrixLayoutDestroy(Handle) -> i32;
    fn cublasLtMatrixLayoutSetAttribute(Handle, i32, *const c_void, usize) -> i32;
    fn cublasLtMatmulPreferenceCreate(*mut Handle) -> i32;
    fn cublasLtMatmulPreferenceDestroy(Handle) -> i32;
    fn cublasLtMatmulPreferenceSetAttribute(Handle, i32, *const c_void, usize) -> i32;
    fn cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut Choice, *mut i32) -> i32;
    fn cublasLtMatmul(
        Handle, Handle, *const u64, Address, Handle, Address, Handle, *const u64, Address, Handle, Address, Handle,
        *const [u64; 8], Address, usize, Handle,
    ) -> i32;
}

const TRANSPOSE: [i32; 2] = [3, 4];
const BATCH_COUNT: i32 = 5;
const BATCH_STRIDE: i32 = 6;
const MAX_WORKSPACE: i32 = 1;
const REDUCTION_SCHEMES: i32 = 3;
const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
const MIN_ALIGNMENT: [i32; 4] = [5, 6, 7, 8];
const WORKSPACE: usize = 32 << 20;
/// More calls than this for the outer batch axes cost more than our own kernel loses.
const MOST_CALLS: usize = 256;

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Choice {
    algorithm: [u64; 8],
    workspace: usize,
    state: i32,
    waves: f32,
    reserved: [i32; 4],
}

/// One of the three matrices, in cuBLASLt's order and terms.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Matrix {
    /// Its rows and columns after any transposing.
    shape: [usize; 2],
    order: MatrixOrder,
    batch_stride: usize,
    alignment: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Problem {
    dtype: Dtype,
    tf32: bool,
    matrices: [Matrix; 3],
    batch: usize,
}

struct Plan {
    operation: Owned,
    layouts: [Owned; 3],
    choice: Choice,
}

pub(super) struct State {
    handle: OnceCell<Option<Owned>>,
    plans: KernelCache<Problem, Option<Arc<Plan>>>,
}

impl Default for State {
    fn default() -> Self {
        Self { handle: OnceCell::new(), plans: KernelCache::bounded(4096) }
    }
}

pub(super) fn is_available() -> bool {
    Lt::get().is_ok()
}

/// Runs the product, or returns false if cuBLASLt is missing or will not. The output may have gaps
/// between its rows.
pub(super) fn multiply(
    on: Launcher,
    tf32: bool,
    product: &Product,
    sides: [&Operand; 2],
    output: &Operand,
) -> Result<bool> {
    let Product { m, n, k, strides, ref batch } = *product;
    let (dtype, state) = (output.dtype, &on.vendors.cublas);
    let Some(lt) = dtype.is_inexact().then(Lt::get).and_then(Result::ok) else { return Ok(false) };
    // SAFETY: the two functions belong together.
    let create = || unsafe { Owned::new(|handle| (lt.cublasLtCreate)(handle), lt.cublasLtDestroy) };
    let Some(handle) = state.handle.get_or_init(create) else { return Ok(false) };

    let row_step = match (&output.layout.shape[..], &output.layout.strides[..]) {
        (&[.., rows, columns], &[.., step, _]) if [rows, columns] == [m, n] && m > 1 => step.max(n as isize),
        _ => n as isize,
    };
    // One call takes the longest batch axis; the others are looped over.
    let results =
        Layout::contiguous(&[&batch.shape[..], &[m * row_step as usize]].concat()).pick(0..batch.shape.len());
    let starts = [(sides[1], product.batch_of(1)), (sides[0], product.batch_of(0)), (output, results)];
    let longest = (0..batch.shape.len()).max_by_key(|&axis| batch.shape[axis]);
    let looped = starts
        .each_ref()
        .map(|(_, start)| start.pick((0..batch.shape.len()).filter(|&axis| Some(axis) != longest)));
    let matrix = |index: usize, shape: [usize; 2], strides: [isize; 2]| {
        let (operand, start) = &starts[index];
        let steps = looped[index].strides.iter().map(|&stride| (stride as usize * dtype.size()) as u64);
        Some(Matrix {
            shape: [shape[1], shape[0]],
            order: Layout { shape: shape[..].into(), strides: strides[..].into(), offset: 0 }
                .matrix_order()?,
            batch_stride: longest.map_or(0, |axis| start.strides[axis] as usize),
            alignment: 1 << steps.fold(address(operand) | 16, |bits, step| bits | step).trailing_zeros(),
        })
    };
    let (Some(a), Some(b), Some(c), ..=MOST_CALLS) = (
        matrix(0, [k, n], strides[1]),
        matrix(1, [m, k], strides[0]),
        matrix(2, [m, n], [row_step, 1]),
        looped[0].size(),
    ) else {
        return Ok(false);
    };
    let problem =
        Problem { dtype, tf32, matrices: [a, b, c], batch: longest.map_or(1, |axis| batch.shape[axis]) };
    let Some(plan) = state.plans.get(&problem, || Ok(plan(lt, handle, &problem).map(Arc::new)))? else {
        return Ok(false);
    };

    let (bytes, stream) = (plan.choice.workspace, on.stream());
    let workspace = if bytes > 0 { Allocation::of(on.scratch.allocate(bytes)?).address } else { 0 };
    // As a `complex64`, the bits of a single-precision one have a zero imaginary part.
    let one = if dtype == Dtype::F64 { 1f64.to_bits() } else { 1f32.to_bits().into() };
    for call in 0..looped[0].size() {
        let [a, b, c] = [0, 1, 2]
            .map(|index| address(starts[index].0) + (looped[index].locate(call) * dtype.size()) as u64);
        let [a_layout, b_layout, c_layout] = plan.layouts.each_ref().map(|layout| layout.handle);
        // SAFETY: the plan describes these operands, and the workspace is as large as it asked.
        let status = unsafe {
            (lt.cublasLtMatmul)(
                handle.handle,
                plan.operation.handle,
                &one,
                a,
                a_layout,
                b,
                b_layout,
                &0,
                c,
                c_layout,
                c,
                c_layout,
                &plan.choice.algorithm,
                workspace,
                bytes,
                stream,
            )
        };
        const NOT_SUPPORTED: i32 = 15;
        match status {
            0 => {}
            NOT_SUPPORTED => return Ok(false),
            _ => return Err(error!(Runtime, "[matmul] cuBLASLt failed with status {status}.")),
        }
    }
    Ok(true)
}

/// # Safety
/// `value` must have the type of the attribute.
unsafe fn set<T>(
    setter: unsafe extern "C" fn(Handle, i32, *const c_void, usize) -> i32,
    on: &Owned,
    attribute: i32,
    value: T,
) -> Option<()> {
    // SAFETY: the pointer and size describe `value`.
    accepted(unsafe { setter(on.handle, attribute, (&raw const value).cast(), size_of::<T>()) })
}

fn plan(lt: &Lt, handle: &Owned, problem: &Problem) -> Option<Plan> {
    // The values of `cudaDataType_t` for elements and for scales, and of `cublasComputeType_t`.
    let single = if problem.tf32 { 77 } else { 68 };
    let (element, scale, compute) = match problem.dtype {
        Dtype::F16 => (2, 0, 68),
        Dtype::BF16 => (14, 0, 68),
        Dtype::F32 => (0, 0, single),
        Dtype::F64 => (1, 1, 70),
        _ => (4, 4, 68),
    };
    let batch = i32::try_from(problem.batch).ok()?;
    // SAFETY: each object goes with its own functions, and each attribute has its documented type.
    unsafe {
        let describe = |matrix: Matrix| {
            let MatrixOrder { transposed, leading } = matrix.order;
            let [rows, columns] =
                [transposed, !transposed].map(|axis| matrix.shape[usize::from(axis)] as u64);
            let create =
                |layout| (lt.cublasLtMatrixLayoutCreate)(layout, element, rows, columns, leading as i64);
            let layout = Owned::new(create, lt.cublasLtMatrixLayoutDestroy)?;
            set(lt.cublasLtMatrixLayoutSetAttribute, &layout, BATCH_COUNT, batch)?;
            set(lt.cublasLtMatrixLayoutSetAttribute, &layout, BATCH_STRIDE, matrix.batch_stride as i64)?;
            Some(layout)
        };
        let [a, b, c] = problem.matrices;
        let layouts = [describe(a)?, describe(b)?, describe(c)?];
        let operation = Owned::new(
            |made| (lt.cublasLtMatmulDescCreate)(made, compute, scale),
            lt.cublasLtMatmulDescDestroy,
        )?;
        for (attribute, matrix) in TRANSPOSE.into_iter().zip([a, b]) {
            set(
                lt.cublasLtMatmulDescSetAttribute,
                &operation,
                attribute,
                i32::from(matrix.order.transposed),
            )?;
        }
        let wishes =
            Owned::new(|made| (lt.cublasLtMatmulPreferenceCreate)(made), lt.cublasLtMatmulPreferenceDestroy)?;
        set(lt.cublasLtMatmulPreferenceSetAttribute, &wishes, MAX_WORKSPACE, WORKSPACE)?;
        set(lt.cublasLtMatmulPreferenceSetAttribute, &wishes, REDUCTION_SCHEMES, REDUCE_IN_COMPUTE_TYPE)?;
        for (attribute, matrix) in MIN_ALIGNMENT.into_iter().zip([a, b, c, c]) {
            set(lt.cublasLtMatmulPreferenceSetAttribute, &wishes, attribute, matrix.alignment)?;
        }
        let ([a, b, c], mut choice, mut found) =
            (layouts.each_ref().map(|layout| layout.handle), Choice::default(), 0);
        accepted((lt.cublasLtMatmulAlgoGetHeuristic)(
            handle.handle,
            operation.handle,
            a,
            b,
            c,
            c,
            wishes.handle,
            1,
            &mut choice,
            &mut found,
        ))?;
        (found == 1 && choice.state == 0).then_some(Plan { operation, layouts, choice })
    }
}
