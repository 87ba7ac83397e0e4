//! Includes, pragmas and macros.

use super::Context;
use super::tokens::{Gap, Tokens};

/// MLX includes these for every kernel, and `helpers.metal` has what it documents of them.
const MLX_PUBLIC: [&str; 2] = ["mlx/backend/metal/kernels/utils.h", "mlx/backend/metal/kernels/bf16.h"];

/// Calls `rewrite` with each directive, and writes what it gives in the place of that one's lines.
fn replace(unit: &mut Tokens, rewrite: impl Fn(Tokens) -> Option<String>) {
    for gap in unit.0.iter_mut().flat_map(|token| &mut token.gaps) {
        if let Gap::Directive(line, output) = gap
            && let Some(text) = rewrite(Tokens::of_directive(line))
        {
            let lost = line.matches('\n').count().saturating_sub(text.matches('\n').count());
            *output = (text + &"\n".repeat(lost)).into();
        }
    }
}

fn included(line: &Tokens) -> Option<String> {
    let file = || line.join(2..line.indices().end).trim_matches([' ', '<', '>', '"']).to_owned();
    matches!(line.at(1), "include" | "import").then(file)
}

/// Drops the includes of MLX's public files, and makes errors of those that no target has. A condition may
/// yet keep the compiler from meeting them.
pub(in crate::custom) fn resolve_includes(header: &str) -> String {
    let mut unit = Tokens::new(header);
    replace(&mut unit, |line| match included(&line)? {
        file if MLX_PUBLIC.contains(&&*file) => Some(String::new()),
        file if file.starts_with("mlx/") => {
            Some(format!("#error \"{file} is a private header of MLX, which is not supported.\""))
        }
        file if file.contains("MetalPerformancePrimitives") || file.contains("tensor") => {
            Some(format!("#error \"{file} has the tensor operations of Metal 4, which are not supported.\""))
        }
        _ => None,
    });
    unit.to_string()
}

pub(super) fn rewrite(unit: &mut Tokens, context: &Context) {
    replace(unit, |mut line| match line.at(1) {
        "include" | "import" => {
            included(&line).map(|file| match file.starts_with("metal_") || file.starts_with("simd/") {
                true => String::new(),
                false => format!(
                    "#error \"{file} cannot be included: it is no part of Metal's standard library.\""
                ),
            })
        }
        "pragma" => Some(
            pragma(&line.join(2..line.indices().end), context)
                .map_or(String::new(), |text| format!("#pragma {text}")),
        ),
        "define" => {
            context.rewrite(&mut line);
            Some(line.to_string())
        }
        _ => None,
    });
    for index in unit.indices() {
        if unit.at(index) == "_Pragma" && unit.partner(index + 1) == Some(index + 3) {
            match pragma(unit.at(index + 2).trim_matches('"'), context) {
                Some(text) => unit.0[index + 2].output = format!("{text:?}").into(),
                None => unit.erase(index..index + 4),
            }
        }
    }
}

/// Only unrolling carries over, and only to CUDA, where it keeps arrays in registers.
fn pragma(text: &str, context: &Context) -> Option<String> {
    let text = text.trim();
    let unrolling = match text.strip_prefix("clang loop unroll") {
        Some(how) if how.contains("disable") => "unroll 1".to_owned(),
        Some(how) => format!("unroll {}", how.strip_prefix("_count").unwrap_or_default()),
        None if text == "nounroll" => "unroll 1".to_owned(),
        None => text.to_owned(),
    };
    Some(unrolling).filter(|text| text.starts_with("unroll") && !context.is_host)
}
