//! Random programs over random layouts. Values are small integers, so every order of summing agrees.

use unipool_ir::{
    AxisSet, BinaryOp, Complex32, Dtype, Expr, Fused, Kernel, Layout, ProgramBuilder, ReduceOp, Scalar,
    Shape, UnaryOp,
};

use crate::harness::{Host, Random, launch, launch_and_replay, seeds};

fn apply(op: BinaryOp, a: Scalar, b: Scalar) -> Scalar {
    let (x, y) = (a.to_f64(), b.to_f64());
    let exact = |value: f64| Scalar::from_i128(value as i128, a.dtype());
    match (op, a.to_i128().zip(b.to_i128())) {
        (BinaryOp::Less, Some((x, y))) => (x < y).into(),
        (BinaryOp::Less, None) => (x < y).into(),
        (BinaryOp::Add, Some((x, y))) => Scalar::from_i128(x + y, a.dtype()),
        (BinaryOp::Add, None) => exact(x + y),
        (BinaryOp::Subtract, Some((x, y))) => Scalar::from_i128(x - y, a.dtype()),
        (BinaryOp::Subtract, None) => exact(x - y),
        (BinaryOp::Maximum, _) => [a, b][usize::from(apply(BinaryOp::Less, a, b).get::<bool>())],
        (BinaryOp::Minimum, _) => [b, a][usize::from(apply(BinaryOp::Less, a, b).get::<bool>())],
        _ => unreachable!(),
    }
}

/// Every value of the program at every point.
fn reference(fused: &Fused, inputs: &[Host]) -> Vec<Vec<Scalar>> {
    let points = 0..fused.shape.iter().product();
    let rows = Layout::contiguous(&fused.reduced.collapse(&fused.shape)).broadcast(&fused.shape);
    let mut values: Vec<Vec<Scalar>> = Vec::new();
    for instruction in &fused.program.instructions {
        let each = |value: &dyn Fn(usize) -> Scalar| points.clone().map(value).collect();
        let next = match instruction.expr {
            Expr::Load(input) => inputs[input].values(),
            Expr::Constant(index) => each(&|_| fused.constants[index]),
            Expr::Counter(index) => {
                let axis = fused.counters[index].iter().next().unwrap();
                let step: usize = fused.shape[axis + 1..].iter().product();
                each(&|p| Scalar::from_i128((p / step % fused.shape[axis]) as i128, instruction.dtype))
            }
            Expr::Unary(_, a) => {
                each(&|p| apply(BinaryOp::Subtract, Scalar::from_i128(0, instruction.dtype), values[a][p]))
            }
            Expr::Binary(op, a, b) => each(&|p| apply(op, values[a][p], values[b][p])),
            Expr::Select(mask, a, b) => each(&|p| values[if values[mask][p].get() { a } else { b }][p]),
            Expr::Random(_) => unreachable!("these programs draw nothing"),
            Expr::Cast(a) => each(&|p| values[a][p].cast(instruction.dtype)),
            Expr::Reduce(op, a) => {
                let mut totals = vec![op.identity(instruction.dtype); rows.span().end];
                for p in points.clone() {
                    totals[rows.locate(p)] = apply(op.combine(), totals[rows.locate(p)], values[a][p]);
                }
                each(&|p| totals[rows.locate(p)])
            }
        };
        values.push(next);
    }
    values
}

fn random_shape(random: &mut Random) -> Shape {
    loop {
        let lengths = [1, 2, 3, 5, 8, 17, 33, 64, 130, 1100, 5000, 140_000];
        let shape: Shape = (0..random.below(5)).map(|_| random.pick(&lengths)).collect();
        if shape.iter().try_fold(1, |size, &n| Some(size * n).filter(|&size| size < 300_000)).is_some() {
            return shape;
        }
    }
}

#[test]
fn random_programs_match_a_plain_loop() {
    use Dtype::*;
    for seed in seeds(400) {
        let random = &mut Random(seed);
        let shape = random_shape(random);
        let (rank, stages) = (shape.len(), if shape.is_empty() { 0 } else { random.below(3) });
        let reduced: AxisSet = match stages {
            0 => AxisSet::EMPTY,
            1 => (0..rank).filter(|_| random.below(2) == 0).collect::<AxisSet>().with(random.below(rank)),
            _ => (random.below(rank)..rank).collect(),
        };
        let dtype = random.pick(&[F32, F32, F32, BF16, F16, F64, I32, I8, I64, U16, C64]);
        let mut builder = ProgramBuilder::default();
        let mut pool = vec![builder.constant(Scalar::from_i128(2, dtype))];
        let mut inputs = Vec::new();
        for input in 0..=random.below(3) {
            let own: Shape = shape.iter().map(|&n| if random.below(4) == 0 { 1 } else { n }).collect();
            let from = random.pick(&[dtype, dtype, Bool, I16, BF16]);
            let host = Host::filled(random.layout(&own), from, |_| (random.below(4) as i32).into());
            let loaded = builder.load(input, from, reduced.iter().all(|axis| own[axis] == 1));
            pool.push(builder.cast(loaded, dtype));
            inputs.push(host.broadcast(&shape));
        }
        if let Some(axis) = (0..rank).find(|&axis| shape[axis] < 20 && random.below(3) == 0) {
            let counter = builder.counter(AxisSet::EMPTY.with(axis), random.pick(&[I32, U64]));
            pool.push(builder.cast(counter, dtype));
        }
        let mut stores = Vec::new();
        for stage in 0..=stages {
            // After its reduction, a one-stage program works on rows alone.
            let only_rows = stages == 1 && stage == 1;
            for _ in 0..random.below(4) {
                let (a, b) = (pool[pool.len() - 1], if only_rows { pool[0] } else { random.pick(&pool) });
                let expr = match random.below(6) {
                    0 => Expr::Select(builder.push(Expr::Binary(BinaryOp::Less, a, b), Bool), pool[0], a),
                    1 => Expr::Unary(UnaryOp::Negative, a),
                    2 => Expr::Binary(BinaryOp::Maximum, b, a),
                    _ => Expr::Binary(random.pick(&[BinaryOp::Add, BinaryOp::Subtract]), b, a),
                };
                pool.push(builder.push(expr, dtype));
            }
            let last = pool[pool.len() - 1];
            if stage == stages || random.below(3) == 0 {
                stores.extend(std::iter::repeat_n((last, only_rows), 1 + random.below(4) / 3));
            }
            for _ in 0..if stage < stages { 1 + random.below(2) } else { 0 } {
                let wide = builder.cast(last, dtype.widened());
                let op = random.pick(&[ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min]);
                let op = if stages == 2 && stage == 0 { ReduceOp::Max } else { op };
                let total = builder.push(Expr::Reduce(op, wide), dtype.widened());
                stores.push((total, true));
                pool.push(if dtype == F16 && op == ReduceOp::Sum {
                    pool[0]
                } else {
                    builder.cast(total, dtype)
                });
            }
        }
        stores.iter().for_each(|&(value, per_row)| builder.store(value, per_row));
        let fused = builder.finish(&shape, reduced);
        let output = |&(value, per_row): &(usize, bool)| {
            let own = if per_row { reduced.collapse(&shape) } else { shape.clone() };
            Host::new(random.layout(&own), fused.program.instructions[value].dtype).broadcast(&shape)
        };
        let mut outputs: Vec<Host> = stores.iter().map(output).collect();
        launch_and_replay(Kernel::Fused(fused.clone()), &inputs, &mut outputs).unwrap();
        let wanted = reference(&fused, &inputs);
        for (output, &(value, _)) in outputs.iter().zip(&stores) {
            let differs = |(a, b): (&Scalar, &Scalar)| a != b && a.get::<Complex32>() != b.get::<Complex32>();
            let fault = output.values().iter().zip(&wanted[value]).position(differs);
            assert_eq!(fault, None, "seed {seed}, value {value} of {fused:?}");
        }
    }
}

/// Each output replaces an input that another one still needs, and the sine reads large arguments twice.
#[test]
fn maps_in_place_match_those_that_are_not() {
    for seed in seeds(100) {
        let random = &mut Random(seed);
        let shape = random_shape(random);
        let dtype = random.pick(&[Dtype::F32, Dtype::BF16, Dtype::F64]);
        let inputs = [dtype, dtype, Dtype::Bool, Dtype::Bool].map(|dtype| {
            Host::filled(random.layout(&shape), dtype, |_| random.pick(&[0.0, 1.5, -3.0, 3e9]).into())
        });
        let mut builder = ProgramBuilder::default();
        let [a, b, yes, no] = [0, 1, 2, 3].map(|input| builder.load(input, inputs[input].dtype, false));
        let sine = builder.push(Expr::Unary(UnaryOp::Sin, a), dtype);
        let sum = builder.push(Expr::Binary(BinaryOp::Add, a, b), dtype);
        let [first, second] = random.pick(&[[sine, sum], [sum, sine], [b, a], [sine, a], [a, sum]]);
        [first, second, no, yes].into_iter().for_each(|value| builder.store(value, false));
        let kernel = Kernel::Fused(builder.finish(&shape, AxisSet::EMPTY));
        let mut apart = inputs.each_ref().map(|input| Host::new(input.layout.clone(), input.dtype));
        launch(kernel.clone(), &inputs, &mut apart).unwrap();
        launch(kernel, &inputs, &mut inputs.clone()).unwrap();
        assert!(
            inputs.iter().zip(&apart).all(|(got, wanted)| got.values() == wanted.values()),
            "seed {seed}"
        );
    }
}

#[test]
fn casts_match_the_scalar_ones() {
    let edges =
        [0.0, -0.0, 0.5, -1.5, 255.9, 65504.0, 65520.0, 3e-8, 6e-5, 2147483648.0, -3e9, 1e19, 1e39, f64::NAN];
    for (from, to) in Dtype::ALL.into_iter().flat_map(|from| Dtype::ALL.map(|to| (from, to))) {
        let random = &mut Random(1);
        let layout = Layout::contiguous(&[if from.is_half() { 1 << 16 } else { 4001 }]);
        let input = Host::filled(layout.clone(), from, |position| match edges.get(position) {
            _ if from.is_half() => Scalar::from_bytes(from, &(position as u16).to_le_bytes()),
            Some(&edge) => edge.into(),
            None if position % 2 == 0 => ((random.bits() as i64 >> random.below(64)) as f64 / 64.0).into(),
            None => Scalar::from_bytes(from, &random.bits().to_le_bytes()[..from.size()]),
        });
        let (before, mut outputs) = (input.values(), [Host::new(layout.clone(), to)]);
        launch(Kernel::Fused(Fused::copy(&layout.shape, from, to)), &[input], &mut outputs).unwrap();
        for (got, x) in outputs[0].values().into_iter().zip(before) {
            assert!(
                got == x.cast(to) || got.to_f64().is_nan() && x.to_f64().is_nan(),
                "{x:?} became {got:?}"
            );
        }
    }
}

#[test]
fn any_nonzero_byte_is_true() {
    let layout = Layout::contiguous(&[300]);
    let inputs = [7, 100].map(|period| {
        let mut bytes = Host::filled(layout.clone(), Dtype::U8, |position| (position as u32 % period).into());
        bytes.dtype = Dtype::Bool;
        bytes
    });
    let mut builder = ProgramBuilder::default();
    let [a, b] = [0, 1].map(|input| builder.load(input, Dtype::Bool, false));
    type Case = (Expr, fn(bool, bool) -> bool);
    let cases: [Case; 5] = [
        (Expr::Binary(BinaryOp::And, a, b), |a, b| a & b),
        (Expr::Binary(BinaryOp::Or, a, b), |a, b| a | b),
        (Expr::Binary(BinaryOp::Equal, a, b), |a, b| a == b),
        (Expr::Unary(UnaryOp::Not, a), |a, _| !a),
        (Expr::Select(a, b, a), |a, b| a & b),
    ];
    for (expr, _) in cases {
        let value = builder.push(expr, Dtype::Bool);
        builder.store(value, false);
    }
    let mut outputs = cases.map(|_| Host::new(layout.clone(), Dtype::Bool));
    launch(Kernel::Fused(builder.finish(&layout.shape, AxisSet::EMPTY)), &inputs, &mut outputs).unwrap();
    for (mut output, (expr, function)) in outputs.into_iter().zip(cases) {
        output.dtype = Dtype::U8;
        let wanted =
            (0..300).map(|position| Scalar::from(u8::from(function(position % 7 != 0, position % 100 != 0))));
        assert!(wanted.eq(output.values()), "{expr:?}");
    }
}

#[test]
fn one_program_serves_other_constants_strides_and_axes() {
    let mut builder = ProgramBuilder::default();
    let loaded = builder.load(0, Dtype::BF16, false);
    let constant = builder.constant(Scalar::from_i128(0, Dtype::BF16));
    let sum = builder.push(Expr::Binary(BinaryOp::Add, loaded, constant), Dtype::BF16);
    let wide = builder.cast(sum, Dtype::F32);
    let total = builder.push(Expr::Reduce(ReduceOp::Sum, wide), Dtype::F32);
    builder.store(total, true);
    for seed in seeds(600) {
        let random = &mut Random(seed);
        let shape = [random.pick(&[1, 5, 6, 7]), random.pick(&[5, 6, 7])];
        let mut fused = builder.finish(&shape, AxisSet::EMPTY.with(random.below(2)));
        fused.constants[0] = Scalar::from_i128(random.below(9) as i128, Dtype::BF16);
        let inputs = [Host::filled(random.layout(&shape), Dtype::BF16, |at| (at as i32).into())];
        let result = Layout::contiguous(&fused.reduced.collapse(&shape));
        let mut outputs = [Host::new(result, Dtype::F32).broadcast(&shape)];
        launch(Kernel::Fused(fused.clone()), &inputs, &mut outputs).unwrap();
        assert_eq!(outputs[0].values(), reference(&fused, &inputs)[total], "seed {seed}");
    }
}
