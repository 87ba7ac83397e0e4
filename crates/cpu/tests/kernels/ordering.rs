//! Sorts, partitions, searches and scans against the standard library and plain loops.

use std::cmp::Ordering;

use unipool_ir::{BinaryOp, Complex32, Dtype, Kernel, Layout, Routine, Scalar};

use crate::harness::{Host, Random, launch, seeds};

fn run(routine: Routine, inputs: &[Host], dtype: Dtype) -> Vec<Scalar> {
    let mut outputs = [Host::new(inputs[inputs.len() - 1].layout.clone(), dtype)];
    launch(Kernel::Routine(routine), inputs, &mut outputs).unwrap();
    outputs[0].values()
}

fn compare(a: &Scalar, b: &Scalar) -> Ordering {
    let reals = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    a.to_i128()
        .cmp(&b.to_i128())
        .then(reals(a.to_f64(), b.to_f64()))
        .then(reals(a.imaginary(), b.imaginary()))
}

#[test]
fn sorts_are_stable_and_partitions_and_searches_agree() {
    for seed in seeds(200) {
        let random = &mut Random(seed);
        let (dtype, style) = (random.pick(&Dtype::ALL), random.below(5));
        let limit = random.pick(&[4, 20, 140, 140, 3000, 3000, 90_000]);
        let (length, rows) = (1 + random.below(limit), if limit > 3000 { 1 } else { 3 });
        let inputs = [Host::filled(Layout::contiguous(&[rows, length]), dtype, |position| match style {
            0 => random.pick(&[0.0, -0.0, 1.0, f64::NAN, -f64::NAN, f64::INFINITY, -1e30]).into(),
            1 => (position as i64 % 1000).into(),
            2 => Complex32::new(random.below(9) as f32 - 4.0, random.below(9) as f32 - 4.0).into(),
            3 => (random.pick(&[i64::MIN, 0, i64::MAX - 99]) + random.below(100) as i64).into(),
            _ => (random.bits() as i64 >> random.below(64)).into(),
        })];
        let (values, kth) = (inputs[0].values(), random.below(length));
        let sorted = run(Routine::Sort { indices: false }, &inputs, dtype);
        let order = run(Routine::Sort { indices: true }, &inputs, Dtype::U32);
        let parted = run(Routine::Partition { kth, indices: false }, &inputs, dtype);
        let places = run(Routine::Partition { kth, indices: true }, &inputs, Dtype::U32);
        let (right, [input]) = (seed % 2 == 0, inputs);
        let table = Host::filled(input.layout.clone(), dtype, |position| sorted[position]);
        let found = run(Routine::SearchSorted { right }, &[table, input], Dtype::U32);
        for row in (0..rows).map(|row| row * length..(row + 1) * length) {
            let (values, sorted, parted) = (&values[row.clone()], &sorted[row.clone()], &parted[row.clone()]);
            let positions =
                |all: &[Scalar]| all[row.clone()].iter().map(|i| i.bits() as usize).collect::<Vec<_>>();
            let picked = |order: &[usize]| order.iter().map(|&i| values[i]).collect::<Vec<_>>();
            let mut wanted: Vec<usize> = (0..length).collect();
            wanted.sort_by(|&a, &b| compare(&values[a], &values[b]));
            assert!(positions(&order) == wanted && sorted == picked(&wanted), "sort, seed {seed}");
            let mut places = positions(&places);
            assert!(parted == picked(&places), "partition, seed {seed}");
            let fits =
                |(i, x): (usize, &Scalar)| [Ordering::Equal, i.cmp(&kth)].contains(&compare(x, &sorted[kth]));
            places.sort_unstable();
            assert!(parted.iter().enumerate().all(fits) && places.into_iter().eq(0..length), "seed {seed}");
            let place =
                |x| sorted.partition_point(|y| compare(y, x).is_lt() || right && compare(y, x).is_eq());
            assert!(values.iter().map(place).eq(positions(&found)), "search, seed {seed}");
        }
    }
}

#[test]
fn scans_match_a_running_total() {
    let shapes =
        [[1, 1, 1], [3, 7, 1], [2, 9, 5], [2, 5, 1500], [3, 700, 1], [1, 270_001, 1], [1, 90_000, 3]];
    for seed in seeds(80) {
        let random = &mut Random(seed);
        let (shape, reverse, inclusive) = (random.pick(&shapes), seed & 1 == 1, seed & 2 == 2);
        let dtype = random.pick(&[Dtype::F32, Dtype::BF16, Dtype::F64, Dtype::I32]);
        type Case = (BinaryOp, fn(f64, f64) -> f64);
        let cases: [Case; 3] =
            [(BinaryOp::Add, |a, b| a + b), (BinaryOp::Maximum, f64::max), (BinaryOp::Minimum, f64::min)];
        let (op, join) = random.pick(&cases);
        let inputs =
            [Host::filled(Layout::contiguous(&shape), dtype, |_| (random.below(201) as i32 - 100).into())];
        let got = run(Routine::Scan { op, axis: 1, reverse, inclusive }, &inputs, dtype);
        let ([outer, length, inner], values) = (shape, inputs[0].values());
        for line in 0..outer * inner {
            let mut total = op.identity(dtype).unwrap().to_f64();
            for step in (0..length).map(|step| if reverse { length - 1 - step } else { step }) {
                let at = (line / inner * length + step) * inner + line % inner;
                let next = join(total, values[at].to_f64());
                assert_eq!(
                    got[at],
                    Scalar::from_f64(if inclusive { next } else { total }, dtype),
                    "seed {seed}"
                );
                total = next;
            }
        }
    }
}
