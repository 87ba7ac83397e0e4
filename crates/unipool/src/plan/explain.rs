//! A plan in words.

use std::fmt::Write;

use unipool_ir::{Primitive, Result, Tuple};

use super::eval::{leaf_residence, wanted_steps};
use super::{Plan, Work};
use crate::graph::{self, Op, Tape};
use crate::inspect::readable_size;
use crate::{Array, Device};

/// What evaluating the arrays would do: each kernel, its processor, why that one, and the bytes that it
/// reads and writes. Nothing is evaluated. Copies that only a layout makes necessary are not listed.
pub fn explain<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<String> {
    let arrays: Vec<&Array> = arrays.into_iter().collect();
    unipool_runtime::ensure_not_forked()?;
    let lock = graph::lock();
    let tape = Tape::record(&lock, arrays, |_, scheduled| scheduled);
    let mut kernels = Vec::new();
    Plan::new(&tape, &wanted_steps(&tape), &|leaf| leaf_residence(&tape, leaf))?
        .describe(&tape, &mut kernels);
    let (count, total) = (kernels.len(), kernels.iter().map(|kernel| kernel.0).sum());
    let mut text =
        format!("{count} kernel{}, moving {}\n", if count == 1 { "" } else { "s" }, readable_size(total));
    kernels.iter().zip(1..).for_each(|((_, line), number)| _ = writeln!(text, "{number:4}. {line}"));
    Ok(text)
}

impl Plan {
    /// Adds the bytes and the description of each kernel.
    fn describe(&self, tape: &Tape, kernels: &mut Vec<(usize, String)>) {
        for task in &self.tasks {
            let (name, outputs): (String, Vec<usize>) = match &task.work {
                Work::Fused(work) => (work.name(tape), work.outputs.iter().map(|output| output.0).collect()),
                &Work::Step(index) => match &tape.steps[index].node().op {
                    Op::Call(function) => {
                        function.plan.describe(&function.template.tape, kernels);
                        continue;
                    }
                    Op::Primitive(Primitive::View(_) | Primitive::Depends) => continue,
                    op => (op.name(), tape.outputs(index).collect()),
                },
            };
            let Some(lane) = task.lane else { continue };
            let step = if let Work::Step(index) = task.work { index } else { outputs[0] };
            let why = match self.reasons.get(&step) {
                Some([cpu, gpu]) => format!("chosen: cpu {:.1} us, gpu {:.1} us", cpu * 1e6, gpu * 1e6),
                None if tape.steps[step]
                    .node()
                    .stream
                    .is_some_and(|stream| stream.device() == Device::Auto) =>
                {
                    "there is no GPU".to_owned()
                }
                None => "as recorded".to_owned(),
            };
            let bytes = |steps: &[usize]| {
                steps.iter().map(|&step| tape.steps[step].array.nbytes()).fold(0, usize::saturating_add)
            };
            let (read, written, result) =
                (bytes(&task.inputs), bytes(&outputs), &tape.steps[outputs[0]].array);
            let traffic = format!("reads {}, writes {}", readable_size(read), readable_size(written));
            let line = format!(
                "{name} -> {} {} on {lane:?} ({why}); {traffic}",
                result.dtype(),
                Tuple(result.shape())
            );
            kernels.push((read.saturating_add(written), line));
        }
    }
}
