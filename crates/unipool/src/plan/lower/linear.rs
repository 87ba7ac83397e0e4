//! Lowers products together with their prologue and epilogues, if the layouts and the back end allow that.

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Branch, Kernel, Layout, Linear, Primitive, Routine, Tap, View};

use super::{Frame, Lowerer, Results, Value};
use crate::plan::flat::Flat;
use crate::plan::task::{BranchWork, FusedWork, LinearWork, Task};

impl Lowerer<'_> {
    pub(super) fn linear(
        &mut self,
        frame: &Frame,
        task: &Task,
        work: &LinearWork,
        prologue: Option<&FusedWork>,
    ) -> Option<Results> {
        let (flat, x) = (frame.flat, frame.flat.spec(work.rows));
        let depth = x.shape[x.shape.len() - 1];
        let rows = x.size() / depth;
        let format = match flat.primitive(work.products[0]) {
            Some(&Primitive::Routine(Routine::QuantizedMatmul(format))) => Some(format),
            _ => None,
        };
        let (mut inputs, mut outputs, mut results) =
            (Vec::with_capacity(24), SmallVec::<[Value; 8]>::new(), Results::new());
        let prologue = match prologue {
            Some(prologue) => {
                let mut bound = self.bind(frame, task, prologue, &mut results)?.reshape(&[rows, depth])?;
                if !bound.kernel.reduced.is_empty() {
                    bound.kernel.reduced = AxisSet::EMPTY.with(1);
                }
                inputs.extend(bound.inputs);
                outputs.extend(bound.outputs);
                Some(bound.kernel)
            }
            None => {
                let x = self.contiguous(frame.value(work.rows).clone());
                inputs.push(x.with_layout(x.layout.as_matrix()));
                None
            }
        };
        for &weights in work.products.iter().flat_map(|&product| &flat.operands(product)[1..]) {
            let weights = frame.value(weights);
            inputs.push(match format {
                Some(_) => weights.layout.is_contiguous().then(|| weights.clone())?,
                None => weights.with_layout(lines(&weights.layout)?),
            });
        }
        let mut branches = SmallVec::new();
        for branch in &work.branches {
            let bound = self.bind(frame, task, &branch.epilogue, &mut results)?;
            let columns = bound.kernel.shape.iter().product::<usize>() / rows;
            let inner = bound.kernel.shape.last().copied().unwrap_or(1);
            let features = inner * (1 + usize::from(branch.epilogue.rotation.is_some()));
            let width = |step: usize| flat.spec(step).shape.last().copied();
            // The views between a product and its readers may have made rows of several of its rows.
            if !branch.sources.iter().all(|source| {
                width(source.step)
                    .is_some_and(|width| width % features == 0 && width / features * inner == columns)
            }) {
                return None;
            }
            let bound = bound.reshape(&[rows, columns / inner, inner])?;
            inputs.extend(bound.inputs);
            outputs.extend(bound.outputs);
            branches.push(Branch { taps: taps(flat, branch, inner), epilogue: bound.kernel });
        }
        let linear =
            Linear { rows, depth, dtype: x.dtype, format, prologue, matrices: work.products.len(), branches };
        let count = inputs.len();
        inputs.extend(outputs);
        let on_cpu = || {
            let operands: SmallVec<[_; 24]> =
                inputs.iter().map(|value| (value.dtype, &value.layout)).collect();
            unipool_cpu::supports_linear(&linear, &operands)
        };
        let is_offered = count <= Linear::MAX_INPUTS && (self.lane().is_gpu() || on_cpu());
        (is_offered && self.launch(None, Kernel::Linear(Box::new(linear)), inputs, count)).then_some(results)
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
