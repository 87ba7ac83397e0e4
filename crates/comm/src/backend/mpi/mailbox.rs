//! Notices between the ranks of an MPI job, which has no sockets of ours to carry them.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::library::Handle;
use super::{NOTICES, Session, poll_request};
use crate::channel::Span;
use crate::watch::Post;
use crate::wire::Notice;

const ANY_SOURCE: c_int = -1;

pub(super) static MAILBOX: OnceLock<Mailbox> = OnceLock::new();

type Letter = [u8; Notice::BYTES];

/// The requests that carry notices, with their bytes.
pub(super) struct Mailbox {
    session: Session,
    sent: Mutex<Vec<(Handle, Arc<Letter>)>>,
    expected: Mutex<(Option<Handle>, Box<Letter>)>,
}

impl Mailbox {
    pub(super) fn open(session: Session) -> &'static Self {
        let expected = Mutex::new((None, Box::new([0; Notice::BYTES])));
        MAILBOX.get_or_init(|| Self { session, sent: Mutex::default(), expected })
    }

    /// Tells the others that this rank has gone, since MPI will not.
    pub(super) fn close(&'static self) {
        self.send(&Notice::Gone(self.session.rank as u32).encode());
        while self.receive().is_some() {}
        if let Some(mut request) = self.expected.lock().0.take() {
            // SAFETY: the request is open, and its bytes are never freed.
            _ = self.session.mpi.call(|mpi| unsafe { (mpi.MPI_Cancel)(&mut request) });
            _ = self.session.mpi.test(&mut request);
        }
    }
}

impl Post for &'static Mailbox {
    fn send(&self, notice: &Letter) {
        let (Session { mpi, rank, size, .. }, letter, mut sent) =
            (self.session, Arc::new(*notice), self.sent.lock());
        sent.retain_mut(|(request, _)| !mpi.test(request).unwrap_or(false));
        for peer in (0..size).filter(|&peer| peer != rank) {
            // SAFETY: the letter is kept until its request has ended.
            let request = unsafe { self.session.send(Span::reading(&*letter), peer, NOTICES) };
            sent.extend(request.map(|request| (request, letter.clone())));
        }
    }

    fn receive(&self) -> Option<Letter> {
        let (request, letter) = &mut *self.expected.lock();
        // SAFETY: the letter is never freed, and is read only between requests.
        let start = || unsafe { self.session.receive(Span::writing(&mut **letter), ANY_SOURCE, NOTICES) };
        if poll_request(self.session.mpi, request, 1, start).ok()? > 0 { Some(**letter) } else { None }
    }
}
