//! Arrays from Rust values, and back.

use unipool_cpu::copy_bytes;
use unipool_ir::{Dtype, Element, Layout, Result, Scalar, Spec, Tuple, ensure, error};
use unipool_runtime::{Buffer, CopyCause, HostBytes, Tensor, count_copy};

use crate::device::first_runtime_stream;
use crate::{Array, Device, plan};

impl Array {
    /// A copy of `values`, which are in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), shape, T::DTYPE)
    }

    /// A copy of elements in row-major order and this machine's byte order.
    pub fn from_bytes(bytes: &[u8], shape: &[usize], dtype: Dtype) -> Result<Self> {
        let spec = Spec::new(shape, dtype);
        spec.validate("array")?;
        let size = spec.bytes();
        ensure!(
            bytes.len() == size,
            "[array] Shape {} of {dtype} takes {size} bytes, not {}.",
            Tuple(shape),
            bytes.len()
        );
        Self::build(shape, dtype, |target| {
            count_copy(CopyCause::Snapshot, size, || copy_bytes(bytes, target));
            Ok(())
        })
    }

    /// An array whose bytes `fill` writes, all of them, straight into the pool.
    pub fn build(shape: &[usize], dtype: Dtype, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let spec = Spec::new(shape, dtype);
        spec.validate("array")?;
        let buffer = Buffer::filled(spec.bytes(), fill)?;
        Ok(Self::from_tensor(Tensor { buffer, dtype, layout: Layout::contiguous(shape) }))
    }

    /// Evaluates it, and lends its elements to the CPU.
    pub fn read(&self) -> Result<HostView> {
        let mut tensor = self.evaluated()?;
        let is_small_part = tensor.layout.size() > 0 && self.nbytes() < tensor.buffer.bytes() / 16;
        if is_small_part && !tensor.buffer.residence().host && tensor.buffer.bytes() > 1 << 20 {
            tensor = plan::copy_on(first_runtime_stream(Device::Gpu)?, &tensor)?;
        }
        Ok(HostView { bytes: tensor.buffer.read()?, dtype: tensor.dtype, layout: tensor.layout })
    }

    /// Evaluates an array of one element, and converts that to `T`.
    pub fn item<T: Element>(&self) -> Result<T> {
        Ok(self.to_scalar()?.get())
    }

    /// Evaluates an array of one element.
    pub fn to_scalar(&self) -> Result<Scalar> {
        ensure!(
            self.size() == 1,
            "[item] Only one element can become a scalar, not shape {}.",
            Tuple(self.shape())
        );
        Ok(self.read()?.get(0))
    }

    /// Evaluates it, and copies its elements in row-major order. `T` must match its dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(self.dtype() == T::DTYPE, "[to_vec] The array holds {}, not {}.", self.dtype(), T::DTYPE);
        let view = self.read_contiguous()?;
        let mut values = Vec::new();
        let reserved = values.try_reserve_exact(self.size());
        reserved.map_err(|_| error!(Memory, "[to_vec] Cannot allocate {} bytes.", self.nbytes()))?;
        let elements = view.as_bytes().unwrap_or_default().chunks_exact(size_of::<T>()).map(T::from_bytes);
        count_copy(CopyCause::Export, self.nbytes(), || values.extend(elements));
        Ok(values)
    }

    /// Like [`Array::read`], but rearranged if need be so that [`HostView::as_bytes`] succeeds.
    pub fn read_contiguous(&self) -> Result<HostView> {
        let tensor = self.evaluated()?;
        if tensor.layout.is_contiguous() {
            return self.read();
        }
        let device = if tensor.buffer.residence().host { Device::Cpu } else { Device::Gpu };
        Self::from_tensor(plan::copy_on(first_runtime_stream(device)?, &tensor)?).read()
    }
}

/// The elements of an evaluated array, in host memory.
pub struct HostView {
    bytes: HostBytes,
    dtype: Dtype,
    layout: Layout,
}

impl HostView {
    /// The element at `position` in row-major order.
    ///
    /// # Panics
    /// If there are not that many.
    pub fn get(&self, position: usize) -> Scalar {
        assert!(position < self.layout.size(), "element {position} of {}", self.layout.size());
        self.at(self.layout.locate(position))
    }

    /// The elements in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Scalar> {
        let contiguous = self.layout.is_contiguous();
        let locate = move |position| {
            if contiguous { self.layout.offset + position } else { self.layout.locate(position) }
        };
        (0..self.layout.size()).map(move |position| self.at(locate(position)))
    }

    /// The bytes of the elements, if those lie side by side in row-major order.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        let (span, size) = (self.layout.span(), self.dtype.size());
        self.layout.is_contiguous().then(|| &self.bytes[span.start * size..span.end * size])
    }

    fn at(&self, element: usize) -> Scalar {
        Scalar::from_bytes(self.dtype, &self.bytes[element * self.dtype.size()..][..self.dtype.size()])
    }
}
