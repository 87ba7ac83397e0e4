//! Householder QR.

use unipool_ir::Result;

use super::is_batched;
use super::library::{Libraries, Workspace, check, data_type, form};
use super::matrices::{Magnitudes, Matrices, Part, Scaling};
use crate::arguments::{Divisor, FormQ};
use crate::launcher::Launcher;

/// Gives a status for each matrix, which is zero if it has its results.
pub(super) fn factor<'a>(
    on: Launcher<'a>,
    a: &Matrices<'a>,
    q: &Matrices,
    r: &Matrices,
    doubtful: Option<&Matrices>,
) -> Result<Matrices<'a>> {
    let [count, rows, columns] = a.shape();
    let steps = rows.min(columns);
    // Scaling a column of `a` scales that of `R`, and leaves `Q` as it is.
    let (magnitudes, work) = Magnitudes::normalise(on, a, Part::Whole, true, doubtful)?;
    let scales = Matrices::by_columns(on, a.dtype(), [count, steps, 1])?;
    geqrf(on, &work, &scales)?;
    magnitudes.copy(on, &work.corner(steps, columns), Part::Upper, Scaling::Up, r)?;
    if is_batched(a) {
        let arguments = FormQ {
            reflections: work.argument(),
            scales: scales.at(0),
            q: q.argument(),
            count: count * steps,
            rows,
            columns: Divisor::new(steps),
        };
        work.launch(on, c"form_q", count * steps, &arguments)?;
    } else {
        let reflections = work.corner(rows, steps);
        orgqr(on, &reflections, &scales)?;
        reflections.copy(on, Part::Whole, q)?;
    }
    let statuses = a.statuses(on)?;
    on.clear(&statuses.0)?;
    q.check_orthonormal(on, &statuses, doubtful.is_some()).map(|()| statuses)
}

fn geqrf(on: Launcher, a: &Matrices, scales: &Matrices) -> Result<()> {
    let [count, m, n] = a.shape();
    let tables = if is_batched(a) { Some([a.addresses(on)?, scales.addresses(on)?]) } else { None };
    let Libraries { blas, solver, blas_handle, handle, parameters, .. } = Libraries::after(on)?;
    if let Some([matrices, scales]) = tables {
        let geqrf = form(a.dtype(), [blas.cublasSgeqrfBatched, blas.cublasDgeqrfBatched]);
        let [count, m, n] = a.shape().map(|length| length as i32);
        // SAFETY: the tables name `count` matrices of this shape and dtype, and room for their scales.
        return check(unsafe { geqrf(blas_handle, m, n, matrices, m, scales, &mut 0, count) });
    }
    let (kind, status) = (data_type(a.dtype()), a.statuses(on)?.at(0));
    let (measure, geqrf) = (solver.cusolverDnXgeqrf_bufferSize, solver.cusolverDnXgeqrf);
    // SAFETY: it writes two sizes.
    let Workspace { device, bytes, mut host } = Workspace::new(on, |device, host| unsafe {
        measure(handle, parameters, m, n, kind, a.at(0), m, kind, scales.at(0), kind, device, host)
    })?;
    let (host, host_bytes) = (host.as_mut_ptr(), host.len());
    (0..count).try_for_each(|index| {
        let (a, tau) = (a.at(index), scales.at(index));
        // SAFETY: the matrix has this shape and type, and the workspace is as large as it asked.
        check(unsafe {
            geqrf(
                handle, parameters, m, n, kind, a, m, kind, tau, kind, device, bytes, host, host_bytes,
                status,
            )
        })
    })
}

/// Replaces the reflections with their product.
fn orgqr(on: Launcher, a: &Matrices, scales: &Matrices) -> Result<()> {
    let [_, m, n] = a.shape().map(|length| length as i32);
    let (dtype, status) = (a.dtype(), a.statuses(on)?.at(0));
    let Libraries { solver, handle, .. } = Libraries::after(on)?;
    let measure = form(dtype, [solver.cusolverDnSorgqr_bufferSize, solver.cusolverDnDorgqr_bufferSize]);
    let orgqr = form(dtype, [solver.cusolverDnSorgqr, solver.cusolverDnDorgqr]);
    // SAFETY: it writes one count.
    let measure = |size| unsafe { measure(handle, m, n, n, a.at(0), m, scales.at(0), size) };
    let (work, size) = Workspace::of_elements(on, dtype, measure)?;
    (0..a.count()).try_for_each(|index| {
        // SAFETY: the matrix has this shape and dtype, and the workspace is as large as it asked.
        check(unsafe { orgqr(handle, m, n, n, a.at(index), m, scales.at(index), work, size, status) })
    })
}
