//! Lowers products together with their prologue and epilogues, if the layouts and the back end allow that.

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Branch, Kernel, Layout, Linear, Primitive, Routine, Tap, View};

use super::fused::Operands;
use super::{Frame, Lowerer, Results};
use crate::plan::flat::Flat;
use crate::plan::task::{BranchWork, FusedWork, LinearWork, Task};

impl Lowerer<'_> {
    pub(super) fn linear(
        &mut self,
        frame: &Frame,
        task: &Task,
        work: &LinearWork,
        prologue: Option<&FusedWork>,
        results: &mut Results,
    ) -> Option<()> {
        let (flat, x) = (frame.flat, frame.flat.spec(work.rows));
        let depth = x.shape[x.shape.len() - 1];
        let format = match flat.primitive(work.products[0]) {
            Some(&Primitive::Routine(Routine::QuantizedMatmul(format))) => Some(format),
            _ => None,
        };
        let mut linear = Box::new(Linear {
            rows: x.size() / depth,
            depth,
            dtype: x.dtype,
            format,
            prologue: None,
            matrices: work.products.len(),
            branches: SmallVec::new(),
        });
        if let Some(prologue) = prologue {
            let kernel = linear.prologue.insert(self.bind(frame, task, prologue, results)?);
            self.operands.reshape([0, 0], kernel, &[linear.rows, depth])?;
            if !kernel.reduced.is_empty() {
                kernel.reduced = AxisSet::EMPTY.with(1);
            }
        } else {
            let x = self.contiguous(frame.value(work.rows).clone());
            self.operands.inputs.push(x.with_layout(x.layout.as_matrix()));
        }
        for &weights in work.products.iter().flat_map(|&product| &flat.operands(product)[1..]) {
            let weights = frame.value(weights);
            self.operands.inputs.push(match format {
                Some(_) => weights.layout.is_contiguous().then(|| weights.clone())?,
                None => weights.with_layout(lines(&weights.layout)?),
            });
        }
        for branch in &work.branches {
            let first = self.operands.counts();
            let mut epilogue = self.bind(frame, task, &branch.epilogue, results)?;
            let inner = epilogue.shape.last().copied().unwrap_or(1);
            let features = inner * (1 + usize::from(branch.epilogue.rotation.is_some()));
            let width = flat.spec(branch.sources[0].step).shape.last().copied()?;
            // The views between a product and its readers may have made rows of several of its rows.
            width.is_multiple_of(features).then_some(())?;
            self.operands.reshape(first, &mut epilogue, &[linear.rows, width / features, inner])?;
            linear.branches.push(Branch { taps: taps(flat, branch, inner), epilogue });
        }
        let Operands { inputs, outputs, .. } = &self.operands;
        let on_cpu = || {
            let views: Vec<_> =
                inputs.iter().chain(outputs).map(|value| (value.dtype, &value.layout)).collect();
            unipool_cpu::supports_linear(&linear, &views)
        };
        let is_offered = inputs.len() <= Linear::MAX_INPUTS && (self.stream().is_gpu() || on_cpu());
        (is_offered && self.launch_bound(Kernel::Linear(linear))).then_some(())
    }
}

/// A right side `[K, N]` as `N` contiguous lines.
fn lines(matrix: &Layout) -> Option<Layout> {
    let mut lines = matrix.pick([1, 0]);
    let order = lines.matrix_order().filter(|order| !order.transposed)?;
    lines.strides.copy_from_slice(&[order.leading as isize, 1]);
    Some(lines)
}

fn taps(flat: &Flat, branch: &BranchWork, inner: usize) -> SmallVec<[Tap; 2]> {
    let mut taps = SmallVec::new();
    for source in &branch.sources {
        let first = match flat.view(source.step) {
            Some(View::Slice(slice)) => slice.start[slice.start.len() - 1],
            _ => 0,
        };
        let tap = |offset, steps| Tap { matrix: source.matrix, first: first + offset, steps };
        match branch.epilogue.rotation.and_then(|step| flat.rotation(step)) {
            None => taps.push(tap(0, [inner, 1])),
            Some(rotation) if rotation.traditional => {
                taps.extend([0, 1].map(|offset| tap(offset, [2 * inner, 2])))
            }
            Some(_) => taps.extend([0, inner].map(|offset| tap(offset, [2 * inner, 1]))),
        }
    }
    taps
}
