//! Marks the control flow around SIMD functions, each of which must find the lanes that call it together.
//!
//! Fibers need every statement, turn of a loop and function that holds such a call: see `library/fibers.h`. A warp
//! follows its own branches, and is only gathered before the outermost statements.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::tokens::{Token, Tokens};

/// `units` are the header and the body, and `names` the SIMD functions that they mention.
pub(super) fn mark<'a>(units: &mut [Tokens<'a>; 2], mut names: FxHashSet<&'a str>, has_fibers: bool) {
    while units.iter().any(|unit| add_callers(unit, &mut names)) {}
    for unit in units.iter_mut().filter(|_| has_fibers) {
        mark_scopes(unit, &names);
    }
    let body = &mut units[1];
    let mut start = statement_end(body, 0);
    while !body.at(start).is_empty() {
        let end = statement_end(body, start);
        // A macro may hide the start of a statement, which these would go on with.
        if calls(body, start..end, &names) && body.at(start) != "else" && !ends_do(body, start) {
            body.0[start - 1].suffix += &format!(" UNIPOOL_CONVERGE({})", 2 * start + 1);
        }
        start = end;
    }
}

fn calls(unit: &Tokens, mut tokens: Range<usize>, names: &FxHashSet<&str>) -> bool {
    tokens.any(|index| names.contains(unit.at(index)))
}

/// Adds the functions and macros that use one of `names`, and says whether any was new.
fn add_callers<'a>(unit: &Tokens<'a>, names: &mut FxHashSet<&'a str>) -> bool {
    let count = names.len();
    for line in unit.0.iter().flat_map(Token::directives).map(Tokens::of_directive) {
        if line.at(1) == "define" && calls(&line, line.indices(), names) {
            names.insert(line.at(2));
        }
    }
    for body in unit.indices() {
        let name = unit.function_name(body).filter(|name| name.starts_with(super::tokens::is_word_letter));
        names.extend(name.filter(|_| calls(unit, body..unit.skip(body), names)));
    }
    names.len() > count
}

fn mark_scopes(unit: &mut Tokens, names: &FxHashSet<&str>) {
    for index in unit.indices() {
        let (keyword, place) = (unit.at(index), 2 * index + 2);
        if unit.0[index].output.is_empty() {
            continue;
        }
        if unit.function_name(index).is_some() && calls(unit, index..unit.skip(index), names) {
            unit.0[index].suffix += " UNIPOOL_FUNCTION";
        }
        let is_statement =
            matches!(keyword, "if" | "else" | "for" | "while" | "do" | "switch") && !ends_do(unit, index);
        if !is_statement || !calls(unit, index..statement_end(unit, index), names) {
            continue;
        }
        let scope = format!(" UNIPOOL_STATEMENT({place}) ");
        match keyword {
            "else" => unit.0[index].suffix += &scope,
            _ => unit.0[index].prefix += &scope,
        }
        let last_of_head = match keyword {
            "for" | "while" => unit.partner(index + 1),
            "do" => Some(index),
            _ => None,
        };
        if let Some(last) = last_of_head {
            unit.0[last].suffix += " UNIPOOL_TURN ";
        }
    }
}

/// Whether `index` is the `while` of a `do`. A loop without a body has no turns to count, and passes for one.
fn ends_do(unit: &Tokens, index: usize) -> bool {
    unit.at(index) == "while" && unit.at(unit.skip(index + 1)) == ";"
}

/// The token after the statement that starts at `index`.
fn statement_end(unit: &Tokens, mut index: usize) -> usize {
    // For each statement that the current one is inside: whether an `else` may follow, or else a `while` must.
    let mut open = Vec::new();
    loop {
        index = match unit.at(index) {
            "if" => {
                open.push(true);
                unit.skip(index + 1 + usize::from(unit.at(index + 1) == "constexpr"))
            }
            "do" => {
                open.push(false);
                index + 1
            }
            "for" | "while" | "switch" | "_Pragma" => unit.skip(index + 1),
            "else" => index + 1,
            // A macro that unrolls it.
            _ if unit.is_word(index) && matches!(unit.at(index + 1), "for" | "while") => index + 1,
            _ => {
                let mut end = if unit.at(index) == "{" { unit.skip(index) } else { simple_end(unit, index) };
                loop {
                    match open.pop() {
                        None => return end,
                        Some(true) if unit.at(end) == "else" => break end,
                        Some(true) => {}
                        Some(false) => end = simple_end(unit, end),
                    }
                }
            }
        };
    }
}

fn simple_end(unit: &Tokens, mut index: usize) -> usize {
    while !matches!(unit.at(index), "" | ";" | "}") {
        index = unit.skip(index);
    }
    index + 1
}
