//! Lending an array's bytes, so that writes to them show in its alias set and nowhere else.

use unipool_ir::{Dtype, Layout, Primitive, Result, error};
use unipool_runtime::{Batch, CopyCause, Export, Tensor, count_copy};

use super::foreign::snapshot_stream;
use crate::device::first_runtime_stream;
use crate::graph::{self, GraphLock, Op, aliasing};
use crate::{Array, Device, plan};

/// An array's bytes, lent to another library until this is dropped.
pub struct Exported {
    /// The buffer.
    pub memory: Export,
    /// Where in it the elements lie.
    pub layout: Layout,
}

#[doc(hidden)]
impl Array {
    /// Whether it has, or is a view of, bytes that outside code can write, and no transform is following it.
    pub fn is_aliased(&self) -> bool {
        let mut array = self.clone();
        while !array.is_scheduled()
            && let Op::Primitive(Primitive::View(_)) = array.0.op
            && let Some(source) = array.inputs().pop()
        {
            array = source;
        }
        !self.is_traced() && array.0.tensor.get().is_some_and(|tensor| tensor.buffer.is_aliased())
    }

    /// Evaluates it, and lends its bytes in host memory.
    pub fn export_to_host(&self) -> Result<Exported> {
        self.lend(|tensor| tensor.buffer.export_to_host())
    }

    /// Evaluates it, and lends its bytes on the CUDA device. No work on them is in flight afterwards.
    pub fn export_to_cuda(&self) -> Result<Exported> {
        self.lend(|tensor| {
            let stream = first_runtime_stream(Device::Gpu)?;
            if crate::gpu_info()?.api != "cuda" {
                return Err(error!(Value, "[dlpack] The GPU is not a CUDA device."));
            }
            let lock = graph::lock();
            Batch::default().fetch(stream, tensor);
            drop(lock);
            stream.end().wait()?;
            tensor.buffer.export_to_cuda()
        })
    }

    fn lend(&self, export: impl FnOnce(&Tensor) -> Result<Export>) -> Result<Exported> {
        self.eval()?;
        let set = self.alias_set();
        let snapshots = aliasing::take_snapshots(&graph::lock(), set);
        plan::async_eval(&snapshots)?;
        if self.is_borrower() {
            let buffer = &self.value().buffer;
            let members = aliasing::borrowers(&graph::lock(), buffer, Some(set));
            if members.len() == buffer.owners() && !self.repeats_elements() {
                set.settle_in(buffer);
            } else {
                evict(&members)?;
            }
        }
        let tensor = self.value();
        let memory = export(tensor)?;
        // Only now, so that no new borrower comes in between: those see that the buffer is lent.
        if memory.in_place && memory.writable {
            let borrowers = aliasing::borrowers(&graph::lock(), &tensor.buffer, None);
            borrowers.chunk_by(|a, b| a.alias_set() == b.alias_set()).try_for_each(evict)?;
        }
        Ok(Exported { memory, layout: tensor.layout.clone() })
    }
}

/// Moves the borrowers of one buffer that are of one set. If that fails, they stay as they were.
fn evict(members: &[Array]) -> Result<()> {
    let mut batch = Batch::default();
    let copies = copy_together(&graph::lock(), members, &mut batch)?;
    batch.assist()?;
    copies.iter().try_for_each(|copy| copy.buffer.wait())?;
    let lock = graph::lock();
    members.iter().zip(copies).for_each(|(member, copy)| member.move_to(&lock, copy));
    Ok(())
}

/// Queues one copy of the elements of `members`, which use one buffer, and returns their places in it.
pub(crate) fn copy_together(lock: &GraphLock, members: &[Array], batch: &mut Batch) -> Result<Vec<Tensor>> {
    /// Keeps every dtype aligned.
    const ALIGNMENT: usize = 16;
    let Some(first) = members.first().map(Array::value) else { return Ok(Vec::new()) };
    let mut copy = |from: &Tensor| {
        let stream = if from.buffer.residence().host {
            snapshot_stream()?
        } else {
            first_runtime_stream(Device::Gpu)?
        };
        let bytes = from.layout.size() * from.dtype.size();
        count_copy(CopyCause::Snapshot, bytes, || plan::queue_copy(lock, stream, from, batch))
    };
    if members.len() == 1 {
        return Ok(vec![copy(first)?]);
    }
    let tensors = || members.iter().map(Array::value);
    let spans =
        || tensors().filter(|tensor| tensor.layout.size() > 0).map(|t| (t.layout.span(), t.dtype.size()));
    let start = spans().map(|(span, size)| span.start * size).min().unwrap_or(0) / ALIGNMENT * ALIGNMENT;
    let end = spans().map(|(span, size)| span.end * size).max().unwrap_or(0);
    let layout = Layout { offset: start, ..Layout::contiguous(&[end - start]) };
    let buffer = copy(&Tensor { buffer: first.buffer.clone(), dtype: Dtype::U8, layout })?.buffer;
    let shifted = |&Tensor { dtype, ref layout, .. }: &Tensor| {
        let offset = if layout.size() == 0 { 0 } else { layout.offset - start / dtype.size() };
        Tensor { buffer: buffer.clone(), dtype, layout: Layout { offset, ..layout.clone() } }
    };
    Ok(tensors().map(shifted).collect())
}
