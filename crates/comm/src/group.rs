//! Groups of ranks, and their operations as jobs on streams.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use unipool_ir::{CollectiveOp, Dtype, Result, error};
use unipool_runtime::{Batch, Stream, Tensor, Transit, Verdict};

use crate::algorithm::{Call, Host};
use crate::backend::Connected;
use crate::channel::Span;
use crate::watch::Watch;
use crate::wire::{Action, Fields, Header};

static GROUPS: RwLock<Vec<&'static Group>> = RwLock::new(Vec::new());

/// What the groups of one job share.
struct World {
    watch: Arc<Watch>,
    host: Mutex<Host>,
    /// Where operations that were recorded for the GPU move host memory, so that the GPU's stream goes on.
    host_stream: &'static Stream,
    #[cfg(feature = "cuda")]
    nccl: Option<&'static crate::backend::nccl::Nccl>,
}

/// Two or more ranks, of which this process is one. Groups last as long as the process.
pub struct Group {
    world: &'static World,
    number: usize,
    /// The job's rank of each member.
    members: Vec<usize>,
    position: usize,
    digest: u64,
}

impl Group {
    pub(crate) fn of_all(connected: Connected, host_stream: &'static Stream) -> &'static Self {
        let watch = connected.host.watch.clone();
        let members = (0..watch.size).collect();
        let world = World {
            watch,
            host: Mutex::new(connected.host),
            host_stream,
            #[cfg(feature = "cuda")]
            nccl: connected.nccl,
        };
        Self::of(Box::leak(Box::new(world)), members)
    }

    fn of(world: &'static World, members: Vec<usize>) -> &'static Self {
        let mut groups = GROUPS.write();
        if let Some(known) =
            groups.iter().find(|group| std::ptr::eq(group.world, world) && group.members == members)
        {
            return known;
        }
        let position =
            members.iter().position(|&rank| rank == world.watch.rank).expect("a rank is in its own groups");
        let digest =
            u64::from_le_bytes(Fields(&hmac_sha256::Hash::hash(format!("{members:?}").as_bytes())).take());
        let group = Box::leak(Box::new(Self { world, number: groups.len(), members, position, digest }));
        groups.push(group);
        group
    }

    /// The group that has this [`Group::number`].
    pub fn numbered(number: usize) -> &'static Self {
        GROUPS.read()[number]
    }

    /// What this process knows it by.
    pub fn number(&self) -> usize {
        self.number
    }

    /// This process's place in it.
    pub fn rank(&self) -> usize {
        self.position
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The group of the members at `ranks`, in that order, unless this process is the only one.
    pub fn subset(&self, ranks: &[usize]) -> Option<&'static Self> {
        (ranks.len() > 1)
            .then(|| Self::of(self.world, ranks.iter().map(|&rank| self.members[rank]).collect()))
    }

    /// Whether NCCL runs `op` on `dtype`. Where it lacks the arithmetic, the ring beside it does.
    pub fn uses_nccl(&self, op: &CollectiveOp, dtype: Dtype) -> bool {
        self.gpu_stream(op, dtype).is_some()
    }

    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn gpu_stream(&self, op: &CollectiveOp, dtype: Dtype) -> Option<&'static Stream> {
        #[cfg(feature = "cuda")]
        return self.world.nccl.filter(|_| unipool_cuda::nccl::supports(op, dtype)).map(|nccl| nccl.stream);
        #[cfg(not(feature = "cuda"))]
        None
    }

    /// Queues `op` on `stream` or, if that is of the wrong processor for the back end, on a default stream.
    ///
    /// The operands must be contiguous, and as shape inference gives them. A send has the same for both.
    pub fn enqueue(
        &'static self,
        batch: &mut Batch,
        stream: &'static Stream,
        op: &CollectiveOp,
        input: Option<&Tensor>,
        output: &Tensor,
    ) {
        let bytes =
            [input, Some(output)].map(|tensor| {
                assert!(tensor.is_none_or(|tensor| tensor.layout.size() == 0
                    || tensor.layout.is_contiguous() && tensor.is_in_bounds()));
                tensor.map_or(0, |tensor| tensor.layout.size() * output.dtype.size())
            });
        let expected = match op {
            CollectiveOp::Gather => bytes[0] * self.size(),
            CollectiveOp::SumScatter => bytes[0] / self.size(),
            CollectiveOp::Receive(..) => bytes[1],
            _ => bytes[0],
        };
        assert_eq!(bytes[1], expected, "the output fits the operation");
        let count = input.unwrap_or(output).layout.size() as u64;
        let header = Header { action: Action::of(op), dtype: output.dtype, group: self.digest, count };
        let default = self.gpu_stream(op, output.dtype).unwrap_or(self.world.host_stream);
        let stream = if stream.is_gpu() == default.is_gpu() { stream } else { default };
        let mut promise = Promise { group: self, op: op.clone(), header, bytes, kept: false };
        batch.exchange(stream, op.name(), input, output, Box::new(move |transit| promise.keep(transit)));
    }
}

/// An operation that other ranks count on. If it is skipped, they must not take the next one for it.
struct Promise {
    group: &'static Group,
    op: CollectiveOp,
    header: Header,
    /// Of the input and the output.
    bytes: [usize; 2],
    kept: bool,
}

impl Promise {
    fn keep(&mut self, transit: Result<Transit>) -> Result<Option<Verdict>> {
        let Group { world, ref members, position, .. } = *self.group;
        let transit = transit.inspect_err(|cause| {
            world.watch.fail_here(&error!(Runtime, "the operands of {} failed. {cause}", self.op.name()));
        })?;
        world.watch.health()?;
        let (members, position) = match self.op {
            CollectiveOp::Send(to) => (&[members[position], members[to]][..], 0),
            CollectiveOp::Receive(from, _) => (&[members[from], members[position]][..], 1),
            _ => (&members[..], position),
        };
        let span = |address, len| Span { start: std::ptr::with_exposed_provenance_mut(address), len };
        let (input, output) = (span(transit.input, self.bytes[0]), span(transit.output, self.bytes[1]));
        let (call, mut host) =
            (Call { header: self.header, members, position, input, output }, world.host.lock());
        #[cfg(feature = "cuda")]
        if let Some(nccl) = world.nccl.filter(|_| self.group.uses_nccl(&self.op, self.header.dtype)) {
            return nccl.launch(&mut host, &call, &self.op, &transit).map(Some).inspect(|_| self.kept = true);
        }
        // SAFETY: `enqueue` checked the sizes. The one failure that a job can have leaks its operands.
        unsafe { host.run(&call) }.inspect_err(|_| std::mem::forget(transit))?;
        self.kept = true;
        Ok(None)
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if !self.kept {
            self.group.world.watch.fail_here(&error!(Runtime, "{} was abandoned.", self.op.name()));
        }
    }
}
