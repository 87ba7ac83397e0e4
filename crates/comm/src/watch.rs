//! What a rank knows of the others' health, and whom it blames when a wait lasts too long.
//!
//! The first failure ends all communication in a job, since links may hold half a message. Its cause
//! travels to every rank, so that those which only waited for a neighbour name the same culprit.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use unipool_ir::{Error, Result, error};
use unipool_runtime::call_wait_hook;

use crate::environment::TIMEOUT;
use crate::wire::Notice;

/// How often a wait looks at the news.
pub(crate) const TICK: Duration = Duration::from_millis(10);
/// An operation that is still moving may end well although a later one has failed elsewhere.
const NEWS_GRACE: Duration = Duration::from_millis(200);
/// How long the last data of a rank that has gone may take to arrive.
const DEPARTURE_GRACE: Duration = Duration::from_secs(2);

static LEAVING: AtomicBool = AtomicBool::new(false);

/// Ends every wait for another rank, because the process is exiting.
pub fn leave() {
    LEAVING.store(true, Relaxed);
}

pub(crate) fn is_leaving() -> bool {
    LEAVING.load(Relaxed)
}

/// Carries notices straight to all ranks, for a back end without sockets of ours.
pub(crate) trait Post: Send + Sync {
    fn send(&self, notice: &[u8; Notice::BYTES]);
    fn receive(&self) -> Option<[u8; Notice::BYTES]>;
}

pub(crate) struct Watch {
    pub rank: usize,
    pub size: usize,
    timeout: Duration,
    /// Why this rank has stopped.
    failure: OnceLock<String>,
    news: Mutex<News>,
    /// Connections on which each notice is passed on once.
    wires: Mutex<Vec<TcpStream>>,
    pub post: OnceLock<Box<dyn Post>>,
    serial: AtomicU32,
}

struct News {
    failure: Option<String>,
    peers: Vec<Peer>,
}

#[derive(Clone, Default)]
struct Peer {
    attached: bool,
    gone: Option<Instant>,
    waiting: Option<(u32, Instant)>,
}

fn stopped(cause: &str) -> Error {
    error!(Runtime, "[distributed] {cause}")
}

impl Watch {
    pub(crate) fn new(rank: usize, size: usize, timeout: Duration) -> Arc<Self> {
        let news = Mutex::new(News { failure: None, peers: vec![Peer::default(); size] });
        let (failure, wires, post, serial) = Default::default();
        Arc::new(Self { rank, size, timeout, failure, news, wires, post, serial })
    }

    /// The failure that has stopped this rank, if any.
    pub(crate) fn health(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(stopped(cause)))
    }

    /// Stops the job, and tells the others why. An earlier cause stands.
    pub(crate) fn fail(&self, cause: impl Into<String>) -> Error {
        let cause = self.failure.get_or_init(|| cause.into());
        // Work that an exit abandons is nobody's failure: the others only learn that this rank has gone.
        if !is_leaving() {
            self.announce(&Notice::Failed(cause.clone()));
        }
        stopped(cause)
    }

    /// Stops the job because of an error that does not yet name this rank.
    pub(crate) fn fail_here(&self, error: &Error) -> Error {
        let text = error.to_string();
        self.fail(format!("On rank {}: {}", self.rank, text.trim_start_matches("[distributed] ")))
    }

    /// Stops the job because the link to `peer` broke, which may only follow from a failure elsewhere.
    pub(crate) fn lose(&self, peer: usize, cause: &dyn std::fmt::Display) -> Error {
        let began = Instant::now();
        while self.heard_failure().is_none() && began.elapsed() < NEWS_GRACE && !is_leaving() {
            std::thread::sleep(TICK);
        }
        let own = || format!("Lost rank {peer}, which has died or exited: {cause}.");
        self.fail(self.heard_failure().unwrap_or_else(own))
    }

    fn heard_failure(&self) -> Option<String> {
        let posted = std::iter::from_fn(|| self.post.get()?.receive());
        posted
            .filter_map(|bytes| Notice::decode(&bytes, self.size))
            .for_each(|notice| _ = self.hear(&notice));
        self.news.lock().failure.clone()
    }

    /// Tells all ranks, unless it is old news.
    pub(crate) fn announce(&self, notice: &Notice) {
        if self.hear(notice)
            && let Some(post) = self.post.get()
        {
            post.send(&notice.encode());
        }
    }

    /// Takes note of a notice and passes it on, if it is new.
    fn hear(&self, notice: &Notice) -> bool {
        // Locked until it is passed on, lest the process act on it and exit before that.
        let mut news = self.news.lock();
        match *notice {
            Notice::Failed(ref cause) if news.failure.is_none() => news.failure = Some(cause.clone()),
            Notice::Gone(rank) if news.peers[rank as usize].gone.is_none() => {
                news.peers[rank as usize].gone = Some(Instant::now());
            }
            Notice::Waiting(rank, serial)
                if news.peers[rank as usize].waiting.is_none_or(|(known, _)| known < serial) =>
            {
                news.peers[rank as usize].waiting = Some((serial, Instant::now()));
            }
            _ => return false,
        }
        let bytes = notice.encode();
        self.wires.lock().retain_mut(|wire| wire.write_all(&bytes).is_ok());
        true
    }

    pub(crate) fn is_attached(&self, peer: usize) -> bool {
        self.news.lock().peers[peer].attached
    }

    /// Trades notices with `peer` over `wire` from now on. Its end means that the peer has gone.
    pub(crate) fn attach(self: &Arc<Self>, peer: usize, mut wire: TcpStream) -> std::io::Result<()> {
        wire.set_read_timeout(None)?;
        // A peer that is frozen must not hold up the news for the rest.
        wire.set_write_timeout(Some(NEWS_GRACE))?;
        let mut news = self.news.lock();
        news.peers[peer].attached = true;
        if let Some(cause) = &news.failure {
            wire.write_all(&Notice::Failed(cause.clone()).encode())?;
        }
        self.wires.lock().push(wire.try_clone()?);
        drop(news);
        let watch = self.clone();
        let listen = move || {
            let mut bytes = [0; Notice::BYTES];
            while wire.read_exact(&mut bytes).is_ok() {
                Notice::decode(&bytes, watch.size).inspect(|notice| _ = watch.hear(notice));
            }
            watch.hear(&Notice::Gone(peer as u32));
        };
        std::thread::Builder::new().name("unipool-watch".into()).spawn(listen).map(drop)
    }
}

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
        let (silent, seconds) = (list(awaited.iter().filter(is_silent)), timeout.as_secs_f64());
        match (silent, list(awaited.iter())) {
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

fn list<'a>(peers: impl Iterator<Item = &'a Awaited>) -> Option<String> {
    let ranks: std::collections::BTreeSet<usize> = peers.map(|peer| peer.rank).collect();
    let names: Vec<String> = ranks.iter().map(|rank| format!("rank {rank}")).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

/// Runs `work`, a call into a library that may never return, on a thread of its own while `poll` allows.
#[cfg(feature = "cuda")]
pub(crate) fn bounded<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
    mut poll: impl FnMut() -> Result<()>,
) -> Result<T> {
    use std::sync::mpsc::{RecvTimeoutError, channel};
    let (sender, receiver) = channel();
    let thread = std::thread::Builder::new().name("unipool-join".into()).stack_size(8 << 20);
    thread.spawn(move || sender.send(work())).map_err(|cause| stopped(&format!("No thread: {cause}")))?;
    loop {
        match receiver.recv_timeout(TICK) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => poll()?,
            Err(RecvTimeoutError::Disconnected) => return Err(stopped("Internal error, please report it.")),
        }
    }
}
