//! Lets `?:` choose between a 16-bit float and another number.
//!
//! Those floats are classes here, which convert both to and from numbers, and C++ calls that ambiguous. So each arm
//! goes through `detail::arm`, which widens such a float unless the other arm has the same type.

use std::ops::Range;

use super::tokens::Tokens;

pub(super) fn rewrite(unit: &mut Tokens) {
    for question in unit.indices() {
        let Some([yes, no]) = arms(unit, question) else { continue };
        for (arm, other) in [(yes.clone(), no.clone()), (no, yes)] {
            // A wrapped `0` would be no null pointer, and `(void)0` is no value.
            if arm.len() == 1 && !unit.is_word(arm.start) || unit.at(arm.start + 1) == "void" {
                continue;
            }
            // Repeating a chain of conditionals would double its length with each link.
            let is_simple = other.clone().all(|index| !matches!(unit.at(index), "?" | "{"));
            let other =
                if is_simple { format!("decltype(({}))", unit.join(other)) } else { "float".to_owned() };
            unit.0[arm.start].prefix += &format!(" ::unipool::detail::arm<{other}>((");
            unit.0[arm.end - 1].suffix += "))";
        }
    }
}

fn arms(unit: &Tokens, question: usize) -> Option<[Range<usize>; 2]> {
    if unit.at(question) != "?" || unit.0[question].output.is_empty() {
        return None;
    }
    // Binding a reference can make an expression no longer constant.
    let is_constant =
        unit.at(unit.statement_start(question)) == "constexpr" && unit.0[question].parent.is_some();
    let colon = arm_end(unit, question + 1).filter(|&end| unit.at(end) == ":" && !is_constant)?;
    let end = arm_end(unit, colon + 1)?;
    let has_directive = unit.0[question + 1..end].iter().any(|token| token.directives().next().is_some());
    Some([question + 1..colon, colon + 1..end])
        .filter(|arms| !has_directive && arms.iter().all(|arm| !arm.is_empty()))
}

/// The token after the arm that starts at `index`; nothing if the arm may end at the `>` of a template.
fn arm_end(unit: &Tokens, mut index: usize) -> Option<usize> {
    let (mut nested, mut has_bracket) = (0, false);
    loop {
        match unit.at(index) {
            "?" => (nested, has_bracket) = (nested + 1, false),
            ":" if nested > 0 => nested -= 1,
            ">" => has_bracket = true,
            "" | ":" | ";" | "," | ")" | "]" | "}" => return (!has_bracket).then_some(index),
            _ => {}
        }
        index = unit.skip_template(index);
    }
}
