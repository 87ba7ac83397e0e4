//! The routines that have hand-written shaders.

mod call;
mod index;
mod order;
mod product;
mod report;
mod sequence;

pub(crate) use call::Shader;
use unipool_ir::{Dtype, Layout, Result, Routine, error};
use unipool_runtime::{Operand, Scratch, Verdict};

use self::report::Report;
use crate::device::Device;
use crate::queue::Recorder;

pub(crate) fn supports(device: &Device, routine: &Routine, operands: &[(Dtype, &Layout)]) -> bool {
    let (dtype, first) = operands[0];
    let bindable = || operands.iter().all(|&(dtype, layout)| call::fits(device, layout, dtype.size()));
    // Sorting takes a key of two words for each element, and scattering a total too.
    let sortable = || call::fits(device, &Layout::contiguous(&first.shape), 8);
    match routine {
        Routine::Matmul { .. } => device.has(dtype),
        Routine::GatherMatmul { .. } | Routine::SegmentedMatmul { .. } => {
            let terms = first.shape[first.shape.len() - 1];
            bindable() && device.has(dtype) && dtype != Dtype::C64 && product::can_sum(device, terms)
        }
        Routine::RandomBits(words) => *words < 1 << 31,
        Routine::Gather(_) => bindable() && call::fits(device, operands[operands.len() - 1].1, 4),
        Routine::Scatter { combine, .. } => {
            bindable() && sortable() && (combine.is_none() || device.has(dtype))
        }
        Routine::Scan { op, .. } => {
            bindable() && device.has(dtype) && crate::wgsl::knows(unipool_ir::Expr::Binary(*op, 0, 0), dtype)
        }
        Routine::Sort { .. } | Routine::Partition { .. } => bindable() && sortable() && device.has(dtype),
        Routine::SearchSorted { .. } => bindable() && device.has(dtype),
        Routine::Conv(conv) => {
            bindable() && device.has(dtype) && product::can_convolve(device, conv, operands)
        }
        _ => false,
    }
}

pub(crate) fn launch(
    recorder: &mut Recorder,
    routine: &Routine,
    inputs: &[Operand],
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<Option<Verdict>> {
    let mut checked = |index: &Operand, run: &dyn Fn(&mut Recorder, &Report) -> Result<()>| {
        let report = Report::new(&recorder.device)?;
        run(recorder, &report).map(|()| Some(report.verdict(index.dtype.is_signed())))
    };
    match (routine, inputs) {
        (&Routine::Gather(axes), [source, indices @ ..]) => {
            return checked(&indices[0], &|recorder, report| {
                index::gather(recorder, axes, source, indices, output, report, scratch)
            });
        }
        (&Routine::Scatter { axes, combine }, [updates, indices @ ..]) => {
            return checked(&indices[0], &|recorder, report| {
                index::scatter(recorder, (axes, combine), updates, indices, output, report, scratch)
            });
        }
        (Routine::GatherMatmul { .. }, [a, b, left, right]) => {
            return checked(left, &|recorder, report| {
                product::gathered(recorder, [a, b], [left, right], output, report, scratch)
            });
        }
        (Routine::SegmentedMatmul { .. }, [a, b, segments]) => {
            return checked(segments, &|recorder, report| {
                product::segmented(recorder, [a, b], segments, output, report)
            });
        }
        (Routine::Matmul { .. }, [left, right]) => product::matmul(recorder, left, right, output, scratch),
        (Routine::Conv(conv), [a, b]) => product::convolve(recorder, conv, a, b, output),
        (&Routine::RandomBits(words), [keys]) => sequence::random_bits(recorder, words, keys, output),
        (&Routine::Scan { op, axis, reverse, inclusive }, [input]) => {
            sequence::scan(recorder, sequence::Scan { op, reverse, inclusive }, axis, input, output, scratch)
        }
        (&(Routine::Sort { indices } | Routine::Partition { indices, .. }), [input]) => {
            order::sort(recorder, indices, input, output, scratch)
        }
        (&Routine::SearchSorted { right }, [rows, values]) => {
            order::search(recorder, right, rows, values, output)
        }
        _ => Err(error!(Runtime, "[wgpu] There is no shader for {routine:?}.")),
    }?;
    Ok(None)
}
