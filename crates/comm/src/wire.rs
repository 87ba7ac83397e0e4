//! The records that ranks send each other. All have a fixed size, and numbers are little-endian.

use std::fmt;

use unipool_ir::{CollectiveOp, Dtype, ReduceOp};

/// Takes fields off the front of a record.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    pub(crate) fn take<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().expect("a record holds all its fields");
        self.0 = rest;
        *field
    }

    pub(crate) fn number(&mut self) -> u32 {
        u32::from_le_bytes(self.take())
    }
}

/// Joins fields, and pads them with zeros.
pub(crate) fn record<const N: usize>(fields: &[&[u8]]) -> [u8; N] {
    let (mut record, mut end) = ([0; N], 0);
    for field in fields {
        record[end..end + field.len()].copy_from_slice(field);
        end += field.len();
    }
    record
}

/// An operation, as both ends of a link see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Sum,
    Max,
    Min,
    Gather,
    SumScatter,
    Transfer,
    Join,
}

impl Action {
    pub(crate) const ALL: [Self; 7] =
        [Self::Sum, Self::Max, Self::Min, Self::Gather, Self::SumScatter, Self::Transfer, Self::Join];

    pub(crate) fn of(op: &CollectiveOp) -> Self {
        match op {
            CollectiveOp::Reduce(ReduceOp::Max) => Self::Max,
            CollectiveOp::Reduce(ReduceOp::Min) => Self::Min,
            CollectiveOp::Reduce(_) => Self::Sum,
            CollectiveOp::Gather => Self::Gather,
            CollectiveOp::SumScatter => Self::SumScatter,
            CollectiveOp::Send(_) | CollectiveOp::Receive(..) => Self::Transfer,
        }
    }
}

/// What comes before the data of an operation on every link. Ranks agree if their headers are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub action: Action,
    pub dtype: Dtype,
    /// A digest of the group's members.
    pub group: u64,
    /// The elements of the input or, where there is none, of the output.
    pub count: u64,
}

impl Header {
    /// A multiple of every dtype's size, so that what follows stays aligned.
    pub(crate) const BYTES: usize = 24;
    const MARK: [u8; 6] = *b"upool1";

    /// The header of an exchange of `bytes` bytes while ranks find each other.
    pub(crate) fn joining(bytes: usize) -> Self {
        Self { action: Action::Join, dtype: Dtype::U8, group: 0, count: bytes as u64 }
    }

    pub(crate) fn encode(self) -> [u8; Self::BYTES] {
        let kinds = [self.action as u8, self.dtype as u8];
        record(&[&Self::MARK, &kinds, &self.group.to_le_bytes(), &self.count.to_le_bytes()])
    }

    pub(crate) fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let (mark, [action, dtype]) = (fields.take(), fields.take());
        (mark == Self::MARK).then_some(Self {
            action: *Action::ALL.get(usize::from(action))?,
            dtype: *Dtype::ALL.get(usize::from(dtype))?,
            group: u64::from_le_bytes(fields.take()),
            count: u64::from_le_bytes(fields.take()),
        })
    }

    /// Why `rank`, which sent this header, cannot go on with `peer`, which sent `theirs`.
    pub(crate) fn disagreement(self, rank: usize, peer: usize, theirs: &[u8; Self::BYTES]) -> String {
        let Some(theirs) = Self::decode(theirs) else {
            return format!("What rank {peer} sent to rank {rank} is not the start of an operation.");
        };
        let subject = match () {
            () if self.action != theirs.action => "operation",
            () if self.group != theirs.group => "group",
            () if self.dtype != theirs.dtype => "dtype",
            () => "size",
        };
        format!(
            "The ranks disagree on the {subject}: rank {peer} runs {theirs}, and rank {rank} runs {self}."
        )
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["all_sum", "all_max", "all_min", "all_gather", "sum_scatter", "send or recv", "init"];
        write!(f, "{} of {} {}", names[self.action as usize], self.count, self.dtype)
    }
}

/// News for every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// The job cannot go on, for this reason.
    Failed(String),
    /// A rank's process has ended.
    Gone(u32),
    /// A rank is waiting for another. The number grows with each such notice.
    Waiting(u32, u32),
}

impl Notice {
    pub(crate) const BYTES: usize = 512;
    const TEXT: usize = Self::BYTES - 12;

    pub(crate) fn encode(&self) -> [u8; Self::BYTES] {
        let (kind, rank, number, text) = match *self {
            Self::Failed(ref cause) => {
                let text = &cause[..cause.floor_char_boundary(Self::TEXT)];
                (1, 0, text.len() as u32, text)
            }
            Self::Gone(rank) => (2, rank, 0, ""),
            Self::Waiting(rank, serial) => (3, rank, serial, ""),
        };
        record(&[[kind, rank, number].map(u32::to_le_bytes).as_flattened(), text.as_bytes()])
    }

    /// `None` unless it is a notice about a job of `size` ranks.
    pub(crate) fn decode(bytes: &[u8; Self::BYTES], size: usize) -> Option<Self> {
        let mut fields = Fields(bytes);
        match (fields.number(), fields.number(), fields.number()) {
            (_, rank, _) if rank as usize >= size => None,
            (1, _, length) => {
                Some(Self::Failed(str::from_utf8(fields.0.get(..length as usize)?).ok()?.into()))
            }
            (2, rank, _) => Some(Self::Gone(rank)),
            (3, rank, serial) => Some(Self::Waiting(rank, serial)),
            _ => None,
        }
    }
}
