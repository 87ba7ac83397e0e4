//! Products with prologues and epilogues, against a plain loop between the same programs as kernels of their own.

use unipool_ir::{
    AxisSet, BinaryOp, Branch, Dtype, Expr, Fused, Kernel, Layout, Linear, ProgramBuilder, ReduceOp, Scalar,
    Tap, UnaryOp,
};

use crate::harness::{Host, Random, launch, launch_and_replay, seeds};
use crate::quantized::{dot, random_format, random_weights};

/// Small integers with any layout, broadcast along some axes.
fn operand(random: &mut Random, shape: &[usize], dtype: Dtype) -> Host {
    let own: Vec<usize> = shape.iter().map(|&length| random.pick(&[1, length, length])).collect();
    Host::filled(random.layout(&own), dtype, |_| (random.below(3) as i32 - 1).into()).broadcast(shape)
}

/// Runs `fused` by itself. Returns its results, and unwritten outputs like those.
fn results(random: &mut Random, fused: &Fused, inputs: &[Host]) -> (Vec<Host>, Vec<Host>) {
    let mut pairs = Vec::new();
    for store in &fused.program.stores {
        let own = if store.per_row { fused.reduced.collapse(&fused.shape) } else { fused.shape.clone() };
        let (layout, dtype) = (random.layout(&own), fused.program.instructions[store.value].dtype);
        let output = || Host::new(layout.clone(), dtype).broadcast(&fused.shape);
        pairs.push((output(), output()));
    }
    let (mut written, unwritten): (Vec<_>, _) = pairs.into_iter().unzip();
    launch(Kernel::Fused(fused.clone()), inputs, &mut written).unwrap();
    (written, unwritten)
}

/// A sum, less up to two reductions of it, and perhaps with more stores.
fn prologue(random: &mut Random, shape: &[usize], dtype: Dtype) -> Fused {
    let mut builder = ProgramBuilder::default();
    let [a, b] = [0, 1].map(|input| builder.load(input, dtype, false));
    let sum = builder.push(Expr::Binary(BinaryOp::Add, a, b), dtype);
    let (mut x, mut others, stages) = (sum, vec![(sum, false)], random.below(3));
    for op in [ReduceOp::Max, ReduceOp::Min].into_iter().take(stages) {
        let wide = builder.cast(x, Dtype::F32);
        let total = builder.push(Expr::Reduce(op, wide), Dtype::F32);
        let narrow = builder.cast(total, dtype);
        x = builder.push(Expr::Binary(BinaryOp::Subtract, x, narrow), dtype);
        others.push((total, true));
    }
    builder.store(x, false);
    others
        .into_iter()
        .filter(|_| random.below(2) == 0)
        .for_each(|(value, per_row)| builder.store(value, per_row));
    builder.finish(shape, if stages == 0 { AxisSet::EMPTY } else { AxisSet::EMPTY.with(1) })
}

/// A bare store of each tap, or a mixture of the taps with so many other inputs.
fn epilogue(random: &mut Random, shape: &[usize], dtype: Dtype, taps: usize, others: usize) -> Fused {
    let mut builder = ProgramBuilder::default();
    let mut values: Vec<_> = (0..taps + others).map(|input| builder.load(input, dtype, false)).collect();
    if others > 0 {
        let first = builder.constant(Scalar::from_f64(random.below(9) as f64, dtype));
        let subtract = |total, &value| builder.push(Expr::Binary(BinaryOp::Subtract, value, total), dtype);
        let mixed = values.iter().fold(first, subtract);
        let wide = builder.cast(values[0], Dtype::F32);
        values = vec![mixed, builder.push(Expr::Unary(UnaryOp::Cos, wide), Dtype::F32)];
    }
    values.into_iter().for_each(|value| builder.store(value, false));
    builder.finish(shape, AxisSet::EMPTY)
}

#[test]
fn random_layers_match_their_parts() {
    for seed in seeds(250) {
        let random = &mut Random(seed);
        let format = (random.below(2) == 0).then(|| random_format(random));
        let dtype = random.pick(&[Dtype::F32, Dtype::BF16, Dtype::BF16, Dtype::F16]);
        let (rows, depth, [outer, inner]) = loop {
            let rows = random.pick(&[1, 1, 1, 1, 2, 3, 5, 12, 31, 40, 64, 150]);
            let depth =
                format.map_or(1, |format| format.group_size() / 8) * random.pick(&[8, 24, 72, 264, 1032]);
            let points = [random.pick(&[1, 1, 3, 10]), random.pick(&[1, 5, 32, 70, 400])];
            if (rows + 16) * depth * points[0] * points[1] < 2_500_000 {
                break (rows, depth + if format.is_none() { random.below(2) } else { 0 }, points);
            }
        };
        let lines = 2 * outer * inner;
        let prologue = (random.below(3) > 0).then(|| prologue(random, &[rows, depth], dtype));
        let (mut inputs, mut outputs, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        let x = if let Some(prologue) = &prologue {
            inputs.extend([(); 2].map(|()| operand(random, &[rows, depth], dtype)));
            (wanted, outputs) = results(random, prologue, &inputs);
            outputs.remove(0);
            wanted.remove(0).numbers()
        } else {
            let layout = Layout::contiguous(&[rows, depth]);
            inputs.push(Host::filled(layout, dtype, |_| (random.below(5) as i32 - 2).into()));
            inputs[0].numbers()
        };
        let mut matrices = Vec::new();
        for _ in 0..=random.below(3) {
            let (parts, values) = if let Some(format) = format {
                random_weights(random, format, dtype, &[lines, depth], false)
            } else {
                let mut layout = Layout::contiguous(&[lines, depth + random.pick(&[0, 3])]);
                layout.shape[1] = depth;
                let matrix = Host::filled(layout, dtype, |_| (random.below(5) as i32 - 2).into());
                (vec![matrix.clone()], matrix.numbers())
            };
            inputs.extend(parts);
            matrices.push(values);
        }
        let mut branch = |random: &mut Random| {
            let shape = [rows, random.pick(&[outer, outer, 1]), inner];
            // The halves of a matrix, those of each head, neighbours, and heads that take turns.
            let (second, steps) = random.pick(&[
                (outer * inner, [inner, 1]),
                (inner, [2 * inner, 1]),
                (1, [2 * inner, 2]),
                (outer, [1, 2 * outer]),
            ]);
            let firsts = [0, second].into_iter().take(random.pick(&[1, 2]));
            let taps: Vec<_> =
                firsts.map(|first| Tap { matrix: random.below(matrices.len()), first, steps }).collect();
            let product = |tap: &Tap| {
                Host::filled(Layout::contiguous(&shape), dtype, |at| {
                    let line = tap.first + at / inner % shape[1] * steps[0] + at % inner * steps[1];
                    let row = &x[at / inner / shape[1] * depth..][..depth];
                    dot(row, &matrices[tap.matrix][line * depth..], dtype).into()
                })
            };
            let others: Vec<_> = (0..random.below(3)).map(|_| operand(random, &shape, dtype)).collect();
            let epilogue = epilogue(random, &shape, dtype, taps.len(), others.len());
            let loaded: Vec<_> = taps.iter().map(product).chain(others.iter().cloned()).collect();
            let (written, unwritten) = results(random, &epilogue, &loaded);
            inputs.extend(others);
            outputs.extend(unwritten);
            wanted.extend(written);
            Branch { taps: taps.into(), epilogue }
        };
        let branches = (0..=random.below(Linear::MAX_BRANCHES)).map(|_| branch(random)).collect();
        let linear = Linear { rows, depth, dtype, format, prologue, matrices: matrices.len(), branches };
        assert!(unipool_cpu::supports_linear(&linear, &[]) || format.is_none() && rows > 12);
        launch_and_replay(Kernel::Linear(Box::new(linear.clone())), &inputs, &mut outputs).unwrap();
        let same = |(a, b): (f64, f64)| a == b || a.is_nan() && b.is_nan();
        for (output, (got, wanted)) in outputs.iter().zip(&wanted).enumerate() {
            let fault = got.numbers().into_iter().zip(wanted.numbers()).position(|pair| !same(pair));
            assert_eq!(fault, None, "seed {seed}, output {output} of {linear:?}");
        }
    }
}
