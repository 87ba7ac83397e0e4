//! Waiting for other ranks, and whom to blame when that lasts too long.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use unipool_ir::Result;
use unipool_runtime::call_wait_hook;

use super::{NEWS_GRACE, Watch, is_leaving};
use crate::environment::TIMEOUT;
use crate::wire::Notice;

/// How often a wait looks at the news.
pub(crate) const TICK: Duration = Duration::from_millis(10);
/// How long the last data of a rank that has gone may take to arrive.
const DEPARTURE_GRACE: Duration = Duration::from_secs(2);

/// One wait for other ranks, from the last sign of progress.
pub(crate) struct Wait<'a> {
    watch: &'a Watch,
    since: Instant,
    looked: Instant,
    announced: Instant,
}

/// A rank that a wait depends on.
#[derive(Clone, Copy)]
pub(crate) struct Awaited {
    pub rank: usize,
    /// Whether the link shows by itself that the rank has gone, and only after all its data.
    pub ends_visibly: bool,
}

impl Awaited {
    pub(crate) fn rank(rank: usize) -> Self {
        Self { rank, ends_visibly: false }
    }
}

impl<'a> Wait<'a> {
    pub(crate) fn new(watch: &'a Watch) -> Self {
        let now = Instant::now();
        Self { watch, since: now, looked: now, announced: now }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.since.elapsed()
    }

    /// Fails if there is no sense in waiting any longer. `doing` ends the sentence "waited for rank 1 ...".
    pub(crate) fn check(&mut self, awaited: &[Awaited], doing: &dyn std::fmt::Display) -> Result<()> {
        if self.looked.elapsed() < TICK {
            return Ok(());
        }
        let (watch, waited) = (self.watch, self.since.elapsed());
        self.looked = Instant::now();
        watch.health()?;
        if is_leaving() {
            return Err(watch.fail("The process is exiting."));
        }
        call_wait_hook()
            .inspect_err(|_| _ = watch.fail(format!("The wait of rank {} was interrupted.", watch.rank)))?;
        if let Some(cause) = watch.heard_failure().filter(|_| waited >= NEWS_GRACE) {
            return Err(watch.fail(cause));
        }
        let beat = (watch.timeout / 8).min(Duration::from_secs(1));
        if self.announced.elapsed() >= beat {
            self.announced = Instant::now();
            watch.announce(&Notice::Waiting(watch.rank as u32, watch.serial.fetch_add(1, Relaxed)));
        }
        self.verdict(awaited, doing, waited, beat).map_or(Ok(()), |cause| Err(watch.fail(cause)))
    }

    fn verdict(
        &self,
        awaited: &[Awaited],
        doing: &dyn std::fmt::Display,
        waited: Duration,
        beat: Duration,
    ) -> Option<String> {
        let Watch { rank, timeout, ref news, .. } = *self.watch;
        let peers = &news.lock().peers;
        let has_left = |peer: &&Awaited| {
            let gone = peers[peer.rank].gone.filter(|_| !peer.ends_visibly);
            gone.is_some_and(|gone| gone.elapsed().min(waited) >= DEPARTURE_GRACE.min(timeout))
        };
        if let Some(peer) = awaited.iter().find(has_left) {
            return Some(format!(
                "Lost rank {}, which has died or exited: rank {rank} waited for it {doing}.",
                peer.rank
            ));
        }
        if waited < timeout {
            return None;
        }
        // A rank that is waiting too is not the culprit, and will soon say who is.
        let is_silent =
            |peer: &&Awaited| peers[peer.rank].waiting.is_none_or(|(_, at)| at.elapsed() > 4 * beat);
        let (silent, seconds) = (rank_names(awaited.iter().filter(is_silent)), timeout.as_secs_f64());
        match (silent, rank_names(awaited.iter())) {
            (Some(silent), _) => {
                Some(format!("Timed out: rank {rank} waited {seconds} s ({TIMEOUT}) for {silent} {doing}."))
            }
            (None, all) if waited / 2 >= timeout => Some(format!(
                "Timed out: rank {rank} waited twice {seconds} s ({TIMEOUT}) for {} {doing}, which waited too. Do \
                 all ranks run the same operations in the same order?",
                all.unwrap_or_else(|| "the others".into())
            )),
            _ => None,
        }
    }
}

fn rank_names<'a>(peers: impl Iterator<Item = &'a Awaited>) -> Option<String> {
    let ranks: std::collections::BTreeSet<usize> = peers.map(|peer| peer.rank).collect();
    let names: Vec<String> = ranks.iter().map(|rank| format!("rank {rank}")).collect();
    (!names.is_empty()).then(|| names.join(", "))
}
