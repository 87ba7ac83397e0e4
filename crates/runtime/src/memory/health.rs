//! Whether some bytes have failed, or may yet turn out to have.

use std::sync::Arc;

use unipool_ir::{Error, Result};

use crate::Event;
use crate::stream::timeline::Check;

/// The verdict that is still out on the GPU launches behind some bytes, if any is.
#[derive(Clone, Default)]
pub(crate) struct Pending(pub(crate) Option<Arc<Check>>);

impl Pending {
    /// Adds `more`, on behalf of the command `event`. A model's token has hundreds of launches that check indices,
    /// so two checks become one that fails with either, rather than a list.
    pub(crate) fn join(&mut self, more: &Self, event: Event) {
        let Some(second) = &more.0 else { return };
        self.0 = Some(match self.0.take() {
            Some(first) if !Arc::ptr_eq(&first, second) => {
                // Both are earlier in this stream's queue, or on another that has been waited for.
                let both = [first, second.clone()];
                let verdict =
                    move || both.iter().filter_map(|check| check.outcome.get()).try_for_each(Result::clone);
                event.stream.timeline.expect_verdict(event, Box::new(verdict))
            }
            _ => second.clone(),
        });
    }
}

#[derive(Clone, Default)]
pub(crate) struct Health {
    failure: Option<Error>,
    pub(crate) pending: Pending,
}

impl Health {
    /// The failure as far as that is known.
    pub(crate) fn status(&mut self) -> Result<()> {
        let settled = self.pending.0.take_if(|check| check.outcome.get().is_some());
        if let Some(Err(error)) = settled.as_ref().and_then(|check| check.outcome.get()) {
            self.fail(error);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The first failure stays.
    pub(crate) fn fail(&mut self, error: &Error) {
        self.failure.get_or_insert_with(|| error.clone());
    }

    pub(crate) fn inherit(&mut self, source: Self, event: Event) {
        self.failure = self.failure.take().or(source.failure);
        self.pending.join(&source.pending, event);
    }
}
