//! A plan in words.

use std::fmt::Write;

use unipool_ir::Result;

use super::Plan;
use super::eval::{Evaluation, record};
use super::executable::Executable;
use super::lower::Kind;
use crate::Array;
use crate::inspect::readable_size;

/// What evaluating the arrays would do: each kernel, its processor, why that one, and the bytes that it
/// reads and writes. Nothing is evaluated, except loops and the conditions of branches.
pub fn explain<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<String> {
    let arrays: Vec<&Array> = arrays.into_iter().collect();
    let (_lock, tape) = record(&arrays)?;
    let evaluation = Evaluation::new(&tape)?;
    let plan = Plan::new(&evaluation.flat, &evaluation.placement.streams)?;
    let Executable { lowered, descriptions, .. } =
        Executable::new(&plan, &evaluation.request(true), Default::default());
    let (mut lines, mut count, mut total) = (String::new(), 0, 0usize);
    for (action, description) in lowered.actions.iter().zip(descriptions) {
        let bytes = |operand: usize| lowered.regions[action.regions[operand] as usize].bytes;
        let [read, written] = match &action.kind {
            Kind::Command(command) if command.is_join() => continue,
            Kind::Command(command) => command.traffic(),
            Kind::Load(_) => [0, bytes(0)],
            Kind::Collective(trade) => [trade.1.as_ref(), Some(&trade.2)]
                .map(|value| value.map_or(0, |value| value.layout.size() * value.dtype.size())),
        };
        count += 1;
        total = total.saturating_add(read).saturating_add(written);
        _ = writeln!(
            lines,
            "{count:4}. {description}; reads {}, writes {}",
            readable_size(read),
            readable_size(written)
        );
    }
    Ok(format!(
        "{count} kernel{}, moving {}\n{lines}",
        if count == 1 { "" } else { "s" },
        readable_size(total)
    ))
}
