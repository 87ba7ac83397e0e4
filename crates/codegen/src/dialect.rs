//! What differs between the languages of generated kernels.

use unipool_ir::{BinaryOp, Dtype, Scalar, UnaryOp};

/// Spells the pieces of a kernel. Expressions and statements are plain text; `if`, `while`, `min`,
/// assignment and arithmetic on indices are taken to be as in C.
///
/// The language's frame around the [`Body`](crate::Body) defines the indices `thread`, `group` and
/// `part`, and `p`, whose fields are the [`Argument`](crate::Argument)s.
pub trait Dialect {
    /// The type that holds a value of `dtype`, or without one an index.
    fn type_name(&self, dtype: Option<Dtype>) -> &'static str;

    /// A statement that declares a variable of that type.
    fn declare(&self, name: &str, type_name: &str, value: &str) -> String;

    /// A value known when the kernel is written.
    fn literal(&self, value: Scalar) -> String;

    /// A value that the kernel is passed.
    fn constant(&self, index: usize, dtype: Dtype) -> String;

    /// An operation on a value of `dtype`, rounded to its own dtype.
    fn unary(&self, op: UnaryOp, dtype: Dtype, a: &str) -> String;

    /// An operation on two values of `dtype`, rounded to its own dtype.
    fn binary(&self, op: BinaryOp, dtype: Dtype, a: &str, b: &str) -> String;

    /// A statement that does the same for two points at once, if the language can, and their values. `name` is free
    /// for a variable.
    fn binary_pair(
        &self,
        _op: BinaryOp,
        _dtype: Dtype,
        _sides: [[&str; 2]; 2],
        _name: &str,
    ) -> Option<(String, [String; 2])> {
        None
    }

    /// A conversion, as [`Expr::Cast`](unipool_ir::Expr::Cast) defines it.
    fn cast(&self, from: Dtype, to: Dtype, a: &str) -> String;

    /// Like [`Dialect::binary_pair`], for a conversion.
    fn cast_pair(
        &self,
        _from: Dtype,
        _to: Dtype,
        _pair: [&str; 2],
        _name: &str,
    ) -> Option<(String, [String; 2])> {
        None
    }

    /// One of two values.
    fn select(&self, condition: &str, yes: &str, no: &str) -> String;

    /// A statement that declares `name` as Threefry-2x32 of two `uint32` under a key. Its words are `name.x` and `name.y`.
    fn threefry(&self, name: &str, key: [&str; 2], counters: [&str; 2]) -> String;

    /// An index, not negative, divided by the argument `length`. The names of its divisor's parts start with `stem`.
    fn quotient(&self, index: &str, length: &str, stem: &str) -> String;

    /// Statements that read `width` elements of an operand from index `at`, and the values of those.
    /// Any variable that they need has a name that starts with `name`.
    fn load(&self, operand: usize, at: &str, width: usize, name: &str) -> (String, Vec<String>);

    /// Statements that write one value, or a pack of them, to an operand from index `at`.
    fn store(&self, operand: usize, at: &str, values: &[String]) -> String;

    /// A statement that asks for `count` elements from index `at` to be cached, if the language can.
    fn prefetch(&self, _operand: usize, _at: &str, _count: &str) -> String {
        String::new()
    }

    /// A statement that waits for the whole workgroup.
    fn barrier(&self) -> &'static str;

    /// The fold of `value` over the `p.lanes` neighbouring threads of a slot, if the language has a
    /// faster way to it than workgroup memory. Before it runs again there is a barrier.
    fn fold_lanes(&self, _op: BinaryOp, _dtype: Dtype, _value: &str) -> Option<String> {
        None
    }
}
