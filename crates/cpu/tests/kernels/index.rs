//! Gathers and scatters over random layouts against a plain loop, and their index checks.

use unipool_ir::{AxisSet, Dtype, ErrorKind, Kernel, Layout, ReduceOp, Routine, Scalar, Shape};

use crate::harness::{Host, Random, launch, seeds};

#[test]
fn gathers_and_scatters_match_a_plain_loop() {
    for seed in seeds(300) {
        let random = &mut Random(seed);
        let shape: Shape = (0..3).map(|axis| random.pick(&[1, 2, 9, [40, 700, 3][axis]])).collect();
        let axes = (0..3).filter(|_| random.below(3) == 0).collect::<AxisSet>().with(random.below(3));
        let (slice, outer) = (axes.remove(&shape), [random.pick(&[1, 3]), random.pick(&[1, 5, 600])]);
        let gathered: Shape = outer.iter().chain(&slice).copied().collect();
        let (length, count) = (slice.iter().product::<usize>(), outer[0] * outer[1]);
        if length * count > 500_000 {
            continue;
        }
        let (dtype, index_type) = (
            random.pick(&[Dtype::F32, Dtype::BF16, Dtype::I64, Dtype::I8]),
            random.pick(&[Dtype::I32, Dtype::I64]),
        );
        let small = |random: &mut Random, layout| {
            Host::filled(layout, dtype, |_| (random.below(9) as i32 - 4).into())
        };
        let layout = random.layout(&shape);
        let mut inputs = vec![small(random, layout)];
        for axis in axes.iter() {
            let own = outer.map(|n| random.pick(&[1, n, n]));
            let layout = random.layout(&own);
            let index = |_| (random.below(2 * shape[axis]) as i64 - shape[axis] as i64).into();
            inputs.push(Host::filled(layout, index_type, index).broadcast(&outer));
        }
        let (dense, indices): (_, Vec<_>) =
            (Layout::contiguous(&shape), inputs[1..].iter().map(Host::values).collect());
        let within = dense.pick((0..3).filter(|&axis| !axes.contains(axis)));
        let place = |at: usize| {
            let offset = |(axis, indices): (usize, &Vec<Scalar>)| {
                indices[at / length].get::<i64>().rem_euclid(shape[axis] as i64) as usize
                    * dense.strides[axis] as usize
            };
            axes.iter().zip(&indices).map(offset).sum::<usize>() + within.locate(at % length)
        };
        let (source, mut outputs) = (inputs[0].values(), [Host::new(Layout::contiguous(&gathered), dtype)]);
        launch(Kernel::Routine(Routine::Gather(axes)), &inputs, &mut outputs).unwrap();
        assert!(
            (0..count * length).map(|at| source[place(at)]).eq(outputs[0].values()),
            "gather, seed {seed}"
        );

        let (combine, layout) =
            (random.pick(&[None, Some(ReduceOp::Sum), Some(ReduceOp::Max)]), random.layout(&gathered));
        inputs[0] = small(random, layout);
        let layout = random
            .pick(&[&dense, &Layout::contiguous(&[shape[2], shape[0], shape[1]]).pick([1, 2, 0])])
            .clone();
        let mut outputs = [small(random, layout)];
        let mut wanted: Vec<i32> = outputs[0].values().into_iter().map(Scalar::get).collect();
        for (at, update) in inputs[0].values().into_iter().map(Scalar::get::<i32>).enumerate() {
            let old = &mut wanted[place(at)];
            *old = combine
                .map_or(update, |op| if op == ReduceOp::Sum { *old + update } else { update.max(*old) });
        }
        launch(Kernel::Routine(Routine::Scatter { axes, combine }), &inputs, &mut outputs).unwrap();
        assert!(
            wanted.iter().map(|&x| Scalar::from(x).cast(dtype)).eq(outputs[0].values()),
            "scatter, seed {seed}"
        );
    }
}

#[test]
fn an_index_out_of_range_is_named() {
    for bad in [Scalar::from(5), (-6).into(), u32::MAX.into(), u64::MAX.into(), i64::MIN.into()] {
        let vector = |length: usize| Host::filled(Layout::contiguous(&[length]), Dtype::F32, |_| 0.into());
        let indices = || {
            Host::filled(Layout::contiguous(&[900]), bad.dtype(), |at| if at == 777 { bad } else { 0.into() })
        };
        let axes = AxisSet::EMPTY.with(0);
        for (routine, from, to) in
            [(Routine::Gather(axes), 5, 900), (Routine::Scatter { axes, combine: None }, 900, 5)]
        {
            let error =
                launch(Kernel::Routine(routine), &[vector(from), indices()], &mut [vector(to)]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Index);
            assert!(error.to_string().contains(&bad.to_i128().unwrap().to_string()), "{error}");
        }
    }
}
