//! The structures of `kernels/linalg/`.

use super::declare::structs;
use super::{Divisor, Report};
use crate::driver::Address;

structs! {
    struct Matrices { data: Address, matrix_stride: isize, row_stride: isize, column_stride: isize }

    struct Convert {
        from: Matrices, to: Matrices, exponents: Address, exponent_stride: usize, dithered: Address,
        part: usize, scaling: usize, by_columns: bool, count: usize, inner: Divisor, outer: Divisor,
    }
    struct Addresses { out: Address, first: Address, stride: isize, count: usize }
    struct Probe {
        a: Matrices, from: Address, to: Address, statuses: Address,
        count: usize, columns: usize, tolerance: usize, rows: Divisor,
    }
    struct FirstFailure { statuses: Address, count: usize, report: Report }

    struct SmallLu {
        a: Matrices, factors: Matrices, pivots: Address, order: Address, count: usize, rows: usize, columns: usize,
    }
    struct BlockLu { a: Matrices, swaps: Address, rows: usize, columns: usize }
    struct RowOrder { swaps: Address, pivots: Address, order: Address, count: usize, steps: usize, rows: Divisor }
    struct ZeroPivots { a: Matrices, statuses: Address, count: usize, side: usize }
    struct Determinant { factors: Matrices, pivots: Address, out: Address, count: usize, side: usize }
    struct PermuteRows { from: Address, order: Address, to: Address, count: usize, columns: Divisor, rows: Divisor }
    struct SmallSubstitute {
        a: Matrices, x: Matrices, count: usize, side: usize, upper: bool, unit: bool, columns: Divisor,
    }

    struct SemiDefinite { a: Matrices, factor: Matrices, statuses: Address, work: Address, count: usize, side: usize }
    struct FormQ { reflections: Matrices, scales: Address, q: Matrices, count: usize, rows: usize, columns: Divisor }
    struct Jacobi {
        a: Address, u: Address, v: Address, rotations: Address, values: Address, statuses: Address,
        rows: usize, columns: usize, u_columns: usize,
    }
}
