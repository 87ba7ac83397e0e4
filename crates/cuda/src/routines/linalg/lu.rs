//! LU factorisation with partial pivoting, and what follows from it.

use unipool_ir::{Dtype, Result, Scalar};
use unipool_runtime::Operand;

use super::library::{Libraries, Workspace, check, form};
use super::matrices::{Magnitudes, Matrices, Part, Scaling};
use super::{SMALL, is_batched, threads_for_each};
use crate::arguments::{
    BlockLu, Determinant, Divisor, PermuteRows, RowOrder, SmallLu, SmallSubstitute, ZeroPivots,
};
use crate::launcher::Launcher;
use crate::memory::address;

/// The results of `Linalg::Lu`.
pub(super) struct Lu<'a> {
    pub factors: Matrices<'a>,
    pub pivots: Matrices<'a>,
    pub order: Matrices<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Triangle {
    Lower,
    UnitLower,
    Upper,
}

impl<'a> Lu<'a> {
    /// Factors square matrices into scratch memory.
    pub(super) fn of(on: Launcher<'a>, a: &Matrices) -> Result<Self> {
        let [count, side, _] = a.shape();
        let rows = || Matrices::by_columns(on, Dtype::U32, [count, side, 1]);
        let factors = Matrices::by_columns(on, a.dtype(), a.shape())?;
        let factors = if side <= SMALL { factors.transposed() } else { factors };
        let lu = Self { factors, pivots: rows()?, order: rows()? };
        lu.factor(on, a).map(|()| lu)
    }

    pub(super) fn factor(&self, on: Launcher, a: &Matrices) -> Result<()> {
        let [count, rows, columns] = a.shape();
        let steps = rows.min(columns);
        let (pivots, order) = (self.pivots.at(0), self.order.at(0));
        if rows.max(columns) <= SMALL {
            const WARPS: usize = 4;
            let arguments = SmallLu {
                a: a.argument(),
                factors: self.factors.argument(),
                pivots,
                order,
                count,
                rows,
                columns,
            };
            return on.blocks(&a.module(&[]), c"small_lu", count.div_ceil(WARPS), 32 * WARPS, &arguments);
        }
        let in_place = self.factors.lies_by_columns();
        let work =
            if in_place { self.factors.clone() } else { Matrices::by_columns(on, a.dtype(), a.shape())? };
        let swaps = Matrices::by_columns(on, Dtype::I32, [count, steps, 1])?;
        let magnitudes = Magnitudes::new(on, a, Part::Whole, false, &work)?;
        getrf(on, &work, &swaps)?;
        // Both libraries can lose a NaN.
        magnitudes.copy(on, &work, Part::Whole, Scaling::Keep, &self.factors)?;
        let arguments = RowOrder {
            swaps: swaps.at(0),
            pivots,
            order,
            count: count * rows,
            steps,
            rows: Divisor::new(rows),
        };
        a.launch(on, c"row_order", count * rows, &arguments)
    }

    pub(super) fn determinant(&self, on: Launcher, out: &Operand) -> Result<()> {
        let [count, side, _] = self.factors.shape();
        let arguments = Determinant {
            factors: self.factors.argument(),
            pivots: self.pivots.at(0),
            out: address(out),
            count,
            side,
        };
        self.factors.launch(on, c"determinant", count, &arguments)
    }

    /// Solves for the right sides `b`, or for the identity.
    pub(super) fn solve(&self, on: Launcher, b: Option<&Operand>, x: &Matrices) -> Result<()> {
        let [_, rows, columns] = x.shape();
        let arguments = PermuteRows {
            from: b.map_or(0, address),
            order: self.order.at(0),
            to: x.at(0),
            count: x.size(),
            columns: Divisor::new(columns),
            rows: Divisor::new(rows),
        };
        x.launch(on, c"permute_rows", x.size(), &arguments)?;
        substitute(on, &self.factors, Triangle::UnitLower, x)?;
        substitute(on, &self.factors, Triangle::Upper, x)
    }
}

fn getrf(on: Launcher, a: &Matrices, swaps: &Matrices) -> Result<()> {
    let [count, m, n] = a.shape().map(|length| length as i32);
    if m != n && is_batched(a) {
        let arguments =
            BlockLu { a: a.argument(), swaps: swaps.at(0), rows: m as usize, columns: n as usize };
        return on.blocks(&a.module(&[]), c"block_lu", a.count(), threads_for_each(on, a), &arguments);
    }
    let (dtype, statuses) = (a.dtype(), a.statuses(on)?);
    let table = is_batched(a).then(|| a.addresses(on)).transpose()?;
    let Libraries { blas, solver, blas_handle, handle, .. } = Libraries::after(on)?;
    if let Some(table) = table {
        let getrf = form(dtype, [blas.cublasSgetrfBatched, blas.cublasDgetrfBatched]);
        // SAFETY: the table names `count` matrices of this side and dtype, and each has its swaps and a status.
        return check(unsafe { getrf(blas_handle, n, table, n, swaps.at(0), statuses.at(0), count) });
    }
    let measure = form(dtype, [solver.cusolverDnSgetrf_bufferSize, solver.cusolverDnDgetrf_bufferSize]);
    let getrf = form(dtype, [solver.cusolverDnSgetrf, solver.cusolverDnDgetrf]);
    // SAFETY: it writes one count.
    let (work, _) =
        Workspace::of_elements(on, dtype, |size| unsafe { measure(handle, m, n, a.at(0), m, size) })?;
    (0..a.count()).try_for_each(|index| {
        // SAFETY: the matrix has this shape and dtype, and the workspace is as large as it asked.
        check(unsafe { getrf(handle, m, n, a.at(index), m, work, swaps.at(index), statuses.at(index)) })
    })
}

/// Gives a status for each matrix, which is zero unless its diagonal has a zero.
pub(super) fn zero_pivots<'a>(on: Launcher<'a>, a: &Matrices<'a>) -> Result<Matrices<'a>> {
    let ([count, side, _], statuses) = (a.shape(), a.statuses(on)?);
    let arguments = ZeroPivots { a: a.argument(), statuses: statuses.at(0), count, side };
    a.launch(on, c"zero_pivots", 32 * count, &arguments).map(|()| statuses)
}

/// Solves in place with one triangle of `a`. The right sides `x` lie by rows.
pub(super) fn substitute(on: Launcher, a: &Matrices, triangle: Triangle, x: &Matrices) -> Result<()> {
    let [count, side, columns] = x.shape();
    let (upper, unit) = (triangle == Triangle::Upper, triangle == Triangle::UnitLower);
    if side <= SMALL {
        let arguments = SmallSubstitute {
            a: a.argument(),
            x: x.argument(),
            count: count * columns,
            side,
            upper,
            unit,
            columns: Divisor::new(columns),
        };
        return on.threads(&x.module(&[a]), c"small_substitute", count * columns, &arguments);
    }
    // cuBLAS sees the transpose of whatever lies by rows, so it solves from the right, except for one column.
    let right = columns > 1;
    let [m, n] = if right { [columns as i32, side as i32] } else { [side as i32, 1] };
    let [right, upper, transposed, unit] =
        [right, upper == a.lies_by_columns(), right == a.lies_by_columns(), unit].map(i32::from);
    let (side, one) = (side as i32, Scalar::from_i128(1, a.dtype()).bits());
    let tables = if is_batched(a) { Some([a.addresses(on)?, x.addresses(on)?]) } else { None };
    let Libraries { blas, blas_handle: handle, .. } = Libraries::after(on)?;
    if let Some([a, b]) = tables {
        let trsm = form(x.dtype(), [blas.cublasStrsmBatched, blas.cublasDtrsmBatched]);
        // SAFETY: the tables name `count` matrices each, of these shapes and this dtype.
        return check(unsafe {
            trsm(handle, right, upper, transposed, unit, m, n, &one, a, side, b, m, count as i32)
        });
    }
    let trsm = form(x.dtype(), [blas.cublasStrsm_v2, blas.cublasDtrsm_v2]);
    (0..count).try_for_each(|index| {
        // SAFETY: the matrices have these shapes and this dtype.
        check(unsafe {
            trsm(handle, right, upper, transposed, unit, m, n, &one, a.at(index), side, x.at(index), m)
        })
    })
}
