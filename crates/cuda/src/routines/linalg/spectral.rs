//! Eigenvalues of Hermitian matrices, and singular values.

use unipool_ir::{Dtype, Result};

use super::library::{LOWER, Libraries, Workspace, check, data_type, form};
use super::matrices::{Magnitudes, Matrices, Part, Scaling};
use super::{SMALL, is_batched, threads_for_each};
use crate::arguments::Jacobi;
use crate::launcher::Launcher;
use crate::source::{File, Module, element_type};

/// The most matrices in one call for eigenvalues, and the part of the GPU's memory that its workspace may take. That
/// has about 300 kB for a matrix, however small.
const MOST_MATRICES: usize = 1 << 14;
const WORKSPACE_SHARE: usize = 16;

/// Gives a status for each matrix, which is zero if it has its results.
pub(super) fn eigh<'a>(
    on: Launcher<'a>,
    a: &Matrices<'a>,
    values: &Matrices,
    vectors: Option<Matrices>,
    doubtful: Option<&Matrices>,
) -> Result<Matrices<'a>> {
    let ([count, n, _], statuses) = (a.shape(), a.statuses(on)?);
    let (magnitudes, work) = Magnitudes::normalise(on, a, Part::Hermitian, false, doubtful)?;
    let Libraries { solver, handle, parameters, .. } = Libraries::after(on)?;
    let (measure, syev) = (solver.cusolverDnXsyevBatched_bufferSize, solver.cusolverDnXsyevBatched);
    let (job, kind, real) = (i32::from(vectors.is_some()), data_type(a.dtype()), data_type(values.dtype()));
    // SAFETY: it writes two sizes.
    #[rustfmt::skip]
    let measure = |batch, device, host| unsafe {
        let (a, w) = (work.at(0), values.at(0));
        measure(handle, parameters, job, LOWER, n, kind, a, n, real, w, kind, device, host, batch)
    };
    let (most, mut for_most, mut on_host) = (count.min(MOST_MATRICES), 0, 0);
    check(measure(most, &raw mut for_most, &raw mut on_host))?;
    let room = on.device.info.memory.unwrap_or(0) / WORKSPACE_SHARE;
    let most = (room / for_most.div_ceil(most).max(1)).clamp(1, most);
    let Workspace { device, bytes, mut host } =
        Workspace::new(on, |device, host| measure(most, device, host))?;
    let (host, host_bytes) = (host.as_mut_ptr(), host.len());
    for first in (0..count).step_by(most) {
        let [a, w, status] = [&work, values, &statuses].map(|matrices| matrices.at(first));
        let batch = most.min(count - first);
        // SAFETY: there are so many matrices of this side and type, and the workspace is as large as it asked.
        #[rustfmt::skip]
        check(unsafe {
            syev(
                handle, parameters, job, LOWER, n, kind, a, n, real, w, kind, device, bytes, host, host_bytes,
                status, batch,
            )
        })?;
    }
    magnitudes.copy(on, values, Part::Whole, Scaling::Up, values)?;
    if let Some(vectors) = vectors {
        magnitudes.copy(on, &work, Part::Whole, Scaling::Keep, &vectors)?;
        vectors.check_orthonormal(on, &statuses, doubtful.is_some())?;
    }
    Ok(statuses)
}

/// The singular value decomposition of matrices that are at least as tall as they are wide, and lie by columns.
struct Svd<'a> {
    /// Destroyed on the way.
    a: Matrices<'a>,
    values: &'a Matrices<'a>,
    statuses: &'a Matrices<'a>,
    /// The columns of `U`, if vectors are wanted.
    width: Option<usize>,
}

/// `U`, and a matrix that is `Vᴴ` in the way that the part says.
type Bases<'a> = (Matrices<'a>, Matrices<'a>, Part);

/// Gives a status for each matrix, which is zero if it has its results. The `bases` are `U` and `Vᴴ`.
pub(super) fn svd<'a>(
    on: Launcher<'a>,
    a: &Matrices<'a>,
    values: &Matrices,
    bases: Option<[Matrices; 2]>,
    doubtful: Option<&Matrices>,
) -> Result<Matrices<'a>> {
    let [_, rows, columns] = a.shape();
    if rows < columns {
        return svd(
            on,
            &a.transposed(),
            values,
            bases.map(|[u, vh]| [vh.transposed(), u.transposed()]),
            doubtful,
        );
    }
    let (statuses, width) = (a.statuses(on)?, bases.as_ref().map(|[u, _]| u.shape()[2]));
    let (magnitudes, scaled) = Magnitudes::normalise(on, a, Part::Whole, false, doubtful)?;
    let svd = Svd { a: scaled, values, statuses: &statuses, width };
    let (u, vh, part) = if rows <= SMALL {
        svd.jacobi(on)?
    } else if is_batched(a) {
        svd.one_sided_jacobi(on)?
    } else {
        svd.bidiagonal(on)?
    };
    magnitudes.copy(on, values, Part::Whole, Scaling::Up, values)?;
    if let Some([u_out, vh_out]) = bases {
        magnitudes.copy(on, &u, Part::Whole, Scaling::Keep, &u_out)?;
        magnitudes.copy(on, &vh, part, Scaling::Keep, &vh_out)?;
        u_out.check_orthonormal(on, &statuses, doubtful.is_some())?;
        vh_out.transposed().check_orthonormal(on, &statuses, doubtful.is_some())?;
    }
    Ok(statuses)
}

impl<'a> Svd<'a> {
    /// Memory for `U` of this width and for `V`, of which there is next to none if they are not wanted.
    fn bases(&self, on: Launcher<'a>, width: Option<usize>) -> Result<[Matrices<'a>; 2]> {
        let ([count, m, n], dtype) = (self.a.shape(), self.a.dtype());
        let [u, v] = width.map_or([[count, 1, 1]; 2], |width| [[count, m, width], [count, n, n]]);
        Ok([Matrices::by_columns(on, dtype, u)?, Matrices::by_columns(on, dtype, v)?])
    }

    /// By Jacobi rotations, for small matrices.
    fn jacobi(&self, on: Launcher<'a>) -> Result<Bases<'a>> {
        let [count, m, n] = self.a.shape().map(|length| length as i32);
        let (dtype, job) = (self.a.dtype(), i32::from(self.width.is_some()));
        let [left, right] = self.bases(on, Some(m as usize))?;
        let Libraries { solver, handle, jacobi, .. } = Libraries::after(on)?;
        let measure = [
            solver.cusolverDnSgesvdjBatched_bufferSize,
            solver.cusolverDnDgesvdjBatched_bufferSize,
            solver.cusolverDnCgesvdjBatched_bufferSize,
        ];
        let gesvdj = [
            solver.cusolverDnSgesvdjBatched,
            solver.cusolverDnDgesvdjBatched,
            solver.cusolverDnCgesvdjBatched,
        ];
        let (measure, gesvdj) = (form(dtype, measure), form(dtype, gesvdj));
        let [a, s, u, v, statuses] =
            [&self.a, self.values, &left, &right, self.statuses].map(|each| each.at(0));
        // SAFETY: it writes one count.
        let measure = |size| unsafe { measure(handle, job, m, n, a, m, s, u, m, v, n, size, jacobi, count) };
        let (work, size) = Workspace::of_elements(on, dtype, measure)?;
        // SAFETY: there are `count` matrices of these shapes, and the workspace is as large as it asked.
        check(unsafe {
            gesvdj(handle, job, m, n, a, m, s, u, m, v, n, work, size, statuses, jacobi, count)
        })?;
        Ok((left, right.transposed(), Part::Conjugate))
    }

    /// By our own kernel, since no library takes a batch of larger matrices.
    fn one_sided_jacobi(&self, on: Launcher<'a>) -> Result<Bases<'a>> {
        let ([count, rows, columns], dtype) = (self.a.shape(), self.a.dtype());
        let [left, right] = self.bases(on, self.width)?;
        let rotations = Matrices::by_columns(on, dtype, right.shape())?;
        let [u, v, rotations] =
            [&left, &right, &rotations].map(|basis| self.width.map_or(0, |_| basis.at(0)));
        let arguments = Jacobi {
            a: self.a.at(0),
            u,
            v,
            rotations,
            values: self.values.at(0),
            statuses: self.statuses.at(0),
            rows,
            columns,
            u_columns: self.width.unwrap_or(0),
        };
        let module = Module::new(File::Jacobi, [self.a.size(), left.size()])
            .of(dtype)
            .with("COMPLEX", dtype == Dtype::C64)
            .with("REAL", element_type(self.values.dtype()));
        on.blocks(&module, c"jacobi", count, threads_for_each(on, &self.a), &arguments)?;
        Ok((left, right.transposed(), Part::Conjugate))
    }

    /// By QR iteration on a bidiagonal matrix. For large ones, cuSOLVER's Jacobi method has errors a hundred times as
    /// large, and its polar method gives wrong results unless they are well conditioned.
    #[rustfmt::skip]
    fn bidiagonal(&self, on: Launcher<'a>) -> Result<Bases<'a>> {
        let [count, m, n] = self.a.shape();
        let [left, right] = self.bases(on, self.width)?;
        let Libraries { solver, handle, parameters, .. } = Libraries::after(on)?;
        let job = self.width.map_or(b'N', |width| if width > n { b'A' } else { b'S' });
        let (kind, real) = (data_type(self.a.dtype()), data_type(self.values.dtype()));
        let at = |index| [&self.a, self.values, &left, &right, self.statuses].map(|each| each.at(index));
        let [a, s, u, vh, _] = at(0);
        // SAFETY: it writes two sizes.
        let Workspace { device, bytes, mut host } = Workspace::new(on, |device, host| unsafe {
            (solver.cusolverDnXgesvd_bufferSize)(
                handle, parameters, job, job, m, n, kind, a, m, real, s, kind, u, m, kind, vh, n, kind, device,
                host,
            )
        })?;
        for [a, s, u, vh, status] in (0..count).map(at) {
            // SAFETY: the matrices have these shapes and types, and the workspace is as large as it asked.
            check(unsafe {
                (solver.cusolverDnXgesvd)(
                    handle, parameters, job, job, m, n, kind, a, m, real, s, kind, u, m, kind, vh, n, kind,
                    device, bytes, host.as_mut_ptr(), host.len(), status,
                )
            })?;
        }
        Ok((left, right, Part::Whole))
    }
}
