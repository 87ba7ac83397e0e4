//! Cholesky factorisation, also of matrices that are only semi-definite.

use unipool_ir::Result;

use super::is_batched;
use super::library::{LOWER, Libraries, Workspace, check, data_type, form};
use super::matrices::{Matrices, Part};
use crate::arguments::SemiDefinite;
use crate::launcher::Launcher;

/// What the blocks that factor semi-definite matrices may take together, unless one alone needs more.
const SEMI_DEFINITE_BYTES: usize = 32 << 20;

/// Gives a status for each matrix, which is zero unless it is indefinite.
pub(super) fn factor<'a>(on: Launcher<'a>, a: &Matrices<'a>, out: &Matrices) -> Result<Matrices<'a>> {
    let [count, side, _] = a.shape();
    let (work, statuses) = (Matrices::by_columns(on, a.dtype(), a.shape())?, a.statuses(on)?);
    a.copy(on, Part::Lower, &work)?;
    potrf(on, &work, &statuses)?;
    work.copy(on, Part::Lower, out)?;

    let bytes = side * side * size_of::<f64>();
    let blocks = (SEMI_DEFINITE_BYTES / bytes).clamp(1, count.min(8 * on.device.multiprocessors));
    let arguments = SemiDefinite {
        a: a.argument(),
        factor: out.argument(),
        statuses: statuses.at(0),
        work: on.workspace(blocks * bytes)?,
        count,
        side,
    };
    let threads = side.next_multiple_of(32).clamp(128, 1024);
    on.blocks(&a.module(&[]), c"semi_definite", blocks, threads, &arguments).map(|()| statuses)
}

fn potrf(on: Launcher, a: &Matrices, statuses: &Matrices) -> Result<()> {
    let [count, n, _] = a.shape();
    let table = is_batched(a).then(|| a.addresses(on)).transpose()?;
    let Libraries { solver, handle, parameters, .. } = Libraries::after(on)?;
    if let Some(table) = table {
        let potrf = form(a.dtype(), [solver.cusolverDnSpotrfBatched, solver.cusolverDnDpotrfBatched]);
        // SAFETY: the table names `count` matrices of this side and dtype, and each has a status.
        return check(unsafe {
            potrf(handle, LOWER, n as i32, table, n as i32, statuses.at(0), count as i32)
        });
    }
    let (kind, potrf) = (data_type(a.dtype()), solver.cusolverDnXpotrf);
    // SAFETY: it writes two sizes.
    let Workspace { device, bytes, mut host } = Workspace::new(on, |device, host| unsafe {
        (solver.cusolverDnXpotrf_bufferSize)(
            handle,
            parameters,
            LOWER,
            n,
            kind,
            a.at(0),
            n,
            kind,
            device,
            host,
        )
    })?;
    let (host, host_bytes) = (host.as_mut_ptr(), host.len());
    (0..count).try_for_each(|index| {
        let (a, status) = (a.at(index), statuses.at(index));
        // SAFETY: the matrix has this side and type, and the workspace is as large as it asked.
        check(unsafe {
            potrf(handle, parameters, LOWER, n, kind, a, n, kind, device, bytes, host, host_bytes, status)
        })
    })
}
