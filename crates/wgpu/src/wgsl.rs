//! Writes whole shaders: generated kernels, and the frame around hand-written ones.
//!
//! Every operand is bound as words. Elements of 8 or 16 bits are written with atomics, which keep
//! their neighbours, unless a thread owns whole words.

use std::fmt::Write;

use unipool_codegen::{Access, Dialect, Variant, WORKGROUP, emit, function_name};
use unipool_ir::{BinaryOp, Dtype, Expr, Scalar, UnaryOp};

use crate::library::{self, suffix, type_name};

/// How a shader sees one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    pub dtype: Dtype,
    pub atomic: bool,
}

/// Whether WGSL can compute `expr` from operands of `dtype`.
pub(crate) fn knows(expr: Expr, dtype: Dtype) -> bool {
    match expr {
        _ if dtype != Dtype::F64 => true,
        Expr::Unary(op, _) => library::has(&function_name(op), dtype),
        Expr::Binary(op, ..) => library::has(&function_name(op), dtype),
        _ => true,
    }
}

/// The shader of a generated kernel. Its arguments are a zero, the variant's, and two words a constant.
pub(crate) fn generated(variant: &Variant, software: bool) -> String {
    let binding = |(index, &(dtype, access)): (usize, &(Dtype, Access))| {
        let owned = dtype.size() * if access == Access::Packed { variant.width } else { 1 };
        Binding { dtype, atomic: index >= variant.inputs && owned < 4 }
    };
    let dialect = Wgsl(variant.operands().iter().enumerate().map(binding).collect());
    let body = emit(variant, &dialect);
    let (mut fields, mut code) = (String::new(), String::new());
    variant.arguments(|argument| _ = write!(fields, "{argument}: i32, "));
    for index in 0..variant.constants {
        _ = write!(fields, "constant{index}_low: u32, constant{index}_high: u32, ");
    }
    for (name, dtype, length) in &body.shared {
        _ = writeln!(code, "var<workgroup> {name}: array<{}, {length}>;", type_name(*dtype));
    }
    _ = writeln!(code, "fn run(thread: i32, group: i32, part: i32) {{\n{}}}", body.text);
    dialect.frame(&fields, &code, software)
}

/// The operands of a shader, and the way to spell operations on them.
pub(crate) struct Wgsl(pub Vec<Binding>);

impl Wgsl {
    /// A shader whose `code` defines `run`, with these `fields` after the zero in its arguments.
    pub(crate) fn frame(&self, fields: &str, code: &str, software: bool) -> String {
        let mut text = format!("const SOFTWARE = {software};\nstruct Arguments {{ zero: u32, {fields} }}\n");
        text += "@group(0) @binding(0) var<uniform> p: Arguments;\n";
        for (index, Binding { atomic, .. }) in self.0.iter().enumerate() {
            // Two ranges of one buffer may be bound at once only if both are writable.
            let word = if *atomic { "atomic<u32>" } else { "u32" };
            _ = writeln!(
                text,
                "@group(0) @binding({}) var<storage, read_write> m{index}: array<{word}>;",
                index + 1
            );
        }
        _ = writeln!(
            text,
            "{code}\n@compute @workgroup_size({WORKGROUP})\n\
             fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) at: vec3u, \
             @builtin(num_workgroups) grid: vec3u) {{ run(i32(thread), i32(at.x + at.z * grid.x), i32(at.y)); }}"
        );
        let linked = library::link(text);
        if linked.contains("f64") { format!("enable wgpu_f64;\n{linked}") } else { linked }
    }

    fn word(&self, operand: usize, index: &str) -> String {
        if self.0[operand].atomic {
            format!("atomicLoad(&m{operand}[{index}])")
        } else {
            format!("m{operand}[{index}]")
        }
    }
}

fn call(name: &str, dtype: Dtype, arguments: &str) -> String {
    format!("{name}_{}({arguments})", suffix(dtype))
}

fn decoded(dtype: Dtype, low: &str, high: &str) -> String {
    call("decode", dtype, &if dtype.size() == 8 { format!("vec2u({low}, {high})") } else { low.to_owned() })
}

impl Dialect for Wgsl {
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
        call("fit", op.dtype(dtype).unwrap_or(dtype), &call(&function_name(op), dtype.widened(), a))
    }

    fn binary(&self, op: BinaryOp, dtype: Dtype, a: &str, b: &str) -> String {
        call(
            "fit",
            op.dtype(dtype).unwrap_or(dtype),
            &call(&function_name(op), dtype.widened(), &format!("{a}, {b}")),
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

    fn quotient(&self, index: &str, length: &str) -> String {
        format!("i32(u32({index}) / u32({length}))")
    }

    fn load(&self, operand: usize, at: &str, width: usize, name: &str) -> (String, Vec<String>) {
        let dtype = self.0[operand].dtype;
        let (size, mut statements) = (dtype.size(), String::new());
        let first =
            if size < 4 { format!("({at} >> {}u)", 2 / size) } else { format!("{at} * {}", size / 4) };
        // A pack of less than a word may start anywhere in one.
        let shift =
            if size * width < 4 { format!(" >> (u32({at} * {}) & 31u)", 8 * size) } else { String::new() };
        for word in 0..(size * width).div_ceil(4) {
            _ = write!(
                statements,
                "let {name}_{word} = {}{shift}; ",
                self.word(operand, &format!("{first} + {word}"))
            );
        }
        let value = |byte: usize| {
            decoded(
                dtype,
                &format!("{name}_{} >> {}u", byte / 4, byte % 4 * 8),
                &format!("{name}_{}", byte / 4 + 1),
            )
        };
        (statements, (0..width).map(|point| value(point * size)).collect())
    }

    fn store(&self, operand: usize, at: &str, values: &[String]) -> String {
        let Binding { dtype, atomic } = self.0[operand];
        let (size, bits) = (dtype.size(), 8 * dtype.size());
        let joined = |values: &[String]| {
            let placed = |(point, value): (usize, &String)| {
                format!("({} << {}u)", call("encode", dtype, value), point * bits)
            };
            values.iter().enumerate().map(placed).collect::<Vec<_>>().join(" | ")
        };
        let first =
            if size < 4 { format!("({at} >> {}u)", 2 / size) } else { format!("{at} * {}", size / 4) };
        if atomic {
            let (word, mask) = (format!("&m{operand}[{first}]"), (1u64 << (bits * values.len())) - 1);
            let shift = format!("(u32({at} * {bits}) & 31u)");
            return format!(
                "atomicAnd({word}, ~({mask}u << {shift})); atomicOr({word}, ({}) << {shift});",
                joined(values)
            );
        }
        let write = |(index, values): (usize, &[String])| match size {
            8 => format!(
                "{{ let words = {}; m{operand}[{first} + {}] = words.x; m{operand}[{first} + {}] = words.y; }} ",
                call("encode", dtype, &values[0]),
                2 * index,
                2 * index + 1
            ),
            _ => format!("m{operand}[{first} + {index}] = {}; ", joined(values)),
        };
        values.chunks((4 / size).max(1)).enumerate().map(write).collect()
    }

    fn barrier(&self) -> &'static str {
        "workgroupBarrier();"
    }
}
