//! What a rank knows of the others' health.
//!
//! The first failure ends all communication in a job, since links may hold half a message. Its cause
//! travels to every rank, so that those which only waited for a neighbour name the same culprit.

mod wait;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use unipool_ir::{Error, Result, error};
pub(crate) use wait::{Awaited, TICK, Wait};

use crate::wire::Notice;

/// An operation that is still moving may end well although a later one has failed elsewhere.
const NEWS_GRACE: Duration = Duration::from_millis(200);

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

pub(crate) fn stopped(cause: &str) -> Error {
    error!(Runtime, "[distributed] {cause}")
}

impl Watch {
    pub(crate) fn new(rank: usize, size: usize, timeout: Duration) -> Arc<Self> {
        let news = Mutex::new(News { failure: None, peers: vec![Peer::default(); size] });
        Arc::new(Self {
            rank,
            size,
            timeout,
            failure: OnceLock::new(),
            news,
            wires: Mutex::default(),
            post: OnceLock::new(),
            serial: AtomicU32::new(0),
        })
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
