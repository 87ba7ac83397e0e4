//! Generated kernels: the frame around a body, and the dialect that spells it.

use std::fmt::Write;

use unipool_codegen::{Dialect, Strategy, Variant, WORKGROUP, emit};
use unipool_ir::{BinaryOp, Dtype, Scalar, UnaryOp, variant_name};

use super::{element_type, start};

/// How many launches the kernel of a small map takes at once: those of queries and keys, or of keys and values.
pub(crate) fn bundle_room(variant: &Variant) -> Option<usize> {
    let Variant { strategy, width, unroll, wide, ranks, tracks, .. } = variant;
    let is_small = (*strategy, *width, *unroll, *wide) == (Strategy::Map, 1, 1, false);
    (is_small && ranks[0] <= 4 && tracks.len() <= 6).then_some(2)
}

/// The kernel `fused` of a variant. It takes each operand's address, each constant's bits, and then
/// the variant's arguments.
pub(crate) fn generated(variant: &Variant) -> String {
    let dialect = Cuda(variant);
    let body = emit(variant, &dialect);
    let mut text = start(variant.wide) + "struct Arguments {\n";
    for (index, &(dtype, _)) in variant.operands().iter().enumerate() {
        _ = write!(text, "{}* m{index}; ", element_type(dtype));
    }
    (0..variant.constants).for_each(|index| _ = write!(text, "u64 constant{index}; "));
    variant.arguments(|argument| _ = write!(text, "I {argument}; "));
    let by_rows = matches!(variant.strategy, Strategy::Rows | Strategy::HeldRows);
    let threads = if by_rows && variant.program.revisits_rows() { 1024 } else { WORKGROUP };
    let (parameter, own) = match bundle_room(variant) {
        Some(room) => (
            format!("GRID_CONSTANT Bundle<Arguments, {room}> bundle"),
            "const auto [p, block] = bundle.own();",
        ),
        None => ("Arguments p".to_owned(), "const u32 block = blockIdx.x;"),
    };
    _ = writeln!(
        text,
        "\n}};\nextern \"C\" __global__ void __launch_bounds__({threads}) fused(const {parameter}) {{\n{own}"
    );
    for (name, dtype, length) in &body.shared {
        _ = writeln!(text, "__shared__ {} {name}[{length}];", dialect.type_name(Some(*dtype)));
    }
    text + "const I thread = threadIdx.x, group = block, part = blockIdx.y;\nfollow();\n" + &body.text + "}\n"
}

struct Cuda<'a>(&'a Variant);

/// Rounds a value that was computed in a wider type.
fn fitted(dtype: Option<Dtype>, value: String) -> String {
    match dtype {
        Some(dtype) if dtype.is_half() => format!("fit<{}>({value})", element_type(dtype)),
        _ => value,
    }
}

impl Dialect for Cuda<'_> {
    fn type_name(&self, dtype: Option<Dtype>) -> &'static str {
        dtype.map_or("I", |dtype| if dtype == Dtype::Bool { "bool" } else { element_type(dtype.widened()) })
    }

    fn declare(&self, name: &str, type_name: &str, value: &str) -> String {
        format!("{type_name} {name} = {value};")
    }

    fn literal(&self, value: Scalar) -> String {
        format!("from_bits<{}>({:#x}ull)", element_type(value.dtype()), value.bits())
    }

    fn constant(&self, index: usize, dtype: Dtype) -> String {
        format!("from_bits<{}>(p.constant{index})", element_type(dtype))
    }

    fn unary(&self, op: UnaryOp, dtype: Dtype, a: &str) -> String {
        fitted(op.dtype(dtype), format!("op_{}({a})", variant_name(op)))
    }

    fn binary(&self, op: BinaryOp, dtype: Dtype, a: &str, b: &str) -> String {
        fitted(op.dtype(dtype), format!("op_{}({a}, {b})", variant_name(op)))
    }

    fn cast(&self, from: Dtype, to: Dtype, a: &str) -> String {
        match (from, to) {
            _ if from == to => a.to_owned(),
            (_, Dtype::Bool) => format!("is_nonzero({a})"),
            (Dtype::C64, _) => self.cast(Dtype::F32, to, &format!("{a}.re")),
            (_, Dtype::C64) => format!("op_complex(f32({a}), 0)"),
            _ if from.is_float() && to.is_integer() => format!("saturate_to<{}>({a})", element_type(to)),
            _ => fitted(Some(to), format!("{}({a})", self.type_name(Some(to)))),
        }
    }

    fn select(&self, condition: &str, yes: &str, no: &str) -> String {
        format!("({condition} ? {yes} : {no})")
    }

    fn quotient(&self, index: &str, length: &str) -> String {
        format!("quotient({index}, {length}, {length}_magic, {length}_shift)")
    }

    fn load(&self, operand: usize, at: &str, width: usize, name: &str) -> (String, Vec<String>) {
        let element = element_type(self.0.tracks[operand].0);
        let statement = format!("const auto {name} = load_pack<{width}, {element}>(p.m{operand} + {at});");
        (statement, (0..width).map(|point| format!("decode({name}.items[{point}])")).collect())
    }

    fn store(&self, operand: usize, at: &str, values: &[String]) -> String {
        let element = element_type(self.0.tracks[operand].0);
        let items: Vec<_> = values.iter().map(|value| format!("encode<{element}>({value})")).collect();
        format!("store_pack<{}, {element}>(p.m{operand} + {at}, {{{{{}}}}});", values.len(), items.join(", "))
    }

    fn barrier(&self) -> &'static str {
        "__syncthreads();"
    }

    fn fold_lanes(&self, op: BinaryOp, dtype: Dtype, value: &str) -> Option<String> {
        let join = self.binary(op, dtype, "a", "b");
        Some(format!("fold_lanes({value}, p.lanes, [](auto a, auto b) {{ return {join}; }})"))
    }
}
