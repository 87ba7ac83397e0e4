//! A transposed convolution with strides as a sub-pixel convolution: one without strides, whose channels are the
//! pixels of each stride, and then a pixel shuffle. It multiplies no inserted zeros, and has wider rows.

use unipool_ir::{Conv, ConvAxis, ConvRole, Fused, Kernel, Layout, Routine, Scalar, Shape, Spec};

use super::{Lowerer, Value, Values};
use crate::plan::limits;

/// The pixels of an axis that become channels: its stride, or else one.
fn phases(axis: &ConvAxis) -> usize {
    if axis.dilation == 1 && axis.stride <= axis.input { axis.stride } else { 1 }
}

fn shape(first: usize, spatial: impl Iterator<Item = usize>, last: &[usize]) -> Shape {
    [first].into_iter().chain(spatial).chain(last.iter().copied()).collect()
}

/// Of the axes of `[first, a0, b0, a1, b1, ..]`, which has so many pairs, all the `a` or all the `b`.
fn of_pairs(pairs: usize, side: usize) -> impl Iterator<Item = usize> {
    (0..pairs).map(move |pair| 1 + 2 * pair + side)
}

impl Lowerer<'_> {
    pub(super) fn suits_subpixel(&self, conv: &Conv, result: &Spec) -> bool {
        conv.role == ConvRole::Input
            && conv.axes.iter().any(|axis| phases(axis) > 1)
            && result.shape[result.shape.len() - 1] < limits(self.stream).subpixel_channels
    }

    pub(super) fn subpixel(&mut self, conv: &Conv, mut inputs: Values, spec: &Spec) -> Value {
        let (rank, batch, groups) = (conv.axes.len(), spec.shape[0], conv.groups);
        let channels = spec.shape[rank + 1] / groups;
        // A window shorter than its stride leaves the other phases at zero.
        let filled: Shape = conv.axes.iter().map(|axis| phases(axis).min(axis.window)).collect();
        let coarse = |axis: &ConvAxis| ConvAxis {
            input: (axis.input + axis.padding % phases(axis)).div_ceil(phases(axis)),
            window: axis.window.div_ceil(phases(axis)),
            stride: axis.stride / phases(axis),
            padding: axis.padding / phases(axis),
            ..*axis
        };
        let axes: Vec<ConvAxis> = conv.axes.iter().map(coarse).collect();
        let weight = self.weight_by_phase(inputs.remove(1), &axes, &filled);
        let signal = self.contiguous(inputs.remove(0));
        let width = groups * filled.iter().product::<usize>() * channels;
        let sums = self.allocate(
            &Spec::new(&shape(batch, axes.iter().map(|axis| axis.input), &[width]), spec.dtype),
            None,
        );

        let lengths = || axes.iter().zip(&conv.axes).map(|(coarse, fine)| [coarse.input, phases(fine)]);
        let whole = shape(batch, lengths().map(|[count, phases]| count * phases), &[groups * channels]);
        let mut places = Layout::contiguous(&shape(batch, lengths().flatten(), &[groups, channels]));
        of_pairs(rank, 1).zip(&filled).for_each(|(axis, &filled)| places.shape[axis] = filled);
        let order = [0].into_iter().chain(of_pairs(rank, 0)).chain([2 * rank + 1]).chain(of_pairs(rank, 1));
        let places = places.pick(order.chain([2 * rank + 2]));

        let routine = Routine::Conv(Conv { axes, padding_after: Vec::new(), ..conv.clone() });
        self.launch(None, Kernel::Routine(routine), [signal, weight, sums.clone()], 2);
        let shuffled = self.spread(&sums.with_layout(Layout::contiguous(&places.shape)), &whole, places);
        if whole == spec.shape {
            return shuffled;
        }
        let margins = conv.axes.iter().zip(&shuffled.layout.strides[1..]);
        let offset = margins.map(|(axis, &stride)| axis.padding % phases(axis) * stride as usize).sum();
        self.copy(
            &shuffled.with_layout(Layout { shape: spec.shape.clone(), offset, ..shuffled.layout.clone() }),
            None,
        )
    }

    /// `[O, ..window, C]` as `[O, ..coarse window, phases * C]`.
    fn weight_by_phase(&mut self, weight: Value, axes: &[ConvAxis], phases: &[usize]) -> Value {
        let (rank, filters, channels) =
            (axes.len(), weight.layout.shape[0], weight.layout.shape[axes.len() + 1]);
        let taps = || axes.iter().zip(phases).map(|(axis, &phases)| [axis.window, phases]);
        let whole = shape(filters, taps().map(|[window, phases]| window * phases), &[channels]);
        let padded = match whole == weight.layout.shape {
            true => self.contiguous(weight),
            false => self.spread(
                &weight,
                &whole,
                Layout { shape: weight.layout.shape.clone(), ..Layout::contiguous(&whole) },
            ),
        };
        let pairs = Layout {
            offset: padded.layout.offset,
            ..Layout::contiguous(&shape(filters, taps().flatten(), &[channels]))
        };
        let order = [0].into_iter().chain(of_pairs(rank, 0)).chain(of_pairs(rank, 1)).chain([2 * rank + 1]);
        let sorted = self.contiguous(padded.with_layout(pairs.pick(order)));
        let width = phases.iter().product::<usize>() * channels;
        let merged = Layout::contiguous(&shape(filters, axes.iter().map(|axis| axis.window), &[width]));
        sorted.with_layout(Layout { offset: sorted.layout.offset, ..merged })
    }

    /// A new array of the shape `whole`, with `from` in some of its `places` and zeros in the rest.
    fn spread(&mut self, from: &Value, whole: &[usize], places: Layout) -> Value {
        let all = self.allocate(&Spec::new(whole, from.dtype), None);
        if places.size() < all.layout.size() {
            let zeros = Fused::fill(whole, Scalar::from_i128(0, from.dtype));
            self.launch(Some("fill"), Kernel::Fused(zeros), [all.clone()], 0);
        }
        self.copy_into(from, all.with_layout(places));
        all
    }
}
