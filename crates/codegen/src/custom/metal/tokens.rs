//! C++ as tokens that can be edited in place. Any text has some: what is wrong with it is for the compiler to say.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

/// Operators of several letters, the longest first. `>>` stays apart, since it may close two templates.
const OPERATORS: [&str; 21] = [
    "<<=", ">>=", "::", "->", "<<", "<=", ">=", "==", "!=", "&&", "||", "++", "--", "+=", "-=", "*=", "/=",
    "%=", "&=", "|=", "^=",
];

pub(super) fn is_word_letter(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// What lies between tokens.
pub(super) enum Gap<'a> {
    Space(&'a str),
    /// A line for the preprocessor, and what is written for it.
    Directive(&'a str, Cow<'a, str>),
}

pub(super) struct Token<'a> {
    pub gaps: Vec<Gap<'a>>,
    /// As the user wrote it.
    pub text: &'a str,
    /// What is written for it, between `prefix` and `suffix`.
    pub output: Cow<'a, str>,
    pub prefix: String,
    pub suffix: String,
    /// The other bracket of its pair.
    pub partner: Option<usize>,
    /// The opening bracket around it.
    pub parent: Option<usize>,
}

/// The last token is empty, and holds the gaps at the end.
pub(super) struct Tokens<'a>(pub Vec<Token<'a>>);

impl<'a> Token<'a> {
    pub(super) fn directives(&self) -> impl Iterator<Item = &'a str> {
        self.gaps.iter().filter_map(|gap| if let Gap::Directive(line, _) = gap { Some(*line) } else { None })
    }
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self::read(text, true)
    }

    /// Those of a line for the preprocessor, from its `#` on.
    pub(super) fn of_directive(line: &'a str) -> Self {
        Self::read(line, false)
    }

    fn read(mut rest: &'a str, has_directives: bool) -> Self {
        let (mut tokens, mut gaps, mut open) = (Vec::<Token>::new(), Vec::new(), Vec::<usize>::new());
        loop {
            let space = space_length(rest);
            if space > 0 {
                gaps.push(Gap::Space(rest.split_off_front(space)));
                continue;
            }
            if has_directives && rest.starts_with('#') {
                let line = rest.split_off_front(directive_length(rest));
                gaps.push(Gap::Directive(line, line.into()));
                continue;
            }
            let (text, index) = (rest.split_off_front(token_length(rest)), tokens.len());
            let closes = |&mut opener: &mut usize| {
                matches!((tokens[opener].text, text), ("(", ")") | ("[", "]") | ("{", "}"))
            };
            let partner = open.pop_if(closes);
            if let Some(opener) = partner {
                tokens[opener].partner = Some(index);
            }
            let (gaps, parent, (prefix, suffix)) =
                (std::mem::take(&mut gaps), open.last().copied(), Default::default());
            tokens.push(Token { gaps, text, output: text.into(), prefix, suffix, partner, parent });
            match text {
                "" => return Self(tokens),
                "(" | "[" | "{" => open.push(index),
                _ => {}
            }
        }
    }

    pub(super) fn indices(&self) -> Range<usize> {
        0..self.0.len() - 1
    }

    /// The text of a token, or nothing beyond either end.
    pub(super) fn at(&self, index: usize) -> &'a str {
        self.0.get(index).map_or("", |token| token.text)
    }

    pub(super) fn before(&self, index: usize) -> &'a str {
        self.at(index.wrapping_sub(1))
    }

    pub(super) fn is_word(&self, index: usize) -> bool {
        self.at(index).starts_with(|first: char| is_word_letter(first) && !first.is_ascii_digit())
    }

    pub(super) fn partner(&self, index: usize) -> Option<usize> {
        self.0.get(index)?.partner
    }

    /// The token after `index`, or after the brackets that it opens.
    pub(super) fn skip(&self, index: usize) -> usize {
        self.partner(index).map_or(index, |partner| partner.max(index)) + 1
    }

    /// Like [`Tokens::skip`], and past a template's arguments too: those hold no operator that only values take.
    pub(super) fn skip_template(&self, index: usize) -> usize {
        let (mut depth, mut next) = (0, index);
        while self.at(index) == "<" && self.is_word(index.wrapping_sub(1)) {
            match self.at(next) {
                "<" => depth += 1,
                ">" if depth == 1 => return next + 1,
                ">" => depth -= 1,
                "" | ";" | "?" | ":" | "&&" | "||" | "=" | ")" | "]" | "{" | "}" => break,
                _ => {}
            }
            next = self.skip(next);
        }
        self.skip(index)
    }

    /// The first token of the statement or declaration that holds `index`.
    pub(super) fn statement_start(&self, index: usize) -> usize {
        (0..index).rfind(|&index| matches!(self.at(index), ";" | "{" | "}")).map_or(0, |end| end + 1)
    }

    /// If `index` opens the body of a function or lambda, its name.
    pub(super) fn function_name(&self, index: usize) -> Option<&'a str> {
        let end = self.partner(index).filter(|_| self.at(index) == "{")?;
        let is_qualifier = |at: usize| {
            matches!(
                self.at(at),
                "const" | "mutable" | "noexcept" | "thread" | "device" | "threadgroup" | "constant" | "->"
            ) || self.before(at) == "->"
        };
        let last = (0..index).rfind(|&at| !is_qualifier(at)).filter(|&at| self.at(at) == ")")?;
        let mut name = self.partner(last)?.checked_sub(1)?;
        if matches!(self.at(name), "]" | ")") {
            // `name = [&](`, or `operator()(`.
            name = self.partner(name)?.checked_sub(if self.at(name) == "]" { 2 } else { 1 })?;
        }
        let is_statement = matches!(self.at(name), "if" | "constexpr" | "for" | "while" | "switch");
        (!is_statement && (index..end).any(|at| self.at(at) == ";")).then(|| self.at(name))
    }

    /// Every name, those in macros too.
    pub(super) fn all_words(&self) -> impl Iterator<Item = &'a str> {
        let macros = self.0.iter().flat_map(Token::directives).filter(|line| !line.contains("include"));
        let in_macros = macros.flat_map(|line| Self::of_directive(line).0).map(|token| token.text);
        self.0.iter().map(|token| token.text).chain(in_macros)
    }

    pub(super) fn erase(&mut self, tokens: impl IntoIterator<Item = usize>) {
        tokens.into_iter().for_each(|index| self.0[index].output = "".into());
    }

    /// What is written for some tokens, on one line.
    pub(super) fn join(&self, tokens: Range<usize>) -> String {
        let spaced =
            |token: &Token| format!("{}{}", if token.gaps.is_empty() { "" } else { " " }, token.output);
        self.0[tokens].iter().map(spaced).collect()
    }
}

impl fmt::Display for Tokens<'_> {
    fn fmt(&self, text: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|Token { gaps, output, prefix, suffix, .. }| {
            gaps.iter().try_for_each(|gap| match gap {
                Gap::Space(space) => text.write_str(space),
                Gap::Directive(_, line) => text.write_str(line),
            })?;
            write!(text, "{prefix}{output}{suffix}")
        })
    }
}

trait SplitOffFront<'a> {
    fn split_off_front(&mut self, length: usize) -> &'a str;
}

impl<'a> SplitOffFront<'a> for &'a str {
    fn split_off_front(&mut self, length: usize) -> &'a str {
        let front;
        (front, *self) = self.split_at(length);
        front
    }
}

/// That of the blank, comment or continued line at the start of `text`, if there is one.
fn space_length(text: &str) -> usize {
    match text.as_bytes() {
        [b'/', b'/', ..] => text.find('\n').unwrap_or(text.len()),
        [b'/', b'*', ..] => text[2..].find("*/").map_or(text.len(), |end| end + 4),
        [b'\\', b'\n', ..] => 2,
        [b'\\', b'\r', b'\n', ..] => 3,
        _ => text.len() - text.trim_start().len(),
    }
}

fn directive_length(text: &str) -> usize {
    let mut length = 0;
    while let Some(letter) = text[length..].chars().next().filter(|&letter| letter != '\n') {
        let rest = &text[length..];
        length += if letter.is_whitespace() {
            letter.len_utf8()
        } else {
            space_length(rest).max(token_length(rest))
        };
    }
    length
}

fn token_length(text: &str) -> usize {
    let until = |ends: &dyn Fn(usize, char) -> bool| {
        text.char_indices().skip(1).find(|&(at, letter)| ends(at, letter)).map_or(text.len(), |(at, _)| at)
    };
    match text.as_bytes() {
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => until(&|at, letter| match letter {
            '+' | '-' => !text[..at].ends_with(['e', 'E', 'p', 'P']),
            _ => !is_word_letter(letter) && letter != '.' && letter != '\'',
        }),
        &[quote @ (b'"' | b'\''), ..] => {
            let is_escaped =
                |at: usize| text[..at].bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1;
            let end = until(&|at, letter| (letter == char::from(quote) || letter == '\n') && !is_escaped(at));
            end + usize::from(text.as_bytes().get(end) == Some(&quote))
        }
        _ if text.starts_with(is_word_letter) => until(&|_, letter| !is_word_letter(letter)),
        _ => OPERATORS
            .iter()
            .find(|known| text.starts_with(**known))
            .map_or(until(&|_, _| true), |known| known.len()),
    }
}
