//! Hands kernels to a stream in runs.
//!
//! A launch costs the host more than a small kernel costs the GPU. So kernels are held back until the next
//! fence, and a run that has been seen before goes as one CUDA graph, with the changed arguments patched in.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use unipool_ir::{Error, Result};

use crate::event::Stream;
use crate::graph::{Function, Graph, Grid, Run};

/// So many kernels of a batch are launched at once, so that the GPU need not wait for the rest.
const PROMPT_LAUNCHES: usize = 3;
/// A shorter run costs less as plain launches.
const SHORTEST_GRAPH: usize = 6;
/// Making a graph costs about as much as launching its kernels this many times.
const SIGHTINGS: u32 = 3;
const MOST_RUNS: usize = 512;

/// What is known of a run.
struct Record {
    functions: Vec<Function>,
    sightings: u32,
    graph: Option<Graph>,
}

/// How far a batch has come.
#[derive(Default)]
struct Batch {
    /// The launches of the runtime, each of which is any number of kernels.
    launches: usize,
    kernels: usize,
    runs: usize,
    /// The launches of which a kernel was held back and then refused.
    refused: Vec<(usize, Error)>,
}

impl Batch {
    /// The later kernels of a refused launch must not run, since they trust what the earlier ones wrote.
    fn refusal(&self, launch: usize) -> Option<&Error> {
        self.refused.last().filter(|(refused, _)| *refused == launch).map(|(_, error)| error)
    }
}

/// A stream, with the kernels that it has not been handed yet. Its context must be current.
pub(crate) struct Sequence {
    /// By the hash of a run's functions and its number in its batch, so that like runs of different layers
    /// each keep their own arguments.
    known: FxHashMap<u64, Record>,
    held: Run,
    /// The launch that each held kernel belongs to.
    owners: Vec<usize>,
    batch: Batch,
    /// Takes a copy of each kernel, and is dropped if other work comes between them.
    pub copy: Option<Run>,
    stream: Stream,
    /// Whether it drops its kernels, which are only to be compiled.
    is_rehearsal: bool,
}

impl Sequence {
    pub(crate) fn new(stream: Stream) -> Self {
        let (known, held, owners, batch) = Default::default();
        Self { known, held, owners, batch, copy: None, stream, is_rehearsal: false }
    }

    pub(crate) fn rehearsal(stream: Stream) -> Self {
        Self { is_rehearsal: true, ..Self::new(stream) }
    }

    /// Notes that the coming kernels are those of the batch's next launch.
    pub(crate) fn begin_launch(&mut self) {
        self.batch.launches += 1;
    }

    /// # Safety
    /// The words must be the function's parameter, and the memory that they name must stay valid until a
    /// later fence has passed.
    pub(crate) unsafe fn push(&mut self, function: Function, grid: Grid, words: &[u64]) -> Result<()> {
        if self.is_rehearsal {
            return Ok(());
        }
        let launch = self.batch.launches - 1;
        if let Some(error) = self.batch.refusal(launch) {
            return Err(error.clone());
        }
        if let Some(copy) = &mut self.copy {
            copy.push(function, grid, words);
        }
        self.batch.kernels += 1;
        if self.batch.kernels <= PROMPT_LAUNCHES {
            // SAFETY: the caller vouches for the words, and keeps the memory until the kernel has run.
            return unsafe { function.launch(&self.stream, grid, words) };
        }
        self.held.push(function, grid, words);
        self.owners.push(launch);
        Ok(())
    }

    /// Starts what was held back, and gives the stream for other work to follow it.
    pub(crate) fn flushed(&mut self) -> &Stream {
        assert!(!self.is_rehearsal, "a library would use memory that is not there");
        self.copy = None;
        if !self.owners.is_empty() {
            if self.owners.len() < SHORTEST_GRAPH || !self.start_as_graph() {
                self.start_one_by_one();
            }
            self.batch.runs += 1;
            self.held.clear();
            self.owners.clear();
        }
        &self.stream
    }

    /// Starts what was held back, and gives the launches that were refused after they had been accepted.
    pub(crate) fn refusals(&mut self) -> Vec<(usize, Error)> {
        self.flushed();
        std::mem::take(&mut self.batch.refused)
    }

    pub(crate) fn end_batch(&mut self) {
        self.batch = Batch::default();
    }

    fn start_one_by_one(&mut self) {
        for ((function, grid, words), &launch) in self.held.kernels().zip(&self.owners) {
            if self.batch.refusal(launch).is_some() {
                continue;
            }
            // SAFETY: it is a kernel that `push` was given, and no fence has followed it yet.
            if let Err(error) = unsafe { function.launch(&self.stream, grid, words) } {
                self.batch.refused.push((launch, error));
            }
        }
    }

    /// Whether it did.
    fn start_as_graph(&mut self) -> bool {
        let functions = &self.held.functions;
        let key = FxBuildHasher.hash_one((self.batch.runs, functions));
        let Some(record) = self.known.get_mut(&key).filter(|record| record.functions == *functions) else {
            if self.known.len() >= MOST_RUNS {
                self.known.clear();
            }
            self.known.insert(key, Record { functions: functions.clone(), sightings: 1, graph: None });
            return false;
        };
        record.sightings = record.sightings.saturating_add(1);
        if record.sightings == SIGHTINGS {
            record.graph = Graph::new(&self.held);
        }
        // SAFETY: the run has the kernels that `push` was given, and no fence has followed them yet.
        if record.graph.take_if(|graph| !unsafe { graph.launch(&self.stream, &self.held) }).is_some() {
            record.sightings = 0;
        }
        record.graph.is_some()
    }
}
