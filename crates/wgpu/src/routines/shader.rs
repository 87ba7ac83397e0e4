//! Completes the text of a hand-written shader.
//!
//! A shader sees operand `i` through `load{i}` and `store{i}`, which count elements from the layout's offset;
//! `LAST` stands for the greatest `i`.
//!
//! One that is bound in runs also has `run{i}(place, count)`, an array of vectors of four with zeros after
//! `count` elements, or `put{i}(place, count, values)`; `WHOLE{i}` says that these ignore the count. With cooperative
//! matrices, `octet{i}` reads a run of eight floats, and `VERBATIM{i}` says that it leaves them as they are stored.
//!
//! Its arguments are the fields of `p`. `T` is the type that it computes in, with `key`, and `combine` and
//! `identity` if it folds. `sum_lanes` and `max_lanes` fold a `vec4f` over neighbouring threads. It defines
//! `each(place)`, or `run(thread, group, part)` for itself, and may [`unroll`] its loops.

use std::fmt::Write;
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;
use unipool_codegen::{Dialect, WORKGROUP};
use unipool_ir::{BinaryOp, Dtype};

use super::linear::Programs;
use super::tiles;
use crate::matrices::{Factors, Matrices};
use crate::operand::Binding;
use crate::profile::Profile;
use crate::text::library::{suffix, type_name};
use crate::text::{Wgsl, unroll};

/// The entries of a table of walks that goes with the dispatch on most devices.
pub(super) const SHORT_TABLE: usize = 6;

const EACH: &str = "fn run(thread: i32, group: i32, part: i32) {
    if group * 256 + thread < p.places { each(group * 256 + thread); }
}
";

/// The files of a shader. They are told apart by address, since every dispatch looks them up.
#[derive(Clone, Copy, Eq)]
pub(super) struct Code(pub &'static [&'static str]);

impl PartialEq for Code {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Hash for Code {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

/// Neighbouring elements that a thread takes together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Run {
    pub length: u8,
    /// Whether all runs are complete and aligned, so that they move as vectors.
    pub whole: bool,
}

/// All that the text of a hand-written shader depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    code: Code,
    dtype: Dtype,
    pub(super) fold: Option<BinaryOp>,
    pub(super) tiled: bool,
    pub(super) factors: Option<Factors>,
    pub(super) threads: usize,
    pub(super) bindings: SmallVec<[Binding; 8]>,
    pub(super) runs: SmallVec<[Option<Run>; 8]>,
    pub(super) constants: SmallVec<[(&'static str, usize); 6]>,
    pub(super) names: Vec<&'static str>,
    /// The entries of its table of walks.
    pub(super) table: usize,
    /// What its generated part computes, whose arguments follow the named ones.
    pub(super) programs: Option<Box<Programs>>,
}

impl Shader {
    pub(super) fn new(code: Code, dtype: Dtype) -> Self {
        let (bindings, runs, constants) = Default::default();
        Self {
            code,
            dtype,
            fold: None,
            tiled: false,
            factors: None,
            threads: WORKGROUP,
            bindings,
            runs,
            constants,
            names: Vec::with_capacity(32),
            table: 0,
            programs: None,
        }
    }

    pub(crate) fn bindings(&self) -> &[Binding] {
        &self.bindings
    }

    pub(crate) fn matrices(&self) -> Option<Matrices> {
        self.factors.map(|factors| factors.matrices)
    }

    pub(crate) fn text(&self, profile: &Profile) -> String {
        let (dialect, wide) = (Wgsl::new(&self.bindings, self.threads, profile), self.dtype.widened());
        let mut code = format!("alias T = {};\n", type_name(wide));
        _ = writeln!(code, "fn key(x: T) -> vec2u {{ return key_{}(x); }}", suffix(wide));
        let joined = self.fold.map_or("b".into(), |op| dialect.binary(op, wide, "a", "b"));
        _ = writeln!(code, "fn combine(a: T, b: T) -> T {{ return {joined}; }}");
        if let Some(nothing) = self.fold.and_then(|op| op.identity(wide)) {
            _ = writeln!(code, "fn identity() -> T {{ return {}; }}", dialect.literal(nothing));
        }
        for (index, (binding, run)) in self.bindings.iter().zip(&self.runs).enumerate() {
            code += &elements(index, binding);
            code.extend(run.map(|run| runs(index, binding, run)));
            code.extend(run.zip(self.matrices()).and_then(|(run, kind)| octets(index, binding, run, kind)));
        }

        let (constants, mut written) = (&self.constants, self.code.0.concat());
        written.extend(self.factors.into_iter().flat_map(Factors::code));
        if self.tiled {
            let is_quantized = constants.iter().any(|&(name, _)| name == "BITS");
            written += &tiles::code(self.factors.is_some(), is_quantized);
        }
        let mut written = written.replace("LAST", &(self.bindings.len() - 1).to_string());
        written.extend(self.programs.as_ref().map(|programs| programs.text(&dialect, &self.runs)));
        constants.iter().for_each(|(name, value)| _ = writeln!(code, "const {name} = {value};"));
        code += &unroll(&written, constants);
        code += if self.names.contains(&"places") { EACH } else { "" };
        for (name, joined) in [("sum_lanes", "a + b"), ("max_lanes", "max(a, b)")] {
            if written.contains(name) {
                dialect.define_fold(name, "vec4f", joined);
            }
        }

        let offsets = (0..self.bindings.len()).map(|index| format!("offset{index}: i32"));
        let mut fields: Vec<_> =
            offsets.chain(self.names.iter().map(|name| format!("{name}: i32"))).collect();
        if let Some(programs) = &self.programs {
            programs.arguments(|argument| fields.push(argument.field()));
        }
        let mut bytes = 4 + 4 * fields.len();
        // Immediate arguments cannot be arrays.
        if self.table == SHORT_TABLE {
            fields.extend((0..SHORT_TABLE).map(|at| format!("entry{at}: vec4i")));
            let chosen = (1..SHORT_TABLE)
                .fold("p.entry0".to_owned(), |rest, at| format!("select({rest}, p.entry{at}, at == {at})"));
            _ = writeln!(code, "fn table(at: i32) -> vec4i {{ return {chosen}; }}");
            bytes = bytes.next_multiple_of(16) + 16 * SHORT_TABLE;
        } else if self.table > 0 {
            fields.push(format!("entries: array<vec4i, {}>", self.table));
            code += "fn table(at: i32) -> vec4i { return p.entries[at]; }\n";
            bytes = usize::MAX;
        }
        dialect.frame(&fields, bytes, &code)
    }
}

/// The functions that reach one element of an operand.
fn elements(index: usize, binding: &Binding) -> String {
    let (holder, at) = (type_name(binding.dtype), format!("let at = place + p.offset{index};"));
    let (read, values) = binding.load(index, "at", 1, "word");
    let mut code =
        format!("fn load{index}(place: i32) -> {holder} {{ {at} {read} return {}; }}\n", values[0]);
    if binding.can_store(1) {
        let write = binding.store(index, "at", &["value".into()]);
        _ = writeln!(code, "fn store{index}(place: i32, value: {holder}) {{ {at} {write} }}");
    }
    code
}

/// The function that reaches a run of them.
fn runs(index: usize, binding: &Binding, Run { length, whole }: Run) -> String {
    let (holder, length) = (type_name(binding.dtype), usize::from(length));
    let (mut code, at) =
        (format!("const WHOLE{index} = {whole};\n"), format!("let at = place + p.offset{index};"));
    if binding.written {
        let values: Vec<_> = (0..length).map(|point| format!("values[{point}]")).collect();
        let one =
            |(point, value)| format!("if {point} < count {{ store{index}(place + {point}, {value}); }} ");
        let write = if whole {
            at + &binding.store(index, "at", &values)
        } else {
            values.iter().enumerate().map(one).collect()
        };
        _ = writeln!(code, "fn put{index}(place: i32, count: i32, values: vec4<{holder}>) {{ {write} }}");
        return code;
    }
    let one =
        |point| format!("select({holder}(), load{index}(place + min({point}, count - 1)), {point} < count)");
    let (read, mut values) = if whole {
        binding.load(index, "at", length, "word")
    } else {
        (String::new(), (0..length).map(one).collect())
    };
    values.resize(length.next_multiple_of(4), format!("{holder}()"));
    let quads: Vec<_> = values.chunks(4).map(|quad| format!("vec4({})", quad.join(", "))).collect();
    let signature =
        format!("fn run{index}(place: i32, count: i32) -> array<vec4<{holder}>, {}>", quads.len());
    _ = writeln!(code, "{signature} {{ {at} {read} return array({}); }}", quads.join(", "));
    code
}

/// The function that reads a run of eight floats for matrices.wgsl, if the operand is bound so.
fn octets(index: usize, binding: &Binding, run: Run, matrices: Matrices) -> Option<String> {
    let verbatim = run.whole && binding.dtype.is_half() && binding.dtype == matrices.dtype;
    let body = if verbatim {
        let (read, words) = binding.as_words().load(index, "at", 4, "word");
        let octet = format!("Octet(vec4u({}), array<vec4f, 2>())", words.join(", "));
        format!("let at = (place + p.offset{index}) >> 1u; {read} return {octet};")
    } else {
        format!("return Octet(vec4u(), run{index}(place, count));")
    };
    let signature = format!("fn octet{index}(place: i32, count: i32) -> Octet");
    (run.length == 8 && binding.dtype.is_float())
        .then(|| format!("const VERBATIM{index} = {verbatim};\n{signature} {{ {body} }}\n"))
}
