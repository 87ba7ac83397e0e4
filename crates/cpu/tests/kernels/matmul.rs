//! Products of small integers, which are exact in any order, through every path and ragged edge.

use unipool_ir::{Dtype, Kernel, Layout, Routine, Scalar};

use crate::harness::{Host, Random, launch, launch_and_replay, seeds};

fn matrices(random: &mut Random, batch: usize, [rows, columns]: [usize; 2], dtype: Dtype) -> Host {
    let (count, padding) = (random.pick(&[1, batch]), random.pick(&[0, 0, 3]));
    let mut layout = match random.below(2) {
        0 => Layout::contiguous(&[count, rows, columns + padding]),
        _ => Layout::contiguous(&[count, columns, rows + padding]).pick([0, 2, 1]),
    };
    layout.shape = [count, rows, columns].into_iter().collect();
    Host::filled(layout, dtype, |_| (random.below(5) as i32 - 2).into()).broadcast(&[batch, rows, columns])
}

#[test]
fn random_products_match_a_plain_loop() {
    use Dtype::*;
    for seed in seeds(400) {
        let random = &mut Random(seed);
        let sizes = [1, 1, 2, 3, 5, 7, 12, 13, 16, 30, 33, 50, 64, 100, 270, 600, 1200, 2100, 9000, 70_000];
        let (batch, [m, n, k]) = loop {
            let (batch, [m, n, k]) = (random.pick(&[1, 1, 3]), [(); 3].map(|()| random.pick(&sizes)));
            if batch * m * n * k < 12_000_000 && batch * (m * n).max(m * k).max(n * k) < 700_000 {
                break (batch, [m, n, k]);
            }
        };
        let dtype = random.pick(&[F32, F32, F32, BF16, BF16, F16, F64, I8, I32, I64, C64]);
        let inputs = [matrices(random, batch, [m, k], dtype), matrices(random, batch, [k, n], dtype)];
        let mut outputs = [Host::new(Layout::contiguous(&[batch, m, n]), dtype)];
        launch(Kernel::Routine(Routine::Matmul { tf32: false }), &inputs, &mut outputs).unwrap();
        let [a, b] = inputs.each_ref().map(|x| x.values().into_iter().map(Scalar::get).collect::<Vec<i32>>());
        for (at, got) in outputs[0].values().into_iter().enumerate() {
            let (row, column) = (&a[at / n * k..][..k], b[at / (m * n) * k * n + at % n..].iter().step_by(n));
            let wanted = Scalar::from(row.iter().zip(column).map(|(a, b)| a * b).sum::<i32>()).cast(dtype);
            assert_eq!(got.to_f64(), wanted.to_f64(), "seed {seed}: {batch} of {m}×{k}×{n} {dtype}, at {at}");
        }
    }
}

#[test]
fn gathered_products_take_indices_with_any_strides() {
    for seed in seeds(100) {
        let random = &mut Random(seed);
        let (m, n, k) = (random.pick(&[1, 1, 2, 5]), random.pick(&[3, 40, 70]), random.pick(&[7, 64, 300]));
        let dtype = random.pick(&[Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::I32]);
        let pairs = [random.pick(&[1, 4, 30]), random.pick(&[1, 3])];
        let [left, right] = [9, 4].map(|matrices| random.indices(&pairs, matrices));
        let inputs = [matrices(random, 9, [m, k], dtype), matrices(random, 4, [k, n], dtype), left, right];
        let mut outputs = [Host::new(Layout::contiguous(&[pairs[0], pairs[1], m, n]), dtype)];
        launch_and_replay(Kernel::Routine(Routine::GatherMatmul { tf32: false }), &inputs, &mut outputs)
            .unwrap();
        let [a, b, left, right] =
            inputs.each_ref().map(|x| x.values().into_iter().map(Scalar::get).collect::<Vec<i32>>());
        for (at, got) in outputs[0].values().into_iter().enumerate() {
            let row = &a[(left[at / (m * n)] as usize * m + at / n % m) * k..][..k];
            let column = b[right[at / (m * n)] as usize * k * n + at % n..].iter().step_by(n);
            let wanted = Scalar::from(row.iter().zip(column).map(|(a, b)| a * b).sum::<i32>()).cast(dtype);
            assert_eq!(
                got.to_f64(),
                wanted.to_f64(),
                "seed {seed}: {pairs:?} of {m}×{k}×{n} {dtype}, at {at}"
            );
        }
    }
}
