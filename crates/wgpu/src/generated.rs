//! Fused kernels: from their schedule to dispatches of generated shaders.

use smallvec::SmallVec;
use unipool_codegen::{Argument, Dispatch, Machine, Variant, WORKGROUP, Window, schedule};
use unipool_ir::{Expr, Fused, Instruction, Result, Scalar};
use unipool_runtime::{Operand, Scratch};

use crate::device::Device;
use crate::memory::Allocation;
use crate::operand::{Binding, Bound};
use crate::pipeline::Source;
use crate::queue::{Recorder, Words};
use crate::text;

/// The longest row that an ordinary workgroup keeps in registers.
const HELD_ROW: usize = 16 * WORKGROUP;

/// All that the text of a generated shader depends on, besides the device.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Generated {
    pub variant: Variant,
    pub bindings: SmallVec<[Binding; 8]>,
    /// Those of a workgroup.
    pub threads: usize,
    /// The kernels that one dispatch runs. For more than one, each binding is an array.
    pub members: usize,
}

/// What a generated shader is run on.
pub(crate) struct Work<'a> {
    pub bound: SmallVec<[Bound<&'a Allocation>; 8]>,
    pub arguments: Words,
    /// The groups and parts.
    pub size: [usize; 2],
}

impl Recorder {
    pub(crate) fn fused(
        &mut self,
        fused: &Fused,
        inputs: &[Operand],
        outputs: &[Operand],
        scratch: &dyn Scratch,
    ) -> Result<()> {
        dispatches(self.device, fused, [inputs, outputs], scratch, |shader, work| work.record(self, shader))
    }
}

/// Visits the dispatches of a kernel, in the order in which they must run.
pub(crate) fn dispatches<'a>(
    device: &Device,
    fused: &'a Fused,
    [inputs, outputs]: [&'a [Operand<'a>]; 2],
    scratch: &'a dyn Scratch,
    mut visit: impl FnMut(Generated, Work<'a>) -> Result<()>,
) -> Result<()> {
    // A row that is read twice cannot be cut, so a long one takes several bindings.
    let spans = inputs.iter().chain(outputs).map(|operand| (operand.dtype, &operand.layout));
    let window = Some(crate::backend::window(device, fused, spans));
    let machine = Machine { window, threads: most_threads(device, fused), ..device.machine };
    schedule(fused, inputs, outputs, &machine, scratch, &mut |dispatch| {
        let (shader, work) = lower(device, dispatch);
        visit(shader, work)
    })
}

impl Work<'_> {
    pub(crate) fn record(&self, recorder: &mut Recorder, shader: Generated) -> Result<()> {
        recorder.record(&Source::Generated(shader), &self.bound, &self.arguments, self.size)
    }
}

/// Wider workgroups keep longer rows in registers. Only the folds of subgroups serve them.
fn most_threads(device: &Device, fused: &Fused) -> usize {
    let program = &fused.program;
    let exchanged =
        |step: &Instruction| !matches!(step.expr, Expr::Reduce(..)) || text::is_exchanged(step.dtype);
    let is_long = || fused.reduced.iter().map(|axis| fused.shape[axis]).product::<usize>() > HELD_ROW;
    let widens = program.revisits_rows() && is_long() && program.instructions.iter().all(exchanged);
    if widens && device.profile.subgroups { device.most_threads } else { WORKGROUP }
}

fn lower<'a>(device: &Device, dispatch: Dispatch<'a>) -> (Generated, Work<'a>) {
    let variant = &dispatch.variant;
    let bind = |(index, window): (usize, &Window<'a>)| {
        Binding::of_track(variant, index).spanning(device, window.memory, &window.bytes)
    };
    let (mut bindings, bound): (SmallVec<[Binding; 8]>, SmallVec<[Bound<_>; 8]>) =
        dispatch.windows.iter().enumerate().map(bind).unzip();
    Binding::note_aliases(&mut bindings, &bound);

    // Folds take a power of two of lanes, and more lanes than a held row needs do no harm.
    let threads = dispatch.threads().next_power_of_two();
    let mut arguments = Words::from_slice(&[0]);
    text::arguments(variant, |argument| {
        let more = match argument {
            Argument::Lanes => threads - dispatch.threads(),
            Argument::Offset(track) if track < bound.len() => {
                (dispatch.windows[track].bytes.start - bound[track].start) / bindings[track].dtype.size()
            }
            _ => 0,
        };
        arguments.push((dispatch.argument(argument) + more as i64) as u32);
    });
    let halves = |value: &Scalar| [value.bits() as u32, (value.bits() >> 32) as u32];
    arguments.extend(dispatch.constants().iter().flat_map(halves));
    let work = Work { bound, arguments, size: [dispatch.groups, dispatch.parts] };
    (Generated { variant: dispatch.variant, bindings, threads, members: 1 }, work)
}
