//! Matrix factorisations through cuSOLVER and batched cuBLAS.
//!
//! Each matrix leaves a status on the device, and a last kernel reports the first that failed.

mod cholesky;
mod library;
mod lu;
mod matrices;
mod qr;
mod spectral;

use unipool_ir::{Breakdown, Dtype, Layout, Linalg, Result};
use unipool_runtime::{Launch, Verdict};

pub(super) use self::library::State;
use self::lu::{Lu, Triangle};
use self::matrices::Matrices;
use crate::arguments::FirstFailure;
use crate::launcher::Launcher;
use crate::report::Report;

/// The most rows and columns of a matrix that one warp takes.
const SMALL: usize = Linalg::SMALL_SIDE;

pub(super) fn supports(op: Linalg, operands: &[(Dtype, &Layout)]) -> bool {
    // The libraries count in 32 bits.
    let fits = operands.iter().all(|(_, layout)| i32::try_from(layout.size()).is_ok());
    let has_routine = !matches!(op, Linalg::PseudoInverse { .. } | Linalg::Adjugate | Linalg::Eig { .. });
    fits && has_routine && library::is_available()
}

pub(super) fn launch(on: Launcher, op: Linalg, launch: Launch) -> Result<Option<Verdict>> {
    let Launch { inputs, outputs, .. } = launch;
    let a = Matrices::of(&inputs[0]);
    let matrices = |output: usize| Matrices::of(&outputs[output]);
    let vectors = |output: usize| Matrices::of_vectors(&outputs[output]);
    let (statuses, breakdown) = match op {
        Linalg::Lu => {
            let lu = Lu { factors: matrices(0), pivots: vectors(1), order: vectors(2) };
            return lu.factor(on, &a).map(|()| None);
        }
        Linalg::Determinant => return Lu::of(on, &a)?.determinant(on, &outputs[0]).map(|()| None),
        Linalg::Inverse | Linalg::Solve => {
            let lu = Lu::of(on, &a)?;
            lu.solve(on, inputs.get(1), &matrices(0))?;
            (lu::zero_pivots(on, &lu.factors)?, Breakdown::Singular)
        }
        Linalg::SolveTriangular { upper } => {
            on.copy(&inputs[1], &outputs[0])?;
            lu::substitute(on, &a, if upper { Triangle::Upper } else { Triangle::Lower }, &matrices(0))?;
            (lu::zero_pivots(on, &a)?, Breakdown::Singular)
        }
        Linalg::Cholesky => (cholesky::factor(on, &a, &matrices(0))?, Breakdown::Indefinite),
        Linalg::Qr => {
            return with_retry(on, op, a.dtype(), |doubtful| {
                qr::factor(on, &a, &matrices(0), &matrices(1), doubtful)
            });
        }
        Linalg::Eigh { vectors: wanted } => {
            let basis = || wanted.then(|| matrices(1));
            return with_retry(on, op, a.dtype(), |doubtful| {
                spectral::eigh(on, &a, &vectors(0), basis(), doubtful)
            });
        }
        Linalg::Svd { vectors: wanted, .. } => {
            let bases = || wanted.then(|| [matrices(1), matrices(2)]);
            return with_retry(on, op, a.dtype(), |doubtful| {
                spectral::svd(on, &a, &vectors(0), bases(), doubtful)
            });
        }
        Linalg::PseudoInverse { .. } | Linalg::Adjugate | Linalg::Eig { .. } => {
            unreachable!("`supports` declines {op:?}")
        }
    };
    verdict(on, op, breakdown, a.dtype(), &statuses).map(Some)
}

/// Names the first matrix whose status is not zero.
fn verdict(
    on: Launcher,
    op: Linalg,
    breakdown: Breakdown,
    dtype: Dtype,
    statuses: &Matrices,
) -> Result<Verdict> {
    let (report, count) = (Report::new(on.device)?, statuses.count());
    let arguments = FirstFailure { statuses: statuses.at(0), count, report: report.argument() };
    let threads = count.next_multiple_of(32).min(1024);
    on.blocks(&matrices::module(dtype, [count]), c"first_failure", 1, threads, &arguments)?;
    Ok(report.verdict_with(move |index, _| op.failure(breakdown, index as usize, count)))
}

/// The libraries' reflections and iterations do not guard against underflow, which a matrix of ones is enough to cause.
/// So this waits for the statuses of an `attempt`, and makes another with the doubtful matrices dithered.
fn with_retry<'a>(
    on: Launcher<'a>,
    op: Linalg,
    dtype: Dtype,
    attempt: impl Fn(Option<&Matrices>) -> Result<Matrices<'a>>,
) -> Result<Option<Verdict>> {
    let statuses = attempt(None)?;
    let first = verdict(on, op, Breakdown::Diverged, dtype, &statuses)?;
    on.sequence.borrow_mut().flushed().mark()?.block()?;
    if first().is_ok() {
        return Ok(None);
    }
    verdict(on, op, Breakdown::Diverged, dtype, &attempt(Some(&statuses))?).map(Some)
}

/// Whether a batched routine, which gives each matrix a few warps, beats a call for each matrix.
fn is_batched(matrices: &Matrices) -> bool {
    let [count, rows, columns] = matrices.shape();
    count > 1 && rows.max(columns) <= SMALL * count && rows.min(columns) <= 512
}

/// The size of a block that takes one of the matrices: a warp for two columns, or fewer where all could not run at once.
fn threads_for_each(on: Launcher, matrices: &Matrices) -> usize {
    let [count, _, columns] = matrices.shape();
    32 * columns.div_ceil(2).min(on.device.machine.resident / 32 / count).clamp(4, 32)
}
