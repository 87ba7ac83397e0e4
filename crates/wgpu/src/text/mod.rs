//! Writes whole shaders: generated kernels, and the frame around hand-written ones.

#[cfg(feature = "check-msl")]
mod check_metal;
pub(crate) mod library;
mod unroll;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Write;

use unipool_codegen::{Argument, Dialect, Variant, emit};
use unipool_ir::{BinaryOp, Dtype, Scalar, UnaryOp, variant_name};

#[cfg(feature = "check-msl")]
pub(crate) use self::check_metal::check_metal;
use self::library::{suffix, type_name};
pub(crate) use self::unroll::unroll;
use crate::generated::Generated;
use crate::operand::{Binding, decoded};
use crate::profile::Profile;

/// Visits the integer arguments of a generated kernel. WGSL has no wide product to divide with.
pub(crate) fn arguments(variant: &Variant, mut visit: impl FnMut(Argument)) {
    variant.arguments(|argument| {
        if !matches!(
            argument,
            Argument::Magic(..) | Argument::Shift(..) | Argument::RunMagic | Argument::RunShift
        ) {
            visit(argument);
        }
    });
}

/// The shader of a generated kernel. Its arguments are a zero, the variant's, and two words a constant.
pub(crate) fn generated(shader: &Generated, profile: &Profile) -> String {
    let (variant, members) = (&shader.variant, shader.members);
    let dialect = Wgsl { members, ..Wgsl::new(&shader.bindings, shader.threads, profile) };
    let body = emit(variant, &dialect);
    let (mut fields, mut code) = (Vec::new(), String::new());
    arguments(variant, |argument| fields.push(format!("{argument}: i32")));
    for index in 0..variant.constants {
        fields.extend(["low", "high"].map(|half| format!("constant{index}_{half}: u32")));
    }
    for (name, dtype, length) in &body.shared {
        _ = writeln!(code, "var<workgroup> {name}: array<{}, {length}>;", type_name(*dtype));
    }
    let head = if members == 1 { "run(" } else { "run_member(p: Arguments, " };
    _ = writeln!(code, "fn {head}thread: i32, group: i32, part: i32) {{\n{}}}", body.text);
    dialect.frame(&fields, 4 + 4 * fields.len(), &code)
}

/// The operands of a shader, and the way to spell operations on them.
pub(crate) struct Wgsl<'a> {
    bindings: &'a [Binding],
    profile: &'a Profile,
    /// Those of a workgroup.
    threads: usize,
    /// The kernels that share the grid.
    members: usize,
    /// The definitions that folds over lanes have asked for.
    folds: RefCell<BTreeSet<String>>,
}

impl<'a> Wgsl<'a> {
    pub(crate) fn new(bindings: &'a [Binding], threads: usize, profile: &'a Profile) -> Self {
        Self { bindings, profile, threads, members: 1, folds: RefCell::default() }
    }

    /// Defines `name(value, thread, lanes)`, the fold of a `holder` over so many neighbouring threads by
    /// the expression `joined` of `a` and `b`. All threads of a workgroup must call it together.
    pub(crate) fn define_fold(&self, name: &str, holder: &str, joined: &str) {
        let (code, parts) = if self.profile.subgroups {
            (include_str!("../shaders/frame/fold_subgroups.wgsl"), self.threads / 4)
        } else {
            (include_str!("../shaders/frame/fold_plain.wgsl"), self.threads)
        };
        let code = unroll(code, &[]).replace("FOLD", name).replace("VALUE", holder);
        self.folds.borrow_mut().extend([
            format!("{code}fn {name}_two(a: {holder}, b: {holder}) -> {holder} {{ return {joined}; }}\n"),
            format!("var<workgroup> parts_{holder}: array<{holder}, {parts}>;\n"),
        ]);
    }

    /// A shader whose `code` defines `run`. Its arguments are a zero and `fields`, so many `bytes` in all.
    pub(crate) fn frame(self, fields: &[String], bytes: usize, code: &str) -> String {
        let Profile { software, halves, immediate_bytes, .. } = *self.profile;
        let mut text = format!("const SOFTWARE = {software};\nconst HALVES = {halves};\n");
        _ = writeln!(text, "const THREADS = {};", self.threads);
        _ = writeln!(text, "struct Arguments {{ zero: u32, {} }}", fields.join(", "));
        if self.members > 1 {
            _ = writeln!(text, "const MEMBERS = {};", self.members);
            text += include_str!("../shaders/frame/horizontal.wgsl");
        } else if bytes <= immediate_bytes {
            text += "var<immediate> p: Arguments;\n";
        } else {
            text += "@group(1) @binding(0) var<uniform> p: Arguments;\n";
        }
        let mut next = 0;
        for (index, binding) in self.bindings.iter().enumerate() {
            text += &binding.declare(index, &mut next, self.members, self.profile);
        }
        text.extend(self.folds.into_inner());
        text += code;
        text += if text.contains("subgroup_width") {
            include_str!("../shaders/frame/main_subgroups.wgsl")
        } else {
            include_str!("../shaders/frame/main_plain.wgsl")
        };
        let linked = library::link(text);
        let extensions = [
            ("f64", "wgpu_f64"),
            ("= f16;", "f16"),
            ("coop_mat", "wgpu_cooperative_matrix"),
            ("binding_array", "wgpu_binding_array"),
        ];
        let used = extensions.into_iter().filter(|(sign, _)| linked.contains(sign));
        used.map(|(_, name)| format!("enable {name};\n")).collect::<String>() + &linked
    }
}

/// Whether the subgroups of every device can exchange a value of `dtype`.
pub(crate) fn is_exchanged(dtype: Dtype) -> bool {
    dtype != Dtype::Bool && dtype.size() <= 4
}

fn call(name: &str, dtype: Dtype, arguments: &str) -> String {
    format!("{name}_{}({arguments})", suffix(dtype))
}

impl Dialect for Wgsl<'_> {
    fn type_name(&self, dtype: Option<Dtype>) -> &'static str {
        dtype.map_or("i32", type_name)
    }

    fn declare(&self, name: &str, type_name: &str, value: &str) -> String {
        format!("var {name}: {type_name} = {value};")
    }

    fn literal(&self, value: Scalar) -> String {
        decoded(
            value.dtype(),
            &format!("{}u ^ p.zero", value.bits() as u32),
            &format!("{}u", value.bits() >> 32),
        )
    }

    fn constant(&self, index: usize, dtype: Dtype) -> String {
        decoded(dtype, &format!("p.constant{index}_low"), &format!("p.constant{index}_high"))
    }

    fn unary(&self, op: UnaryOp, dtype: Dtype, a: &str) -> String {
        call("fit", op.dtype(dtype).unwrap_or(dtype), &call(&variant_name(op), dtype.widened(), a))
    }

    fn binary(&self, op: BinaryOp, dtype: Dtype, a: &str, b: &str) -> String {
        call(
            "fit",
            op.dtype(dtype).unwrap_or(dtype),
            &call(&variant_name(op), dtype.widened(), &format!("{a}, {b}")),
        )
    }

    fn cast(&self, from: Dtype, to: Dtype, a: &str) -> String {
        match (from.widened(), to) {
            _ if from == to => a.to_owned(),
            (from, Dtype::Bool) => call("is_nonzero", from, a),
            (Dtype::C64, _) => self.cast(Dtype::F32, to, &format!("{a}.x")),
            (from, Dtype::C64) => format!("vec2f({}, 0.0)", self.cast(from, Dtype::F32, a)),
            (from, _) if from.is_float() && to.is_integer() => {
                call(&format!("saturate_{}", suffix(from)), to, a)
            }
            // Widening and changing the sign at once would leave open which comes first.
            (from, Dtype::U64) if from.is_signed() => format!("u64(i64({a}))"),
            (from, Dtype::I64) if from.is_unsigned() => format!("i64(u64({a}))"),
            _ => call("fit", to, &format!("{}({a})", type_name(to))),
        }
    }

    fn select(&self, condition: &str, yes: &str, no: &str) -> String {
        format!("select({no}, {yes}, {condition})")
    }

    fn threefry(&self, name: &str, key: [&str; 2], counters: [&str; 2]) -> String {
        format!("let {name} = threefry({}, vec2u({}));", key.join(", "), counters.join(", "))
    }

    fn quotient(&self, index: &str, length: &str, _: &str) -> String {
        format!("i32(u32({index}) / u32({length}))")
    }

    fn load(&self, operand: usize, at: &str, width: usize, name: &str) -> (String, Vec<String>) {
        self.bindings[operand].load(operand, at, width, name)
    }

    fn store(&self, operand: usize, at: &str, values: &[String]) -> String {
        self.bindings[operand].store(operand, at, values)
    }

    fn barrier(&self) -> &'static str {
        "workgroupBarrier();"
    }

    fn fold_lanes(&self, op: BinaryOp, dtype: Dtype, value: &str) -> Option<String> {
        (self.profile.subgroups && is_exchanged(dtype)).then(|| {
            let name = format!("fold_{}_of_{}s", variant_name(op), suffix(dtype));
            self.define_fold(&name, type_name(dtype), &self.binary(op, dtype, "a", "b"));
            format!("{name}({value}, thread, p.lanes)")
        })
    }
}
