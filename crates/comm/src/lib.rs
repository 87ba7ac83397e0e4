//! Groups of processes, their collective operations, and the transports under them.
//!
//! A back end supplies *channels*, which carry bytes between two ranks in order. The ring and mesh
//! *algorithms* turn a collective into *flows* over those, and one engine drives all flows. Each begins
//! with a header, so ranks that disagree find out before they use each other's bytes. Beside that, a
//! *watch* carries news of failures to every rank, and decides whom to blame for a wait that lasts too long.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod algorithm;
mod backend;
mod channel;
mod environment;
mod flow;
mod fold;
mod group;
mod tcp;
#[cfg(test)]
mod tests;
mod watch;
mod wire;

pub use backend::{Backend, Devices, SideChannel, SideChannelFactory, init};
pub use environment::{LAUNCH_VARIABLES, SECRET};
pub use group::Group;
pub use watch::leave;
