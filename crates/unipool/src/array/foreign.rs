//! Arrays over the bytes of other libraries, or copied from them.

use std::sync::OnceLock;

use unipool_cpu::copy_bytes;
use unipool_ir::{Dtype, Layout, Result, Shape, Spec, Strides, ensure};
use unipool_runtime::{self as runtime, Buffer, CopyCause, ForeignMemory, Residence, Tensor, count_copy};

use crate::device::first_runtime_stream;
use crate::{Array, Device, plan};

/// An array of another library.
pub struct ForeignArray {
    /// All the memory that its elements lie in.
    pub memory: ForeignMemory,
    /// The type of the elements, in this machine's byte order.
    pub dtype: Dtype,
    /// The length of each axis.
    pub shape: Shape,
    /// The step of each axis, in bytes.
    pub byte_strides: Strides,
    /// Where in the memory index zero lies, in bytes.
    pub byte_offset: usize,
}

impl ForeignArray {
    /// Whether kernels can read it in place, which needs every element aligned.
    pub fn can_adopt(&self) -> bool {
        let size = self.dtype.size();
        let steps = self.shape.iter().zip(&self.byte_strides).filter(|(length, _)| **length > 1);
        self.memory.address().is_multiple_of(size as u64)
            && self.byte_offset.is_multiple_of(size)
            && steps.into_iter().all(|(_, stride)| stride.unsigned_abs().is_multiple_of(size))
    }

    /// An array over the same bytes. Each evaluation reads them as they are then.
    pub fn adopt(self) -> Result<Array> {
        ensure!(self.can_adopt(), "[asarray] The elements are not aligned, so they must be copied.");
        self.into_tensor(true).map(Array::from_tensor)
    }

    /// A copy of the elements as they are now.
    pub fn snapshot(mut self) -> Result<Array> {
        let spec = Spec { shape: self.shape.clone(), dtype: self.dtype };
        if !self.can_adopt() {
            self.shape.push(self.dtype.size());
            self.byte_strides.push(1);
            self.dtype = Dtype::U8;
        }
        let on_gpu = self.memory.is_cuda();
        let source = self.into_tensor(true)?;
        let buffer = count_copy(CopyCause::Snapshot, spec.bytes(), || {
            if on_gpu && spec.size() > 0 {
                return Ok(plan::copy_on(first_runtime_stream(Device::Gpu)?, &source)?.buffer);
            }
            if !source.layout.is_contiguous() {
                return Ok(plan::copy_on(snapshot_stream()?, &source)?.buffer);
            }
            let (bytes, start) = (source.buffer.read()?, source.layout.span().start * source.dtype.size());
            Buffer::filled(spec.bytes(), |target| {
                copy_bytes(&bytes[start..][..target.len()], target);
                Ok(())
            })
        })?;
        Ok(Array::from_tensor(Tensor { buffer, dtype: spec.dtype, layout: Layout::contiguous(&spec.shape) }))
    }

    /// `volatile` says whether others may write the bytes.
    pub(crate) fn into_tensor(self, volatile: bool) -> Result<Tensor> {
        let Self { memory, dtype, shape, byte_strides, byte_offset } = self;
        Spec::new(&shape, dtype).validate("asarray")?;
        ensure!(shape.len() == byte_strides.len(), "[asarray] Shape and strides differ in length.");
        if shape.contains(&0) {
            return Ok(Tensor {
                buffer: Buffer::filled(0, |_| Ok(()))?,
                dtype,
                layout: Layout::contiguous(&shape),
            });
        }
        if memory.is_cuda() {
            let api = crate::gpu_info()?.api;
            ensure!(api == "cuda", "[asarray] CUDA memory cannot be used while the GPU runs on {api}.");
        }
        let stride = |(&length, &stride): (&usize, &isize)| {
            if length > 1 { stride / dtype.size() as isize } else { 0 }
        };
        let strides = shape.iter().zip(&byte_strides).map(stride).collect();
        let layout = Layout { shape, strides, offset: byte_offset / dtype.size() };
        let tensor = Tensor { buffer: Buffer::adopt(memory, volatile)?, dtype, layout };
        ensure!(tensor.is_in_bounds(), "[asarray] The strides reach beyond the memory.");
        Ok(tensor)
    }
}

/// A stream of its own, so that a snapshot does not wait behind the program's work.
pub(super) fn snapshot_stream() -> Result<&'static runtime::Stream> {
    static STREAM: OnceLock<Result<&'static runtime::Stream>> = OnceLock::new();
    STREAM.get_or_init(|| runtime::Stream::new(usize::MAX, None, unipool_cpu::run)).clone()
}

#[doc(hidden)]
impl Array {
    /// Evaluates it, and says which processors have its bytes.
    pub fn residence(&self) -> Result<Residence> {
        Ok(self.evaluated()?.buffer.residence())
    }

    /// Evaluates it, and gives the identity and size of the buffer behind it.
    pub fn buffer_identity(&self) -> Result<(usize, usize)> {
        self.evaluated().map(|tensor| (tensor.buffer.id(), tensor.buffer.bytes()))
    }
}
