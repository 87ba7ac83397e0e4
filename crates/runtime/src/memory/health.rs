//! Whether some bytes have failed, or may yet turn out to have.

use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{Error, Result};

use crate::stream::timeline::Check;

pub(crate) type Checks = SmallVec<[Arc<Check>; 2]>;

pub(crate) fn add_checks(checks: &mut Checks, more: &Checks) {
    for check in more {
        if !checks.iter().any(|known| Arc::ptr_eq(known, check)) {
            checks.push(check.clone());
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Health {
    failure: Option<Error>,
    /// GPU launches, its own or its inputs', whose verdicts are still out.
    pub(crate) checks: Checks,
}

impl Health {
    /// The failure as far as that is known.
    pub(crate) fn status(&mut self) -> Result<()> {
        self.checks.retain(|check| match check.outcome.get() {
            Some(Err(error)) => {
                self.failure.get_or_insert_with(|| error.clone());
                false
            }
            outcome => outcome.is_none(),
        });
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The first failure stays.
    pub(crate) fn fail(&mut self, error: &Error) {
        self.failure.get_or_insert_with(|| error.clone());
    }

    pub(crate) fn inherit(&mut self, source: Self) {
        self.failure = self.failure.take().or(source.failure);
        add_checks(&mut self.checks, &source.checks);
    }
}
