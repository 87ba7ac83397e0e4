//! Chooses between a routine's kernel and its composite form while recording.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};

use hashbrown::HashTable;
use rustc_hash::FxHasher;
use unipool_ir::{Kernel, Layout, Primitive, Result, Routine, Spec};
use unipool_runtime::Backend;

use super::{Op, Trace};
use crate::{Array, Device, Stream};

/// The most verdicts that a thread remembers.
const CAPACITY: usize = 256;

/// Whether a device has a kernel for a routine on some inputs. Each layer of a model asks the same again.
struct Verdict {
    hash: u64,
    device: Device,
    routine: Routine,
    inputs: Vec<Spec>,
    /// The kernel's result, if there is a kernel.
    result: Option<Spec>,
}

impl Array {
    /// Records a routine with one result, if it takes these inputs and the current device has a kernel for
    /// them. If not, the caller uses its composite form, which beats falling back to the CPU.
    pub(crate) fn try_kernel(routine: Routine, inputs: &[&Array]) -> Result<Option<Self>> {
        Trace::note_fixed_shape();
        let stream = Stream::current()?;
        let Some(spec) = kernel_result(stream.device(), &routine, inputs) else { return Ok(None) };
        Ok(Some(Self::record(Op::Primitive(Primitive::Routine(routine)), spec, Some(stream), inputs)))
    }
}

fn kernel_result(device: Device, routine: &Routine, inputs: &[&Array]) -> Option<Spec> {
    thread_local! {
        static VERDICTS: RefCell<HashTable<Verdict>> = const { RefCell::new(HashTable::new()) };
    }
    let mut hasher = FxHasher::default();
    routine.hash(&mut hasher);
    for input in inputs {
        for &length in input.shape() {
            hasher.write_usize(length);
        }
    }
    let hash = hasher.finish();
    let matches = |known: &Verdict| {
        known.device == device
            && known.routine == *routine
            && known.inputs.iter().eq(inputs.iter().map(|input| input.spec()))
    };
    VERDICTS.with_borrow_mut(|verdicts| {
        if let Some(known) = verdicts.find(hash, matches) {
            return known.result.clone();
        }
        let specs: Vec<&Spec> = inputs.iter().map(|input| input.spec()).collect();
        let result = Primitive::Routine(routine.clone()).infer_one(&specs).ok();
        let result = result.filter(|result| has_kernel(device, routine, &[&specs[..], &[result]].concat()));
        if verdicts.len() == CAPACITY {
            verdicts.clear();
        }
        let inputs = specs.into_iter().cloned().collect();
        let verdict = Verdict { hash, device, routine: routine.clone(), inputs, result: result.clone() };
        verdicts.insert_unique(hash, verdict, |known| known.hash);
        result
    })
}

/// Whether `device` can run `routine` by itself. The `operands` are its inputs and then its results.
pub(crate) fn has_kernel(device: Device, routine: &Routine, operands: &[&Spec]) -> bool {
    let layout = |spec: &&Spec| match (routine, &spec.shape[..]) {
        (Routine::QuantizedMatmul(_), [rows @ .., columns]) => {
            Layout::contiguous(&[rows.iter().product(), *columns])
        }
        (_, shape) => Layout::contiguous(shape),
    };
    let supports = |gpu: &dyn Backend| {
        let layouts: Vec<Layout> = operands.iter().map(layout).collect();
        let operands: Vec<_> = operands.iter().map(|spec| spec.dtype).zip(&layouts).collect();
        gpu.supports(&Kernel::Routine(routine.clone()), &operands)
    };
    let gpu = unipool_runtime::gpu().filter(|_| device != Device::Cpu);
    operands.iter().all(|spec| spec.size() > 0) && gpu.is_none_or(supports)
}
