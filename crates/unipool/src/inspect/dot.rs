//! The unevaluated graph in Graphviz's DOT language.

use std::fmt::Write;

use rustc_hash::FxHashMap;
use unipool_ir::Tuple;

use crate::Array;
use crate::graph::{self, Op, Tape};

/// The graph behind `outputs`, as far as it is not evaluated. Arrays in `names` are shown by them.
pub fn to_dot(outputs: &[Array], names: &[(String, Array)]) -> String {
    let tape = Tape::record(&graph::lock(), outputs, |_, scheduled| scheduled);
    let names: FxHashMap<usize, &str> =
        names.iter().map(|(name, array)| (array.id(), name.as_str())).collect();
    let mut dot = "digraph {\n".to_owned();
    for (index, step) in tape.steps.iter().enumerate() {
        let array = &step.array;
        if step.node().joint.is_none() {
            let name = names.get(&array.id()).map(|name| format!("{name}\n")).unwrap_or_default();
            let label = format!("{name}{} {}", array.dtype(), Tuple(array.shape()));
            _ = writeln!(dot, "  array{index} [label={}];", quoted(&label));
        }
        if !matches!(step.op(), None | Some(Op::Output(_))) {
            _ = writeln!(dot, "  op{index} [label={}, shape=rectangle];", quoted(&step.node().op.name()));
            step.inputs.iter().for_each(|input| _ = writeln!(dot, "  array{input} -> op{index};"));
            tape.outputs(index).for_each(|output| _ = writeln!(dot, "  op{index} -> array{output};"));
        }
    }
    dot + "}\n"
}

/// A label that shows `text` as it is, whatever quotes, escapes or entities are in it.
fn quoted(text: &str) -> String {
    let escape = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        '&' => "&amp;".to_owned(),
        '\n' => "\\n".to_owned(),
        _ if letter.is_control() => char::REPLACEMENT_CHARACTER.to_string(),
        _ => letter.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
