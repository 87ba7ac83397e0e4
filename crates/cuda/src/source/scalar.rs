//! Spells operations on single values.

use unipool_ir::{BinaryOp, Dtype, Scalar, UnaryOp, variant_name};

use super::element_type;

/// The type that holds a value.
pub(super) fn value_type(dtype: Dtype) -> &'static str {
    if dtype == Dtype::Bool { "bool" } else { element_type(dtype.widened()) }
}

/// Rounds a value that was computed in a wider type.
fn fitted(dtype: Option<Dtype>, value: String) -> String {
    match dtype {
        Some(dtype) if dtype.is_half() => format!("fit<{}>({value})", element_type(dtype)),
        _ => value,
    }
}

pub(super) fn literal(value: Scalar) -> String {
    format!("from_bits<{}>({:#x}ull)", element_type(value.dtype()), value.bits())
}

pub(super) fn unary(op: UnaryOp, dtype: Dtype, a: &str) -> String {
    use UnaryOp::{Rsqrt, Sigmoid, Sqrt, Tanh};
    let family =
        if dtype == Dtype::BF16 && matches!(op, Sqrt | Rsqrt | Sigmoid | Tanh) { "bf16" } else { "op" };
    fitted(op.dtype(dtype), format!("{family}_{}({a})", variant_name(op)))
}

pub(super) fn binary(op: BinaryOp, dtype: Dtype, a: &str, b: &str) -> String {
    let family = if (dtype, op) == (Dtype::BF16, BinaryOp::Divide) { "bf16" } else { "op" };
    fitted(op.dtype(dtype), format!("{family}_{}({a}, {b})", variant_name(op)))
}

pub(super) fn cast(from: Dtype, to: Dtype, a: &str) -> String {
    match (from, to) {
        _ if from == to => a.to_owned(),
        (_, Dtype::Bool) => format!("is_nonzero({a})"),
        (Dtype::C64, _) => cast(Dtype::F32, to, &format!("{a}.re")),
        (_, Dtype::C64) => format!("op_complex(f32({a}), 0)"),
        _ if from.is_float() && to.is_integer() => format!("saturate_to<{}>({a})", element_type(to)),
        _ => fitted(Some(to), format!("{}({a})", value_type(to))),
    }
}
