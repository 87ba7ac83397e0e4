//! Completes the text of a hand-written shader.
//!
//! A shader sees operand `i` through `load{i}` and `store{i}`, which count elements from the layout's offset.
//! One that is bound in runs also has `run{i}(place, count)`, an array of vectors of four with zeros after
//! `count` elements, or `put{i}(place, count, values)`; `WHOLE{i}` says that these ignore the count.
//!
//! Its arguments are the fields of `p`. `T` is the type that it computes in, with `key`, and `combine` and
//! `identity` if it folds. `sum_lanes` and `max_lanes` fold a `vec4f` over neighbouring threads. It defines
//! `each(place)`, or `run(thread, group, part)` for itself, and may [`unroll`] its loops.

use std::fmt::Write;
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;
use unipool_codegen::Dialect;
use unipool_ir::{BinaryOp, Dtype};

use super::linear::Programs;
use crate::operand::Binding;
use crate::profile::{Matrices, Profile};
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

    pub(crate) fn text(&self, profile: &Profile) -> String {
        let (dialect, wide) = (Wgsl::new(&self.bindings, profile), self.dtype.widened());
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
        }

        let (mut constants, mut written) = (self.constants.to_vec(), self.code.0.concat());
        if self.tiled {
            written += &self.multiplier(profile, &mut constants);
        }
        written.extend(self.programs.as_ref().map(|programs| programs.text(&dialect, &self.runs)));
        constants.iter().for_each(|(name, value)| _ = writeln!(code, "const {name} = {value};"));
        code += &unroll(&written, &constants);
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

    /// The code that multiplies tiles: with cooperative matrices, if a tile is eight by eight of those.
    fn multiplier(&self, profile: &Profile, constants: &mut Vec<(&str, usize)>) -> String {
        let fits = |matrices: &Matrices| constants.contains(&("SPAN", matrices.side / 8));
        let Some(Matrices { side, dtype, subgroups }) = profile.matrices_for(self.dtype).filter(fits) else {
            return include_str!("../shaders/product/tiles_plain.wgsl").to_owned();
        };
        constants.extend([("TEAMS", subgroups), ("DOWN", 16 / subgroups)]);
        let mut code = format!("alias Factor = {};\n", suffix(dtype));
        for (name, scalar, role) in [("Left", "Factor", 'A'), ("Right", "Factor", 'B'), ("Sums", "f32", 'C')]
        {
            _ = writeln!(code, "alias {name} = coop_mat{side}x{side}<{scalar}, {role}>;");
        }
        code + include_str!("../shaders/product/tiles_cooperative.wgsl")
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
