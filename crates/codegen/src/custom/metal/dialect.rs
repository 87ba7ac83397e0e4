//! What Metal adds to C++: address spaces, attributes, its own literals, and swizzles.

use rustc_hash::FxHashMap;

use super::Context;
use super::tokens::Tokens;

const ASSIGNMENTS: [&str; 11] = ["=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="];

pub(super) fn rewrite(unit: &mut Tokens, context: &Context) {
    for index in unit.indices() {
        let output = match unit.at(index) {
            "device" | "thread" => Some(String::new()),
            "constant" => Some(if is_const(unit, index) { "" } else { "const" }.to_owned()),
            "threadgroup" => threadgroup(unit, index).map(str::to_owned),
            "[" if unit.at(index + 1) == "[" => {
                unit.erase(index..unit.skip(index));
                None
            }
            // `(float4){..}` is Clang's way to write `float4{..}`.
            "(" if is_compound_literal(unit, index) => {
                unit.erase([index, index + 2]);
                None
            }
            name if matches!(unit.before(index), "." | "->") && !context.members.contains(name) => {
                swizzle(name, unit.at(index + 1))
            }
            text => literal(text),
        };
        if let Some(output) = output.filter(|_| !unit.0[index].output.is_empty()) {
            unit.0[index].output = output.into();
        }
    }
    drop_repeated_overloads(unit);
}

/// The names that are declared directly in a structure.
pub(super) fn members<'a>(unit: &Tokens<'a>) -> Vec<&'a str> {
    let is_structure = |brace: usize| {
        let head = unit.statement_start(brace)..brace;
        unit.at(brace) == "{"
            && unit.function_name(brace).is_none()
            && head.into_iter().any(|index| matches!(unit.at(index), "struct" | "class" | "union"))
    };
    let is_member = |&index: &usize| {
        swizzle(unit.at(index), "").is_some() && unit.0[index].parent.is_some_and(is_structure)
    };
    unit.indices().filter(is_member).map(|index| unit.at(index)).collect()
}

fn is_compound_literal(unit: &Tokens, index: usize) -> bool {
    matches!(unit.before(index), "=" | "(" | "," | "return")
        && unit.is_word(index + 1)
        && [unit.at(index + 2), unit.at(index + 3)] == [")", "{"]
}

/// Whether the words around `index` make its declaration constant already.
fn is_const(unit: &Tokens, index: usize) -> bool {
    let is_word = |&index: &usize| unit.is_word(index);
    let mut around = (0..index).rev().take_while(is_word).chain((index..).take_while(is_word));
    around.any(|index| matches!(unit.at(index), "const" | "constexpr"))
}

/// It gives a variable its storage, and means nothing in the type of a pointer or reference. In a macro that may
/// not show, and then it stays for the compiler to refuse.
fn threadgroup(unit: &Tokens, index: usize) -> Option<&'static str> {
    let is_parameter = unit.0[index].parent.is_some_and(|parent| unit.at(parent) == "(");
    let is_alias =
        (unit.statement_start(index)..index).any(|index| matches!(unit.at(index), "using" | "typedef"));
    let mut next = index + 1;
    loop {
        match unit.at(next) {
            _ if is_parameter || is_alias => return Some(""),
            "(" if matches!(unit.before(next), "decltype" | "alignas" | "__attribute__") => {}
            "*" | "&" | "&&" | "(" | ">" | "{" => return Some(""),
            "[" | ";" | "," | "=" => return Some(if next == index + 1 { "" } else { "UNIPOOL_THREADGROUP" }),
            "" => return None,
            _ => {}
        }
        next = unit.skip_template(next);
    }
}

/// Metal has no `double`, so `1.0` is a `float`; `1.0h` is a `half` and `1.0bf` a `bfloat`.
fn literal(text: &str) -> Option<String> {
    if !text.trim_start_matches('.').starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let text = text.to_ascii_lowercase();
    let is_float = if text.starts_with("0x") { text.contains('p') } else { text.contains(['.', 'e']) };
    let digits = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    match &text[digits.len()..] {
        "" if is_float => Some(format!("{digits}f")),
        "h" if is_float => Some(format!("::unipool::half({digits}f)")),
        "bf" if is_float => Some(format!("::unipool::bfloat({digits}f)")),
        _ => None,
    }
}

/// What stands for the member `name` of a vector, which `next` follows.
fn swizzle(name: &str, next: &str) -> Option<String> {
    let digits = |letters: &str| {
        name.chars().rev().map(|letter| Some(letters.find(letter)? + 1)).collect::<Option<Vec<_>>>()
    };
    let digits = digits("xyzw").or_else(|| digits("rgba")).filter(|_| next != "(")?;
    let number = digits.iter().take(4).fold(0, |number, digit| 10 * number + digit);
    match digits.len() {
        1 => Some("xyzw"[number - 1..number].to_owned()),
        2..=4 if ASSIGNMENTS.contains(&next) => Some(format!("template swizzled<{number}>()")),
        2..=4 => Some(format!("template swizzle<{number}>()")),
        _ => None,
    }
}

/// Overloads that differ only in their address spaces have become one function.
fn drop_repeated_overloads(unit: &mut Tokens) {
    let mut seen = FxHashMap::default();
    for body in unit.indices() {
        if unit.function_name(body).is_none()
            || unit.0[body].parent.is_some_and(|outer| unit.function_name(outer).is_some())
        {
            continue;
        }
        let definition = unit.statement_start(body)..unit.skip(body);
        let tokens = &unit.0[definition.clone()];
        let written: Vec<&str> = tokens.iter().map(|token| token.text).collect();
        let output =
            tokens.iter().filter(|token| !token.output.is_empty()).map(|token| token.output.to_string());
        let first =
            seen.entry((unit.0[body].parent, output.collect::<Vec<_>>())).or_insert_with(|| written.clone());
        if *first != written {
            unit.erase(definition);
        }
    }
}
