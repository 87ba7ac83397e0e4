//! Operations among the processes of a job, which `unipool launch` or `mpirun` starts.
//!
//! They are lazy, like all others. Every member of a group must record and evaluate the same ones in the
//! same order; if not, or if one fails or stays away, the results are errors that name it.
//!
//! ```
//! use unipool::distributed::{self, Backend};
//! use unipool::{Dtype, ops};
//!
//! let world = distributed::init(false, Backend::Any)?;
//! let count = distributed::all_sum(&ops::ones(&[], Dtype::I32)?, world)?;
//! assert_eq!(count.item::<i32>()? as usize, world.size());
//! # Ok::<(), unipool::Error>(())
//! ```

use std::fmt;

pub use unipool_comm::{Backend, SideChannel, SideChannelFactory};
use unipool_ir::{Collective, CollectiveOp, Dtype, Primitive, ReduceOp, Result, Spec, ensure};

use crate::device::first_runtime_stream;
use crate::{Array, Device, ops};

/// The processes that take part in an operation. The default is a group of one.
#[derive(Clone, Copy, Default)]
pub struct Group(Option<&'static unipool_comm::Group>);

/// The group of all processes, which the first call connects.
///
/// A program that was started alone is a group of one, unless `strict` makes that an error.
pub fn init(strict: bool, backend: Backend) -> Result<Group> {
    connect(strict, backend, None)
}

/// Like [`init`], but `jaccl` sets up its links through a side channel of the caller's rather than over TCP.
pub fn init_with(strict: bool, backend: Backend, side_channel: SideChannelFactory) -> Result<Group> {
    connect(strict, backend, Some(side_channel))
}

fn connect(strict: bool, backend: Backend, side_channel: Option<SideChannelFactory>) -> Result<Group> {
    let first_stream = |gpu| first_runtime_stream(if gpu { Device::Gpu } else { Device::Cpu });
    unipool_comm::init(backend, strict, side_channel, &first_stream).map(Group)
}

impl Group {
    /// This process's number in it, from zero.
    pub fn rank(self) -> usize {
        self.0.map_or(0, unipool_comm::Group::rank)
    }

    /// How many processes it has.
    pub fn size(self) -> usize {
        self.0.map_or(1, unipool_comm::Group::size)
    }

    /// The group of the members that pass the same `color`, ordered by `key` and then by their rank here,
    /// which also stands in for a missing key. All members must call it, and it waits for them.
    pub fn split(self, color: i64, key: Option<u64>) -> Result<Self> {
        let Some(group) = self.0 else { return Ok(self) };
        let own = [color.cast_unsigned(), key.unwrap_or(self.rank() as u64)];
        let all = Device::Cpu.run(|| all_gather(&Array::from_slice(&own, &[2])?, self)?.to_vec::<u64>())?;
        let mut ranks: Vec<usize> = (0..self.size()).filter(|rank| all[2 * rank] == own[0]).collect();
        ranks.sort_by_key(|rank| all[2 * rank + 1]);
        Ok(Self(group.subset(&ranks)))
    }

    pub(crate) fn of(collective: &Collective) -> Self {
        Self(Some(unipool_comm::Group::numbered(collective.group)))
    }

    /// In a group of one, the result is the input.
    pub(crate) fn apply(self, op: CollectiveOp, inputs: &[&Array]) -> Result<Array> {
        let Some(group) = self.0 else { return Ok(inputs[0].clone()) };
        Array::apply(
            Primitive::Collective(Collective { op, group: group.number(), size: group.size() }),
            inputs,
        )
    }

    fn check_peer(self, op: &str, peer: usize) -> Result<()> {
        ensure!(peer < self.size(), "[{op}] A group of {} has no process of rank {peer}.", self.size());
        ensure!(peer != self.rank(), "[{op}] Rank {peer} is this process itself.");
        Ok(())
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank={}, size={})", self.rank(), self.size())
    }
}

/// The sum of all members' `x`, in its dtype, with the same bits on each.
pub fn all_sum(x: &Array, group: Group) -> Result<Array> {
    group.apply(CollectiveOp::Reduce(ReduceOp::Sum), &[x])
}

/// The elementwise maximum of all members' `x`.
pub fn all_max(x: &Array, group: Group) -> Result<Array> {
    extreme(x, ReduceOp::Max, group)
}

/// The elementwise minimum of all members' `x`.
pub fn all_min(x: &Array, group: Group) -> Result<Array> {
    extreme(x, ReduceOp::Min, group)
}

fn extreme(x: &Array, op: ReduceOp, group: Group) -> Result<Array> {
    let op = CollectiveOp::Reduce(op);
    let drops_nan = x.dtype().is_float() && group.0.is_some_and(|group| group.uses_nccl(&op, x.dtype()));
    let result = group.apply(op, &[x])?;
    if drops_nan { ops::select(all_max(&ops::isnan(x)?, group)?, f64::NAN, result) } else { Ok(result) }
}

/// All members' `x`, joined along the first axis. Arrays without axes are stacked.
pub fn all_gather(x: &Array, group: Group) -> Result<Array> {
    group.apply(CollectiveOp::Gather, &[x])
}

/// This member's part, along the first axis, of the sum of all members' `x`.
pub fn sum_scatter(x: &Array, group: Group) -> Result<Array> {
    group.apply(CollectiveOp::SumScatter, &[x])
}

/// `x` itself, whose evaluation sends it to the member of rank `to`. That may wait for the receiver.
pub fn send(x: &Array, to: usize, group: Group) -> Result<Array> {
    group.check_peer("send", to)?;
    group.apply(CollectiveOp::Send(to), &[x])
}

/// What the member of rank `from` sends.
pub fn recv(shape: &[usize], dtype: Dtype, from: usize, group: Group) -> Result<Array> {
    group.check_peer("recv", from)?;
    group.apply(CollectiveOp::Receive(from, Some(Box::new(Spec::new(shape, dtype)))), &[])
}

/// [`recv`] of an array like `x`. Where `x` is being differentiated or vectorised, the result is too.
pub fn recv_like(x: &Array, from: usize, group: Group) -> Result<Array> {
    group.check_peer("recv_like", from)?;
    match x.0.live_trace() {
        Some(_) => group.apply(CollectiveOp::Receive(from, None), &[x]),
        None => recv(x.shape(), x.dtype(), from, group),
    }
}
