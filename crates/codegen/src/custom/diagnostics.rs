//! Explains why a user's kernel did not compile.

use unipool_ir::{Error, KernelSource, error};

/// Later errors mostly follow from the first.
const SHOWN_LINES: usize = 24;

/// The error for a compiler's `log`, which quotes the user's own line.
pub fn compile_error(code: &KernelSource, log: &str) -> Error {
    let lines = || log.lines().filter(|line| !line.trim().is_empty());
    let first_error = lines().find(|line| line.contains("error"));
    // An error inside a template of ours comes with the line that asked for it.
    let quote = first_error.into_iter().chain(lines()).find_map(|line| quote(code, line)).unwrap_or_default();
    let shown: Vec<&str> = lines().take(SHOWN_LINES).collect();
    error!(Runtime, "[{}] {} does not compile.{quote}\n{}", code.language.op(), code.name, shown.join("\n"))
}

/// GCC and Clang write `source:3:14`; NVRTC writes `source(3)` or `at line 3 of source`.
fn quote(code: &KernelSource, message: &str) -> Option<String> {
    [("source", &code.source), ("header", &code.header)].into_iter().find_map(|(file, text)| {
        let leading = message.strip_prefix(file).and_then(|rest| rest.strip_prefix([':', '(']));
        let trailing = || message.strip_suffix(file)?.strip_suffix(" of ")?.rsplit(' ').next();
        let number: usize = leading.or_else(trailing)?.split([':', ')']).next()?.parse().ok()?;
        Some(format!(
            " Line {number} of its {file} is `{}`.",
            text.lines().nth(number.checked_sub(1)?)?.trim()
        ))
    })
}
