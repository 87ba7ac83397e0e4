//! Writes out the short loops of hand-written shaders. WGSL cannot ask for that, and an array stays in
//! registers only if its indices are constants.

const KEYWORD: &str = "unroll ";

/// `code` with each `unroll i < N { .. }` as `N` blocks, in which `i` is a constant. `N` is a number or
/// the name of one of `constants`.
pub(crate) fn unroll(code: &str, constants: &[(&str, usize)]) -> String {
    let Some((before, rest)) = code.split_once(KEYWORD) else { return code.to_owned() };
    let (head, rest) = rest.split_once(" {").expect("an unrolled loop has a body");
    let (name, bound) = head.split_once(" < ").expect("an unrolled loop has a bound");
    let named = || constants.iter().find(|(constant, _)| *constant == bound).map(|&(_, value)| value);
    let count = bound.parse().ok().or_else(named).expect("the bound of an unrolled loop is known");
    let mut depth = 1;
    let end = rest.find(|letter| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        depth == 0
    });
    let (body, after) = rest.split_at(end.expect("the braces match"));
    let body = unroll(body, constants);
    let blocks: String = (0..count).map(|index| format!("{{ const {name} = {index};{body}}}")).collect();
    format!("{before}{blocks}{}", unroll(&after[1..], constants))
}
