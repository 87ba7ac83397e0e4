//! Generated kernels: the frame around a body, and the dialect that spells it.

use std::fmt::Write;

use unipool_codegen::{Dialect, Strategy, Variant, emit};
use unipool_ir::{BinaryOp, Dtype, Scalar, UnaryOp, variant_name};

use super::{element_type, scalar, start};

/// The kernel `fused` of a variant. It takes each operand's address, each constant's bits, and then
/// the variant's arguments.
pub(crate) fn generated(variant: &Variant) -> String {
    kernel(variant, "const Arguments p", "const I group = blockIdx.x, part = blockIdx.y;")
}

/// The kernel `fused` that takes the `Members` of the prelude: up to `capacity` dispatches of a variant.
pub(crate) fn horizontal(variant: &Variant, capacity: usize) -> String {
    let parameter = format!("const GRID_CONSTANT Members<Arguments, {capacity}> members");
    kernel(variant, &parameter, "I group, part;\nconst Arguments& p = members.find(group, part);")
}

/// `place` defines `group` and `part`, and `p` unless that is the parameter.
fn kernel(variant: &Variant, parameter: &str, place: &str) -> String {
    let dialect = Cuda(variant);
    let body = emit(variant, &dialect);
    let mut text = start(variant.wide) + "struct Arguments {\n";
    for (index, &(dtype, _)) in variant.operands().iter().enumerate() {
        _ = write!(text, "{}* m{index}; ", element_type(dtype));
    }
    (0..variant.constants).for_each(|index| _ = write!(text, "u64 constant{index}; "));
    variant.arguments(|argument| _ = write!(text, "I {argument}; "));
    // With one block as its aim, the compiler uses all the registers that a thread can have.
    let blocks = if variant.strategy == Strategy::SummedRows { ", 1" } else { "" };
    let threads = variant.threads;
    _ = writeln!(
        text,
        "\n}};\nextern \"C\" __global__ void __launch_bounds__({threads}{blocks}) fused({parameter}) {{"
    );
    for (name, dtype, length) in &body.shared {
        _ = writeln!(text, "__shared__ {} {name}[{length}];", dialect.type_name(Some(*dtype)));
    }
    text + place + "\nconst I thread = threadIdx.x;\npdl_sync();\n" + &body.text + "}\n"
}

/// The values of a `bf16x2`.
fn halves(pair: &str) -> [String; 2] {
    ["low", "high"].map(|half| format!("{pair}.{half}()"))
}

struct Cuda<'a>(&'a Variant);

impl Dialect for Cuda<'_> {
    fn type_name(&self, dtype: Option<Dtype>) -> &'static str {
        dtype.map_or("I", scalar::value_type)
    }

    fn declare(&self, name: &str, type_name: &str, value: &str) -> String {
        format!("{type_name} {name} = {value};")
    }

    fn literal(&self, value: Scalar) -> String {
        scalar::literal(value)
    }

    fn constant(&self, index: usize, dtype: Dtype) -> String {
        format!("from_bits<{}>(p.constant{index})", element_type(dtype))
    }

    fn unary(&self, op: UnaryOp, dtype: Dtype, a: &str) -> String {
        scalar::unary(op, dtype, a)
    }

    fn binary(&self, op: BinaryOp, dtype: Dtype, a: &str, b: &str) -> String {
        scalar::binary(op, dtype, a, b)
    }

    fn binary_pair(
        &self,
        op: BinaryOp,
        dtype: Dtype,
        sides: [[&str; 2]; 2],
        name: &str,
    ) -> Option<(String, [String; 2])> {
        (dtype == Dtype::BF16 && matches!(op, BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply)).then(
            || {
                let [a, b] = sides.map(|[low, high]| format!("bf16x2::of({low}, {high})"));
                let statement = format!("const auto {name} = op_{}({a}, {b});", variant_name(op));
                (statement, halves(name))
            },
        )
    }

    fn cast(&self, from: Dtype, to: Dtype, a: &str) -> String {
        scalar::cast(from, to, a)
    }

    fn cast_pair(
        &self,
        from: Dtype,
        to: Dtype,
        [low, high]: [&str; 2],
        name: &str,
    ) -> Option<(String, [String; 2])> {
        let statement = format!("const auto {name} = bf16x2::nearest({low}, {high});");
        ((from, to) == (Dtype::F32, Dtype::BF16)).then(|| (statement, halves(name)))
    }

    fn select(&self, condition: &str, yes: &str, no: &str) -> String {
        format!("({condition} ? {yes} : {no})")
    }

    fn threefry(&self, name: &str, key: [&str; 2], counters: [&str; 2]) -> String {
        format!("const uint2 {name} = threefry({}, {});", key.join(", "), counters.join(", "))
    }

    fn quotient(&self, index: &str, length: &str, stem: &str) -> String {
        format!("quotient({index}, {length}, {stem}_magic, {stem}_shift)")
    }

    fn load(&self, operand: usize, at: &str, width: usize, name: &str) -> (String, Vec<String>) {
        if self.0.tracks[operand].0 == Dtype::BF16 && width > 1 {
            let statement = format!(
                "const auto {name} = load_pack<{}>((const bf16x2*)(p.m{operand} + {at}));",
                width / 2
            );
            return (
                statement,
                (0..width / 2).flat_map(|pair| halves(&format!("{name}.items[{pair}]"))).collect(),
            );
        }
        let element = element_type(self.0.tracks[operand].0);
        let statement = format!("const auto {name} = load_pack<{width}, {element}>(p.m{operand} + {at});");
        (statement, (0..width).map(|point| format!("decode({name}.items[{point}])")).collect())
    }

    fn store(&self, operand: usize, at: &str, values: &[String]) -> String {
        if self.0.tracks[operand].0 == Dtype::BF16 && values.len() > 1 {
            let pairs: Vec<_> =
                values.chunks(2).map(|pair| format!("bf16x2::of({})", pair.join(", "))).collect();
            let (count, pairs) = (pairs.len(), pairs.join(", "));
            return format!("store_pack<{count}>((bf16x2*)(p.m{operand} + {at}), {{{{{pairs}}}}});");
        }
        let element = element_type(self.0.tracks[operand].0);
        let items: Vec<_> = values.iter().map(|value| format!("encode_exact<{element}>({value})")).collect();
        format!("store_pack<{}, {element}>(p.m{operand} + {at}, {{{{{}}}}});", values.len(), items.join(", "))
    }

    fn prefetch(&self, operand: usize, at: &str, count: &str) -> String {
        format!("prefetch(p.m{operand} + {at}, {count});")
    }

    fn barrier(&self) -> &'static str {
        "__syncthreads();"
    }

    fn fold_lanes(&self, op: BinaryOp, dtype: Dtype, value: &str) -> Option<String> {
        let join = self.binary(op, dtype, "a", "b");
        Some(format!("fold_once({value}, p.lanes, lane, [](auto a, auto b) {{ return {join}; }})"))
    }
}
