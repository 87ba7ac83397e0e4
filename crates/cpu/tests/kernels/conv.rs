//! The three roles of a convolution against the sum that defines them.

use unipool_ir::{Conv, ConvAxis, ConvRole, Dtype, Kernel, Layout, Routine, Scalar};

use crate::harness::{Host, Random, launch, seeds};

#[test]
fn every_role_matches_the_defining_sum() {
    for seed in seeds(150) {
        let random = &mut Random(seed);
        let rank = 1 + random.below(3);
        let mut axis = || {
            let (input, window) = (1 + random.below([1500, 24, 6][rank - 1]), 1 + random.below(4));
            let (stride, dilation, padding) =
                (random.pick(&[1, 1, 2, 3]), random.pick(&[1, 1, 2]), random.below(3));
            ConvAxis {
                input,
                window,
                output: 1 + random.below(input / stride + 2),
                stride,
                dilation,
                padding,
            }
        };
        let axes: Vec<ConvAxis> = (0..rank).map(|_| axis()).collect();
        let sizes =
            [(1, 1, 1), (1, 3, 20), (1, 7, 70), (1, 1100, 1), (3, 2, 5), (2, 1, 3), (5, 1, 1), (150, 1, 1)];
        let ((groups, channels, filters), batch) = (random.pick(&sizes), 1 + random.below(2));
        let layout = |first: usize, length: fn(&ConvAxis) -> usize, last: usize| {
            Layout::contiguous(
                &[first].into_iter().chain(axes.iter().map(length)).chain([last]).collect::<Vec<_>>(),
            )
        };
        let layouts = [
            layout(batch, |axis| axis.input, groups * channels),
            layout(groups * filters, |axis| axis.window, channels),
            layout(batch, |axis| axis.output, groups * filters),
        ];
        let [x, w, y] =
            layouts.each_ref().map(|l| (0..l.size()).map(|_| random.below(5) as i32 - 2).collect::<Vec<_>>());
        let mut sums = layouts.each_ref().map(|layout| vec![0; layout.size()]);
        let window = w.len() / (groups * filters * channels);
        for (pixel, tap) in
            (0..y.len() / (groups * filters)).flat_map(|p| (0..window).map(move |tap| (p, tap)))
        {
            let (mut rest, mut source, mut step) = ((pixel, tap), Some(0), 1);
            for axis in axes.iter().rev() {
                let at = (rest.0 % axis.output * axis.stride + rest.1 % axis.window * axis.dilation)
                    .checked_sub(axis.padding);
                source = source.zip(at.filter(|&at| at < axis.input)).map(|(source, at)| source + at * step);
                (rest, step) = ((rest.0 / axis.output, rest.1 / axis.window), step * axis.input);
            }
            let Some(source) = source.map(|source| source + rest.0 * step) else { continue };
            for (filter, channel) in (0..groups * filters).flat_map(|f| (0..channels).map(move |c| (f, c))) {
                let i = (source * groups + filter / filters) * channels + channel;
                let (j, k) =
                    ((filter * window + tap) * channels + channel, pixel * groups * filters + filter);
                sums[0][i] += w[j] * y[k];
                sums[1][j] += x[i] * y[k];
                sums[2][k] += x[i] * w[j];
            }
        }
        let dtype = random.pick(&[Dtype::F32, Dtype::F32, Dtype::BF16, Dtype::F64]);
        let host = |i: usize| Host::filled(layouts[i].clone(), dtype, |at| [&x, &w, &y][i][at].into());
        for (role, from, to) in
            [(ConvRole::Output, [0, 1], 2), (ConvRole::Input, [2, 1], 0), (ConvRole::Weight, [0, 2], 1)]
        {
            let conv = Conv { role, axes: axes.clone(), groups, tf32: false, padding_after: Vec::new() };
            let mut outputs = [Host::new(layouts[to].clone(), dtype)];
            launch(Kernel::Routine(Routine::Conv(conv.clone())), &from.map(host), &mut outputs).unwrap();
            let wanted = sums[to].iter().map(|&sum| Scalar::from(sum).cast(dtype).to_f64());
            assert!(outputs[0].values().into_iter().map(Scalar::to_f64).eq(wanted), "seed {seed}: {conv:?}");
        }
    }
}
