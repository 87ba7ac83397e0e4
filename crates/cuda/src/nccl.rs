//! NVIDIA's collective library, as far as `unipool-comm` uses it.

use std::ffi::{CStr, c_char};

use unipool_ir::{CollectiveOp, Dtype, ReduceOp, Result, error};

use crate::device::Device;
use crate::driver::Handle;
use crate::library::functions;

/// What the members of one communicator find each other by.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

functions! {
    struct Nccl in ["libnccl.so.2"], after [];
    fn ncclGetErrorString(i32) -> *const c_char;
    fn ncclGetLastError(Handle) -> *const c_char;
    fn ncclGetUniqueId(*mut UniqueId) -> i32;
    fn ncclCommInitRank(*mut Handle, i32, UniqueId, i32) -> i32;
    fn ncclCommGetAsyncError(Handle, *mut i32) -> i32;
    fn ncclCommDestroy(Handle) -> i32;
    fn ncclCommAbort(Handle) -> i32;
    fn ncclAllReduce(usize, usize, usize, i32, i32, Handle, Handle) -> i32;
    fn ncclReduceScatter(usize, usize, usize, i32, i32, Handle, Handle) -> i32;
    fn ncclAllGather(usize, usize, usize, i32, Handle, Handle) -> i32;
    fn ncclSend(usize, usize, i32, i32, Handle, Handle) -> i32;
    fn ncclRecv(usize, usize, i32, i32, Handle, Handle) -> i32;
}

const BYTES: i32 = 1;

impl Nccl {
    fn check(&self, status: i32, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give static strings, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(0)]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(error!(Runtime, "NCCL cannot {action}: {kind}. {detail}"))
    }
}

/// Loads the library, or says where it was looked for.
pub fn load() -> Result<()> {
    Nccl::get().map(drop)
}

/// NCCL's numbers for a dtype and a fold, and how many of its elements make one of ours.
fn folding(dtype: Dtype, op: ReduceOp) -> Option<(i32, i32, usize)> {
    let (dtype, op, parts) = match (dtype, op) {
        (Dtype::Bool, ReduceOp::Sum) => (Dtype::U8, ReduceOp::Max, 1),
        (Dtype::Bool, _) => (Dtype::U8, op, 1),
        (Dtype::C64, ReduceOp::Sum) => (Dtype::F32, op, 2),
        _ => (dtype, op, 1),
    };
    use Dtype::*;
    let dtype = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16].iter().position(|&known| known == dtype)?;
    let op = [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min]
        .iter()
        .position(|&known| known == op)?;
    Some((dtype as i32, op as i32, parts))
}

/// Whether NCCL has the arithmetic that `op` needs on `dtype`.
pub fn supports(op: &CollectiveOp, dtype: Dtype) -> bool {
    match *op {
        CollectiveOp::Reduce(op) => folding(dtype, op).is_some(),
        CollectiveOp::SumScatter => folding(dtype, ReduceOp::Sum).is_some(),
        _ => true,
    }
}

/// This process's place in one group of GPUs. It lasts until it is closed.
#[derive(Clone, Copy)]
pub struct Communicator {
    nccl: &'static Nccl,
    device: &'static Device,
    handle: Handle,
}

impl UniqueId {
    /// A new one, which the process that makes it hands to the others.
    pub fn new() -> Result<Self> {
        let (nccl, _context, mut id) = (Nccl::get()?, Device::get()?.enter(), Self([0; 128]));
        // SAFETY: it writes one identifier.
        nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) }, "start a group").map(|()| id)
    }
}

impl Communicator {
    /// Joins a group, and blocks until all its members have.
    pub fn join(id: UniqueId, rank: usize, size: usize) -> Result<Self> {
        let (nccl, device, mut handle) = (Nccl::get()?, Device::get()?, 0);
        let _context = device.enter();
        // SAFETY: it writes one handle.
        let status = unsafe { (nccl.ncclCommInitRank)(&mut handle, size as i32, id, rank as i32) };
        nccl.check(status, "join a group").map(|()| Self { nccl, device, handle })
    }

    /// Puts an operation that it [`supports`] on a CUDA stream. `count` is the elements of the smaller operand.
    ///
    /// # Safety
    /// It must not have been closed, and the operands must be valid until the stream has passed the operation.
    pub unsafe fn launch(
        self,
        op: &CollectiveOp,
        dtype: Dtype,
        count: usize,
        [input, output]: [usize; 2],
        stream: usize,
    ) -> Result<()> {
        let (Self { nccl, handle, .. }, _context) = (self, self.device.enter());
        let (bytes, folding) = (count * dtype.size(), |op| folding(dtype, op).expect("it is supported"));
        // SAFETY: the caller vouches for the handle and the operands.
        let status = unsafe {
            match *op {
                CollectiveOp::Reduce(op) => {
                    let (dtype, op, parts) = folding(op);
                    (nccl.ncclAllReduce)(input, output, count * parts, dtype, op, handle, stream)
                }
                CollectiveOp::SumScatter => {
                    let (dtype, op, parts) = folding(ReduceOp::Sum);
                    (nccl.ncclReduceScatter)(input, output, count * parts, dtype, op, handle, stream)
                }
                CollectiveOp::Gather => (nccl.ncclAllGather)(input, output, bytes, BYTES, handle, stream),
                CollectiveOp::Send(to) => (nccl.ncclSend)(input, bytes, BYTES, to as i32, handle, stream),
                CollectiveOp::Receive(from, _) => {
                    (nccl.ncclRecv)(output, bytes, BYTES, from as i32, handle, stream)
                }
            }
        };
        nccl.check(status, "start an operation")
    }

    /// The failure that NCCL's own threads have met, if any.
    ///
    /// # Safety
    /// It must not have been closed.
    pub unsafe fn health(self) -> Result<()> {
        let mut status = 0;
        // SAFETY: it writes one status.
        unsafe { (self.nccl.ncclCommGetAsyncError)(self.handle, &mut status) };
        self.nccl.check(status, "go on")
    }

    /// Frees it: `gently` once its threads have sent what they hold, or else ending its kernels as they are.
    ///
    /// # Safety
    /// It must not have been closed before.
    pub unsafe fn close(self, gently: bool) {
        let _context = self.device.enter();
        let close = if gently { self.nccl.ncclCommDestroy } else { self.nccl.ncclCommAbort };
        // SAFETY: the handle is alive.
        unsafe { close(self.handle) };
    }
}
