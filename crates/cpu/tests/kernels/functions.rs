//! The elementary functions against `libm`, in units in the last place, special values included.

use unipool_ir::{AxisSet, BinaryOp, Dtype, Expr, Kernel, Layout, ProgramBuilder, Scalar, UnaryOp};

use crate::harness::{Host, Random, launch};

const EDGES: [f64; 19] = [
    0.0,
    1.0,
    2.0,
    3.0,
    0.5,
    1e-40,
    1e-310,
    88.72,
    89.4,
    103.9,
    709.7,
    745.1,
    1e9,
    3e38,
    1e300,
    0.999_999_94,
    1.0 - 1e-16,
    f64::INFINITY,
    f64::NAN,
];

fn arguments(dtype: Dtype, operand: usize) -> Host {
    let random = &mut Random(operand as u64);
    let edge =
        |index: usize| EDGES[index / 2 % EDGES.len()] * if index.is_multiple_of(2) { 1.0 } else { -1.0 };
    Host::filled(Layout::contiguous(&[60_000]), dtype, |position| match position {
        _ if position < 4 * EDGES.len().pow(2) => {
            edge(position / (2 * EDGES.len()).pow(operand as u32)).into()
        }
        ..20_000 => Scalar::from_bytes(dtype, &random.bits().to_le_bytes()[..dtype.size()]),
        _ => (random.bits() as i64 as f64 / 2f64.powi(63) * random.pick(&[0.01, 1.0, 1.0, 5.0, 110.0, 1e6]))
            .into(),
    })
}

fn run(expr: Expr, inputs: &[Host]) -> Vec<Scalar> {
    let (dtype, layout) = (inputs[0].dtype, &inputs[0].layout);
    let mut builder = ProgramBuilder::default();
    (0..inputs.len()).for_each(|input| _ = builder.load(input, dtype, false));
    let value = builder.push(expr, dtype);
    builder.store(value, false);
    let mut outputs = [Host::new(layout.clone(), dtype)];
    launch(Kernel::Fused(builder.finish(&layout.shape, AxisSet::EMPTY)), inputs, &mut outputs).unwrap();
    outputs[0].values()
}

/// How many floats lie between the two. A wrong sign, even of zero, or a wrong NaN is very many.
fn ulps(got: Scalar, wanted: f64) -> u64 {
    match (got.to_f64().is_nan(), wanted.is_nan()) {
        (false, false) => got.bits().abs_diff(Scalar::from_f64(wanted, got.dtype()).bits()),
        (a, b) => [u64::MAX, 0][usize::from(a == b)],
    }
}

/// By bisection on the bits of the result.
fn erf_inv(x: f64) -> f64 {
    let (mut low, mut high) = (0u64, 7f64.to_bits());
    while low < high {
        let y = f64::from_bits(low.midpoint(high));
        let short = if x.abs() < 0.5 { libm::erf(y) < x.abs() } else { libm::erfc(y) > 1.0 - x.abs() };
        (low, high) = if short { (y.to_bits() + 1, high) } else { (low, y.to_bits()) };
    }
    if x.abs() < 1.0 { f64::from_bits(low).copysign(x) } else { x.atanh() }
}

#[test]
fn functions_of_one_float() {
    use UnaryOp::*;
    let sigmoid = |x: f64| x.min(0.0).exp() / (1.0 + (-x.abs()).exp());
    type Case = (UnaryOp, fn(f64) -> f64, u64);
    let cases: [Case; 21] = [
        (Exp, libm::exp, 1),
        (Expm1, libm::expm1, 2),
        (Log, libm::log, 1),
        (Log2, libm::log2, 2),
        (Log10, libm::log10, 2),
        (Log1p, libm::log1p, 2),
        (Sin, libm::sin, 2),
        (Cos, libm::cos, 2),
        (Tan, libm::tan, 4),
        (Asin, libm::asin, 3),
        (Acos, libm::acos, 3),
        (Atan, libm::atan, 2),
        (Sinh, libm::sinh, 3),
        (Cosh, libm::cosh, 2),
        (Tanh, libm::tanh, 3),
        (Asinh, libm::asinh, 3),
        (Acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }, 3),
        (Atanh, libm::atanh, 3),
        (Erf, libm::erf, 2),
        (ErfInv, erf_inv, 4),
        (Sigmoid, sigmoid, 3),
    ];
    let mut faults = Vec::new();
    for inputs in [Dtype::F32, Dtype::F64].map(|dtype| [arguments(dtype, 0)]) {
        for (op, function, bound) in cases {
            let pairs = run(Expr::Unary(op, 0), &inputs).into_iter().zip(inputs[0].values());
            let (error, x) =
                pairs.map(|(y, x)| (ulps(y, function(x.to_f64())), x)).max_by_key(|e| e.0).unwrap();
            faults.extend(
                (error > bound).then(|| format!("{op:?} of {} {:e}: {error}", x.dtype(), x.to_f64())),
            );
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn functions_of_two_floats() {
    let remainder =
        |a: f64, b: f64| (if a % b != 0.0 && (a < 0.0) != (b < 0.0) { a % b + b } else { a % b }).copysign(b);
    type Case = (BinaryOp, fn(f64, f64) -> f64, u64);
    let cases: [Case; 3] = [
        (BinaryOp::Power, libm::pow, 1),
        (BinaryOp::Atan2, libm::atan2, 3),
        (BinaryOp::Remainder, remainder, 0),
    ];
    let inputs = [0, 1].map(|operand| arguments(Dtype::F32, operand));
    for (op, function, bound) in cases {
        let results = run(Expr::Binary(op, 0, 1), &inputs);
        for ((got, a), b) in results.into_iter().zip(inputs[0].values()).zip(inputs[1].values()) {
            let (a, b) = (a.to_f64(), b.to_f64());
            assert!(ulps(got, function(a, b)) <= bound, "{op:?}({a:e}, {b:e}) gave {:e}", got.to_f64());
        }
    }
}

#[test]
fn integer_ops_are_defined_everywhere() {
    use BinaryOp::*;
    for dtype in Dtype::ALL.into_iter().filter(|dtype| dtype.is_integer()) {
        let ((least, greatest), bits) = (dtype.integer_range().unwrap(), 8 * dtype.size() as i128);
        let edges = [0, 1, -1, 2, -2, 3, 7, -7, bits - 1, bits, least, least + 1, greatest, greatest - 1];
        let layout = Layout::contiguous(&[edges.len().pow(2)]);
        let inputs = [1, edges.len()].map(|step| {
            Host::filled(layout.clone(), dtype, |p| Scalar::from_i128(edges[p / step % edges.len()], dtype))
        });
        for op in [FloorDivide, Remainder, ShiftLeft, ShiftRight, Power] {
            let results = run(Expr::Binary(op, 0, 1), &inputs);
            for ((got, a), b) in results.into_iter().zip(inputs[0].values()).zip(inputs[1].values()) {
                let (a, b) = (a.to_i128().unwrap(), b.to_i128().unwrap());
                let floor = || (a * b.signum()).div_euclid(b.abs());
                let count = if (0..bits).contains(&b) { b } else { bits };
                let wanted = match op {
                    FloorDivide | Remainder if b == 0 => 0,
                    FloorDivide => floor(),
                    Remainder => a - floor() * b,
                    ShiftLeft => a << count,
                    ShiftRight => a >> count,
                    _ if b < 0 && a.abs() != 1 => 0,
                    _ => match u32::try_from(b.abs()) {
                        Ok(exponent) => a.wrapping_pow(exponent),
                        Err(_) => continue,
                    },
                };
                assert_eq!(got, Scalar::from_i128(wanted, dtype), "{op:?}({a}, {b})");
            }
        }
    }
}
