//! One step of a plan, ready to run on any buffers that fit it.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use unipool_ir::{ConvRole, Dtype, Fused, Horizontal, Kernel, Layout, Linalg, Routine};

use crate::{Memo, Stream};

/// The dtype and layout of each input and then of each output.
pub type Views = Vec<(Dtype, Layout)>;

/// A launch or a join, with everything but its memory. A plan shares it between its replays.
pub struct Command {
    /// Without one it only hands the failures of its inputs on to its outputs.
    pub(crate) kernel: Option<Kernel>,
    pub(crate) views: Views,
    pub(crate) inputs: usize,
    pub(crate) on_gpu: bool,
    pub(crate) hands_over: bool,
    pub(crate) name: Option<String>,
    memo: Memo,
    dependencies: OnceLock<Box<Dependencies>>,
    has_run: AtomicBool,
}

impl Command {
    /// Runs `kernel` on `stream`, or on the CPU if that is a GPU's which lacks it. The first `inputs` views
    /// are read. They must all be as the kernel describes them; only their bounds are checked.
    pub fn launch(
        stream: &Stream,
        kernel: Kernel,
        views: Views,
        inputs: usize,
        name: Option<String>,
    ) -> Self {
        let on_gpu = stream.gpu.is_some_and(|gpu| {
            let operands: SmallVec<[_; 32]> = views.iter().map(|(dtype, layout)| (*dtype, layout)).collect();
            gpu.supports(&kernel, &operands)
        });
        Self { kernel: Some(kernel), on_gpu, name, ..Self::join(views, inputs) }
    }

    /// Waits for the first `inputs` views, and hands their failures on to the others.
    pub fn join(views: Views, inputs: usize) -> Self {
        let (kernel, on_gpu, hands_over, name, memo, dependencies, has_run) = Default::default();
        Self { kernel, views, inputs, on_gpu, hands_over, name, memo, dependencies, has_run }
    }

    /// Lets the copy of a whole buffer, which nothing later reads, take that buffer's memory instead if earlier readers
    /// on other streams have finished by then.
    #[must_use]
    pub fn handing_over(self) -> Self {
        Self { hands_over: true, ..self }
    }

    /// Whether the GPU runs it.
    pub fn is_on_gpu(&self) -> bool {
        self.on_gpu
    }

    /// Whether it has no kernel.
    pub fn is_join(&self) -> bool {
        self.kernel.is_none()
    }

    /// How many of its operands are inputs.
    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The bytes that it reads and that it writes. A broadcast element counts once, and an indexed operand
    /// for no more than the indices can reach.
    pub fn traffic(&self) -> [usize; 2] {
        let bytes = |(dtype, layout): &(Dtype, Layout)| {
            layout.axes().filter(|axis| axis.1 != 0).map(|axis| axis.0).product::<usize>() * dtype.size()
        };
        let mut touched: SmallVec<[usize; 8]> = self.views.iter().map(bytes).collect();
        let size = |operand: usize| self.views[operand].1.size();
        let mut pick_matrices = |indices: usize| {
            for operand in (0..self.inputs).filter(|operand| !(indices..indices + 2).contains(operand)) {
                let stack = self.views[operand].1.shape[0];
                touched[operand] = touched[operand] / stack * stack.min(size(indices));
            }
        };
        match &self.kernel {
            None => return [0; 2],
            Some(Kernel::Routine(Routine::GatherMatmul { .. })) => pick_matrices(2),
            Some(Kernel::Routine(
                Routine::GatherQuantizedMatmul(_) | Routine::GatherQuantizedMatmulUntransposed(_),
            )) => pick_matrices(1),
            Some(Kernel::Routine(Routine::Gather(_))) => touched[0] = touched[0].min(touched[self.inputs]),
            Some(Kernel::Routine(Routine::Scatter { .. })) => {
                touched[self.inputs] = touched[self.inputs].min(size(0) * self.views[0].0.size());
            }
            Some(_) => {}
        }
        let (read, written) = touched.split_at(self.inputs);
        [read, written].map(|operands| operands.iter().copied().fold(0, usize::saturating_add))
    }

    /// Whether it ends within a moment, so that a thread which must stay interruptible can run it.
    pub(crate) fn is_short(&self) -> bool {
        let are_few = |members: &[Fused]| {
            let points =
                members.iter().map(|fused| fused.shape.iter().product()).fold(0, usize::saturating_add);
            points <= (1 << 26) / members[0].program.instructions.len()
        };
        match &self.kernel {
            // For larger matrices, cuSOLVER steers the GPU from the host.
            Some(Kernel::Routine(Routine::Linalg(_))) if self.on_gpu => {
                self.views[0].1.shape.iter().rev().take(2).all(|&side| side <= Linalg::SMALL_SIDE)
            }
            _ if self.on_gpu => true,
            None => true,
            Some(Kernel::Fused(fused)) => are_few(std::slice::from_ref(fused)),
            Some(Kernel::Horizontal(horizontal)) => are_few(&horizontal.members),
            Some(_) if self.views.iter().any(|(_, layout)| layout.size() > 1 << 18) => false,
            Some(Kernel::Routine(routine)) => self.arithmetic(routine) <= 1 << 27,
            Some(Kernel::Linear(_)) => true,
        }
    }

    /// Roughly the multiply-adds of a routine whose operands are small, which can be far more than their elements.
    fn arithmetic(&self, routine: &Routine) -> usize {
        let shape = |operand: usize| &self.views[operand].1.shape[..];
        let size = |operand: usize| self.views[operand].1.size();
        let columns = |operand: usize| shape(operand).last().copied().unwrap_or(1);
        match routine {
            Routine::Matmul { .. }
            | Routine::GatherMatmul { .. }
            | Routine::SegmentedMatmul { .. }
            | Routine::QuantizedMatmul(_)
            | Routine::GatherQuantizedMatmul(_)
            | Routine::GatherQuantizedMatmulUntransposed(_) => size(self.inputs) * columns(0),
            Routine::Attention(_) | Routine::QuantizedAttention(..) | Routine::AttentionGradient(_) => {
                // Each score also costs an exponential.
                size(0) / columns(0) * shape(1)[2] * (columns(0) + columns(self.inputs) + 16)
            }
            Routine::Conv(conv) => {
                let (output, weight) = match conv.role {
                    ConvRole::Output => (2, 1),
                    ConvRole::Input => (0, 1),
                    ConvRole::Weight => (1, 2),
                };
                // With few channels, finding a window's elements costs more than multiplying them.
                size(output) * size(weight) / shape(weight)[0] * (1 + 16 / columns(weight))
            }
            Routine::Linalg(op) => {
                let iterates = matches!(
                    op,
                    Linalg::Svd { .. }
                        | Linalg::Eigh { .. }
                        | Linalg::Eig { .. }
                        | Linalg::PseudoInverse { .. }
                );
                let largest = (0..self.views.len()).map(size).max().unwrap_or(0);
                largest * columns(0).min(shape(0)[shape(0).len() - 2]) * if iterates { 64 } else { 1 }
            }
            // A user's code can take any time.
            Routine::Custom(_) => usize::MAX,
            _ => 0,
        }
    }

    /// From the second launch on: most commands that have run only once never run again.
    pub(crate) fn memo(&self) -> Option<&Memo> {
        let is_replay = self.has_run.load(Relaxed) || self.has_run.swap(true, Relaxed);
        is_replay.then_some(&self.memo)
    }

    /// Which inputs each output depends on. Sharing a kernel must not spread a failure.
    pub(crate) fn dependencies(&self) -> &Dependencies {
        self.dependencies.get_or_init(|| Box::new(self.find_dependencies()))
    }

    fn find_dependencies(&self) -> Dependencies {
        let of_program = |fused: &Fused| Some(fused.program.dependencies(|input| 1 << input));
        let (bits, members) = match &self.kernel {
            _ if self.views.len() == self.inputs + 1 => (None, 1),
            Some(Kernel::Fused(fused)) => (of_program(fused), 1),
            Some(Kernel::Horizontal(Horizontal { members })) => (of_program(&members[0]), members.len()),
            Some(Kernel::Linear(linear)) => (Some(linear.dependencies()), 1),
            _ => (None, 1),
        };
        Dependencies { bits, inputs: self.inputs / members }
    }
}

/// Those of a kernel, or of each member of a horizontal one.
pub(crate) struct Dependencies {
    /// For each output a bit for each input, unless every output depends on every input.
    bits: Option<SmallVec<[u64; 8]>>,
    inputs: usize,
}

impl Dependencies {
    /// The inputs behind an output of the launch.
    pub(crate) fn of(&self, output: usize) -> impl Iterator<Item = usize> {
        let bits = self.bits.as_ref().map(|bits| bits[output % bits.len()]);
        let first = self.bits.as_ref().map_or(0, |bits| output / bits.len() * self.inputs);
        let own = (0..self.inputs).filter(move |input| bits.is_none_or(|bits| bits >> input & 1 == 1));
        own.map(move |input| first + input)
    }
}
