//! The routines that have hand-written shaders.

mod attention;
mod call;
mod gemv;
mod grouped;
mod index;
pub(crate) mod linear;
mod order;
mod product;
mod report;
mod sequence;
mod shader;
mod tiles;
mod tiling;

pub(crate) use gemv::FEW;
pub(crate) use report::{Report, Spares};
pub(crate) use shader::Shader;
use unipool_ir::{Dtype, Layout, Result, Routine, error};
use unipool_runtime::{Operand, Scratch, Verdict};

use crate::device::Device;
use crate::operand::{MAX_ELEMENTS, can_bind};
use crate::queue::Recorder;

/// The most keys, and terms of a quantized product, that a software device's loops get through.
const SOFTWARE_LOOP: usize = 1 << 15;

/// Tiles decode quantized weights as they load them, but may not round `float32` to TF32. With more rows than this it pays
/// to decode the weights first, for a product that may.
const PACKED_ROWS: usize = 128;

pub(crate) fn supports(device: &Device, routine: &Routine, operands: &[(Dtype, &Layout)]) -> bool {
    let ((dtype, first), (_, output)) = (operands[0], operands[operands.len() - 1]);
    // With the temporaries that one of its shaders binds too, each so many elements of so many bytes.
    let bindable = |temporaries: &[(usize, usize)]| {
        let spans = operands.iter().map(|(dtype, layout)| (layout.span().len(), dtype.size()));
        can_bind(device, spans.chain(temporaries.iter().copied()))
    };
    let countable = |layout: &Layout| layout.size() <= MAX_ELEMENTS;
    let last = first.shape.last().copied().unwrap_or(1);
    match routine {
        Routine::Matmul { .. } => device.has(dtype),
        Routine::GatherMatmul { .. } | Routine::SegmentedMatmul { .. } => {
            operands[..2].iter().all(|(_, stack)| stack.shape[0] <= MAX_ELEMENTS)
                && tiles::can_multiply(device, operands, last, 1)
        }
        Routine::Conv(conv) => product::can_convolve(device, conv, operands),
        Routine::QuantizedMatmul(_) if first.size() > gemv::FEW * last => {
            let (scales_dtype, scales) = operands[operands.len() - 2];
            let stand_in = (scales.span().len() * scales_dtype.size()).div_ceil(device.profile.page);
            let gains_by_tf32 = device
                .profile
                .factors(dtype, true, &[output.size(), last])
                .is_some_and(|factors| factors.split);
            !(gains_by_tf32 && first.size() > PACKED_ROWS * last)
                && tiles::can_multiply(device, operands, last, stand_in)
        }
        Routine::GatherQuantizedMatmul(_) | Routine::GatherQuantizedMatmulUntransposed(_)
            if grouped::pays(first, operands[3].1, operands[1].1.size()) =>
        {
            grouped::can_multiply(device, operands, operands[3].1.shape[0])
        }
        Routine::QuantizedMatmul(_) | Routine::GatherQuantizedMatmul(_) => {
            let (scales_dtype, scales) = operands[operands.len() - 2];
            bindable(&[(scales.span().len(), scales_dtype.size()), (1, 4)])
                && (!device.profile.software || last <= 32 * SOFTWARE_LOOP)
        }
        Routine::Attention(_) | Routine::QuantizedAttention(..) => {
            let stand_in = (first.span().len(), dtype.size());
            bindable(&[stand_in; 2])
                && attention::suits(first.shape[2], last.max(output.shape[3]))
                && (!device.profile.software || operands[1].1.shape[2] <= SOFTWARE_LOOP)
        }
        Routine::AttentionGradient(_) => {
            let (keys, heads) = (operands[1].1.shape[2], first.shape[1] / operands[1].1.shape[1]);
            let stand_in = (first.span().len(), dtype.size());
            bindable(&[stand_in, stand_in, (first.size() / last * 4, 4)])
                && last.max(operands[2].1.shape[3]) <= attention::MOST_TILED_FEATURES
                && (!device.profile.software
                    || keys.max(heads * first.shape[2].next_multiple_of(64)) <= SOFTWARE_LOOP)
        }
        Routine::Custom(kernel) => cfg!(target_vendor = "apple") && kernel.code.is_metal(),
        Routine::RandomBits(_) => false,
        Routine::Gather(_) => {
            // A broadcast source may have a longer axis than its memory.
            first.shape.iter().all(|&length| length <= MAX_ELEMENTS)
                && countable(operands[1].1)
                && bindable(&[(operands[1].1.size(), 4)])
        }
        Routine::Scatter { combine, .. } => {
            let positions = operands[1].1.size();
            let totals = (combine.map_or(1, |_| first.size()), dtype.widened().size());
            countable(first)
                && order::can_sort(device, positions)
                && bindable(&[totals, (2 * positions, 4), (positions, 4)])
                && (combine.is_none() || device.has(dtype))
        }
        Routine::Scan { .. } => {
            let chunks = (output.size().div_ceil(128), dtype.widened().size());
            bindable(&[chunks]) && device.has(dtype)
        }
        Routine::Sort { .. } | Routine::Partition { .. } => {
            let size = first.size();
            device.has(dtype) && order::can_sort(device, size) && bindable(&[(2 * size, 4), (size, 4)])
        }
        Routine::SearchSorted { .. } => last <= 1 << 30 && bindable(&[]) && device.has(dtype),
        _ => false,
    }
}

pub(crate) fn launch(
    recorder: &mut Recorder,
    routine: &Routine,
    inputs: &[Operand],
    outputs: &[Operand],
    scratch: &dyn Scratch,
) -> Result<Option<Verdict>> {
    let output = &outputs[0];
    let mut checked = |index: &Operand, run: &dyn Fn(&mut Recorder, &Report) -> Result<()>| {
        let report = Report::new(Spares::new(recorder.device))?;
        recorder.notes.iter_mut().for_each(|notes| notes.report(&report, index.dtype.is_signed()));
        // What was recorded before a failure must not write to the report once another launch has it.
        run(recorder, &report).inspect_err(|_| recorder.drain())?;
        Ok(Some(report.verdict(index.dtype.is_signed())))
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
        (&Routine::GatherMatmul { tf32 }, [a, b, left, right]) => {
            return checked(left, &|recorder, report| {
                product::gathered(recorder, [a, b], tf32, [left, right], output, report, scratch)
            });
        }
        (&Routine::GatherQuantizedMatmul(format), [x, left, right, weights @ ..]) => {
            return checked(left, &|recorder, report| {
                if grouped::pays(&x.layout, &weights[0].layout, left.layout.size()) {
                    let stack = grouped::Stack {
                        parts: weights,
                        format: Some(format),
                        along_terms: true,
                        tf32: false,
                    };
                    return grouped::multiply(recorder, x, stack, [left, right], output, report, scratch);
                }
                gemv::quantized(recorder, format, x, weights, Some((&inputs[1..3], report)), output)
            });
        }
        (&Routine::GatherQuantizedMatmulUntransposed(format), [x, left, right, parts @ ..]) => {
            let stack = grouped::Stack { parts, format: Some(format), along_terms: false, tf32: false };
            return checked(left, &|recorder, report| {
                grouped::multiply(recorder, x, stack, [left, right], output, report, scratch)
            });
        }
        (&Routine::SegmentedMatmul { tf32 }, [a, b, segments]) => {
            return checked(segments, &|recorder, report| {
                product::segmented(recorder, [a, b], tf32, segments, output, report, scratch)
            });
        }
        (&Routine::Matmul { tf32 }, [left, right]) => {
            product::matmul(recorder, [left, right], tf32, output, scratch)
        }
        (Routine::Conv(conv), [a, b]) => product::convolve(recorder, conv, [a, b], output, scratch),
        (&Routine::QuantizedMatmul(format), [x, weights @ ..]) if x.layout.shape[0] > gemv::FEW => {
            product::quantized(recorder, format, x, weights, output, scratch)
        }
        (&Routine::QuantizedMatmul(format), [x, weights @ ..]) => {
            gemv::quantized(recorder, format, x, weights, None, output)
        }
        (Routine::Attention(settings), _) => {
            attention::attend(recorder, (settings, None), inputs, output, scratch)
        }
        (Routine::AttentionGradient(settings), _) => {
            attention::gradient(recorder, settings, inputs, outputs, scratch)
        }
        (&Routine::QuantizedAttention(ref settings, format), _) => {
            attention::attend(recorder, (settings, Some(format)), inputs, output, scratch)
        }
        (&Routine::Scan { op, axis, reverse, inclusive }, [input]) => {
            sequence::scan(recorder, sequence::Scan { op, reverse, inclusive }, axis, input, output, scratch)
        }
        (&(Routine::Sort { indices } | Routine::Partition { indices, .. }), [input]) => {
            order::sort(recorder, indices, input, output, scratch)
        }
        (&Routine::SearchSorted { right }, [rows, values]) => {
            order::search(recorder, right, rows, values, output)
        }
        _ => Err(error!(Runtime, "[wgpu] There is no shader for {}.", unipool_ir::variant_name(routine))),
    }?;
    Ok(None)
}
