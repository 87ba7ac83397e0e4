//! The functions that shaders can call, of which each shader is given only those that it uses.
//!
//! WGSL has neither overloads nor generics, so a function's name ends in a dtype, as in `add_i8`. A
//! definition can serve a class of dtypes by ending in `SIGNED`, `UNSIGNED`, `INTEGER`, `FLOAT` or
//! `ANY` instead; the most specific one is taken. Within it those words stand for the dtype, `T` for
//! its type, `U` for the unsigned type as wide, `WIDTH` for the bits of `T`, `BITS` for those of the
//! dtype, and `LEAST` and `GREATEST` for its bounds; `LOWEST` is the first as a float, and `BEYOND`
//! the float just past the second.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use unipool_ir::Dtype;

const SOURCES: [&str; 7] = [
    include_str!("../shaders/library/elements.wgsl"),
    include_str!("../shaders/library/operations.wgsl"),
    include_str!("../shaders/library/random.wgsl"),
    include_str!("../shaders/library/singles.wgsl"),
    include_str!("../shaders/library/doubles.wgsl"),
    include_str!("../shaders/library/special.wgsl"),
    include_str!("../shaders/library/walk.wgsl"),
];

static DEFINITIONS: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
    let starts =
        SOURCES.iter().flat_map(|source| source.match_indices("\nfn ").map(|(at, _)| &source[at + 1..]));
    let definition = |text: &'static str| {
        let line = text.lines().next()?;
        let end = if line.ends_with('}') { line.len() } else { text.find("\n}")? + 2 };
        Some((&text[3..text.find('(')?], &text[..end]))
    };
    starts.filter_map(definition).collect()
});

/// How the names of functions on `dtype` end.
pub(crate) fn suffix(dtype: Dtype) -> String {
    format!("{dtype:?}").to_lowercase()
}

/// The type that holds a value of `dtype`.
pub(crate) fn type_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::Bool => "bool",
        Dtype::U8 | Dtype::U16 | Dtype::U32 => "u32",
        Dtype::I8 | Dtype::I16 | Dtype::I32 => "i32",
        Dtype::F16 | Dtype::BF16 | Dtype::F32 => "f32",
        Dtype::U64 => "u64",
        Dtype::I64 => "i64",
        Dtype::F64 => "f64",
        Dtype::C64 => "vec2f",
    }
}

/// `shader` followed by the definition of each function that it needs.
pub(crate) fn link(mut shader: String) -> String {
    let (mut seen, mut scanned) = (HashSet::new(), 0);
    while scanned < shader.len() {
        let calls = words(&shader[scanned..]).filter_map(|word| word.strip_suffix('('));
        let added: String = calls.filter(|name| seen.insert(name.to_string())).filter_map(define).collect();
        scanned = shader.len();
        shader += &added;
    }
    shader
}

/// Pieces of `text` that are each a name, perhaps empty, and the one character after it.
pub(crate) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
}

fn classes(dtype: Dtype) -> &'static [&'static str] {
    match dtype {
        _ if dtype.is_signed() => &["SIGNED", "INTEGER", "ANY"],
        _ if dtype.is_unsigned() => &["UNSIGNED", "INTEGER", "ANY"],
        _ if dtype.is_float() => &["FLOAT", "ANY"],
        _ => &["ANY"],
    }
}

fn generic(name: &str, dtype: Dtype) -> Option<&'static str> {
    classes(dtype).iter().find_map(|class| DEFINITIONS.get(&*format!("{name}_{class}")).copied())
}

fn define(name: &str) -> Option<String> {
    if let Some(text) = DEFINITIONS.get(name) {
        return Some(format!("{text}\n"));
    }
    let (stem, ending) = name.rsplit_once('_')?;
    let dtype = Dtype::ALL.into_iter().find(|&dtype| suffix(dtype) == ending)?;
    let mut text = format!("{}\n", generic(stem, dtype)?);
    for class in classes(dtype) {
        text = text.replace(&format!("_{class}("), &format!("_{ending}("));
    }
    let (holder, width) = (type_name(dtype), 8 * dtype.size().max(4));
    let (least, greatest) = dtype.integer_range().unwrap_or_default();
    let filled = words(&text).map(|word| {
        let (name, after) = word.split_at(word.len() - 1);
        let meaning = match name {
            "T" => holder.to_owned(),
            "U" => format!("u{width}"),
            "WIDTH" => format!("{width}u"),
            "BITS" => format!("{}u", 8 * dtype.size()),
            "LEAST" if least < 0 => format!("(~{holder}({greatest}))"),
            "LEAST" => format!("{holder}(0)"),
            "GREATEST" if dtype == Dtype::U64 => format!("{greatest}lu"),
            "GREATEST" => format!("{holder}({greatest})"),
            "LOWEST" => format!("{least}.0"),
            "BEYOND" => format!("{}.0", greatest + 1),
            _ => name.to_owned(),
        };
        meaning + after
    });
    Some(filled.collect())
}
