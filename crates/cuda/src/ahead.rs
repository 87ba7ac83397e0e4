//! Compiles the kernels of a plan on all cores, rather than each when its turn comes.

use std::cell::RefCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rustc_hash::FxHashSet;
use unipool_codegen::{Variant, schedule};
use unipool_ir::{Dtype, Kernel, Layout, Result, Routine};
use unipool_runtime::{Launch, Memory, Operand, Scratch, Upcoming};

use crate::device::Device;
use crate::event::Stream;
use crate::launcher::Launcher;
use crate::memory::Allocation;
use crate::sequence::Sequence;
use crate::{horizontal, routines};

#[derive(PartialEq, Eq, Hash)]
enum Work<'a> {
    /// A launch of hand-written kernels, by its inputs and outputs.
    Rehearse(&'a Routine, [&'a [(Dtype, Layout)]; 2]),
    /// For so many members.
    Generate(Variant, usize),
}

/// Stands in for all memory. The pool's is aligned, so a kernel seldom depends on the address.
struct Imaginary(Allocation);

impl Scratch for Imaginary {
    fn allocate(&self, _: usize) -> Result<&dyn Memory> {
        Ok(&self.0)
    }
}

impl Imaginary {
    fn operands(&self, views: &[(Dtype, Layout)]) -> Vec<Operand<'_>> {
        views
            .iter()
            .map(|(dtype, layout)| Operand { memory: &self.0, dtype: *dtype, layout: layout.clone() })
            .collect()
    }
}

/// Failures are left for the launches to meet.
pub(crate) fn compile(device: &'static Device, launches: &[Upcoming]) {
    let (memory, mut wanted) = (Imaginary(Allocation::imaginary(device)), FxHashSet::default());
    for &(kernel, views) in launches {
        let [inputs, outputs] = views.map(|views| memory.operands(views));
        match kernel {
            Kernel::Fused(fused) => {
                _ = schedule(fused, &inputs, &outputs, &device.machine, &memory, &mut |dispatch| {
                    wanted.insert(Work::Generate(dispatch.variant, 1));
                    Ok(())
                });
            }
            Kernel::Horizontal(kernel) => {
                let groups = horizontal::groups(kernel, [&inputs, &outputs], &device.machine, &memory);
                wanted.extend(
                    groups
                        .iter()
                        .flatten()
                        .map(|group| Work::Generate(group.variant.clone(), group.capacity(device))),
                );
            }
            Kernel::Routine(routine) if needs_no_library(routine) => {
                _ = wanted.insert(Work::Rehearse(routine, views))
            }
            Kernel::Routine(_) | Kernel::Linear(_) => {}
        }
    }
    let (mut wanted, next) = (Vec::from_iter(wanted), AtomicUsize::new(0));
    // Hand-written kernels take longest.
    wanted.sort_by_key(|work| matches!(work, Work::Generate(..)));
    let work = || {
        let _context = device.enter();
        while let Some(work) = wanted.get(next.fetch_add(1, Relaxed)) {
            _ = match work {
                &Work::Rehearse(routine, views) => rehearse(device, routine, views, &memory),
                Work::Generate(variant, capacity) => device.horizontal(variant, *capacity).map(drop),
            };
        }
    };
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(wanted.len()) {
            _ = thread::Builder::new()
                .name("unipool compiler".into())
                .stack_size(8 << 20)
                .spawn_scoped(scope, work);
        }
        work();
    });
}

fn needs_no_library(routine: &Routine) -> bool {
    use Routine::{Attention, AttentionGradient, Gather, Partition, Scan, Scatter, Sort};
    matches!(
        routine,
        Attention(_)
            | AttentionGradient(_)
            | Gather(_)
            | Scatter { .. }
            | Scan { .. }
            | Sort { .. }
            | Partition { .. }
    )
}

/// Goes through a launch without starting its kernels.
fn rehearse(
    device: &'static Device,
    routine: &Routine,
    views: [&[(Dtype, Layout)]; 2],
    memory: &Imaginary,
) -> Result<()> {
    let ([inputs, outputs], kernel) =
        (views.map(|views| memory.operands(views)), Kernel::Routine(routine.clone()));
    let sequence = RefCell::new(Sequence::rehearsal(Stream::new(device)?));
    let on =
        Launcher { device, vendors: &routines::Vendors::default(), scratch: memory, sequence: &sequence };
    let launch = Launch { kernel: &kernel, inputs: &inputs, outputs: &outputs, memo: None, settled: 0 };
    routines::launch(on, routine, launch)?.map_or(Ok(()), |verdict| verdict())
}
