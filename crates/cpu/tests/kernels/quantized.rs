//! Products with quantized weights of every format, on values whose sums are exact in any order.

use unipool_ir::{Dtype, ErrorKind, Format, Kernel, Layout, Mode, Routine, Scalar};

use crate::harness::{Host, Random, launch, launch_and_replay, seeds};

/// The value of an E2M1 or E4M3 code.
fn minifloat(code: usize, bits: usize) -> f64 {
    let (steps, bias) = if bits == 4 { (2, 1) } else { (8, 7) };
    let (negative, magnitude) = (code >> (bits - 1) == 1, code % (1 << (bits - 1)));
    let (exponent, fraction) = ((magnitude / steps) as i32, (magnitude % steps) as f64 / steps as f64);
    let value = if exponent == 0 { fraction } else { 1.0 + fraction } * 2f64.powi(exponent.max(1) - bias);
    if magnitude == 127 {
        f64::NAN
    } else if negative {
        -value
    } else {
        value
    }
}

pub fn random_format(random: &mut Random) -> Format {
    let format =
        match random.pick(&[Mode::Affine, Mode::Affine, Mode::Affine, Mode::Mxfp4, Mode::Mxfp8, Mode::Nvfp4])
        {
            Mode::Affine => Format::new(
                Mode::Affine,
                Some(random.pick(&[32, 64, 128])),
                Some(random.pick(&[1, 2, 3, 4, 4, 5, 6, 8])),
            ),
            mode => Format::new(mode, None, None),
        };
    format.unwrap()
}

/// The parts and the values of weights of this shape. Only `wild` ones have wide exponents and NaN.
pub fn random_weights(
    random: &mut Random,
    format: Format,
    dtype: Dtype,
    shape: &[usize],
    wild: bool,
) -> (Vec<Host>, Vec<f64>) {
    let (mode, bits, size) = (format.mode(), format.bits(), format.group_size());
    let (count, (&k, lines)) = (shape.iter().product::<usize>(), shape.split_last().unwrap());
    let mut code = |_| match random.below(1 << bits) {
        code if mode == Mode::Mxfp8 && !wild => code & 0x8f | 0x30,
        code => code,
    };
    let codes: Vec<usize> = (0..count).map(&mut code).collect();
    let mut words = vec![0u32; count * bits / 32];
    for bit in 0..count * bits {
        words[bit / 32] |= (codes[bit / bits] as u32 >> (bit % bits) & 1) << (bit % 32);
    }
    let exponents: Vec<i32> = (0..count / size).map(|_| random.below(3) as i32 - 1).collect();
    // A multiple of the scale, so that the weights are exact in `bfloat16` too.
    let biases: Vec<f64> =
        exponents.iter().map(|&e| -(random.below(1 << bits) as f64) * 2f64.powi(e)).collect();
    let of_lines = |length: usize| Layout::contiguous(&[lines, &[length]].concat());
    let mut parts = vec![
        Host::filled(of_lines(k * bits / 32), Dtype::U32, |at| words[at].into()),
        match mode {
            Mode::Affine => Host::filled(of_lines(k / size), dtype, |at| 2f64.powi(exponents[at]).into()),
            Mode::Nvfp4 => Host::filled(of_lines(k / size), Dtype::U8, |at| (8 * (exponents[at] + 7)).into()),
            _ => Host::filled(of_lines(k / size), Dtype::U8, |at| (exponents[at] + 127).into()),
        },
    ];
    parts.extend(
        (mode == Mode::Affine).then(|| Host::filled(of_lines(k / size), dtype, |at| biases[at].into())),
    );
    let weight = |(at, &code): (usize, &usize)| match 2f64.powi(exponents[at / size]) {
        scale if mode == Mode::Affine => code as f64 * scale + biases[at / size],
        scale => minifloat(code, bits) * scale,
    };
    (parts, codes.iter().enumerate().map(weight).collect())
}

/// The dot product of a row with the start of `line`, rounded to `dtype`.
pub fn dot(row: &[f64], line: &[f64], dtype: Dtype) -> f64 {
    Scalar::from(row.iter().zip(line).map(|(x, w)| x * w).sum::<f64>()).cast(dtype).to_f64()
}

#[test]
fn random_products_match_a_plain_loop() {
    for seed in seeds(300) {
        let random = &mut Random(seed);
        let format = random_format(random);
        let dtype = random.pick(&[Dtype::F32, Dtype::BF16, Dtype::BF16, Dtype::F16]);
        let (m, n, k) = loop {
            let m = random.pick(&[1, 1, 1, 2, 3, 4, 5, 17, 50, 140, 270]);
            let n = random.pick(&[1, 3, 8, 13, 37, 70, 300]);
            let k = random.pick(&[1, 2, 3, 9, 25, 51]) * format.group_size();
            if m * n * k < 3_000_000 {
                break (m, n, k);
            }
        };
        // Wide exponents are drawn only where few of them meet, and NaN is one of those.
        let wild = format.mode() == Mode::Mxfp8 && k == format.group_size();
        let (mut inputs, weights) = random_weights(random, format, dtype, &[n, k], wild);
        let x: Vec<f64> = (0..m * k)
            .map(|at| if wild && at % k != at / k % k { 0.0 } else { random.below(5) as f64 - 2.0 })
            .collect();
        inputs.insert(0, Host::filled(Layout::contiguous(&[m, k]), dtype, |at| x[at].into()));
        let mut outputs = [Host::new(Layout::contiguous(&[m, n]), dtype)];
        launch(Kernel::Routine(Routine::QuantizedMatmul(format)), &inputs, &mut outputs).unwrap();
        for (at, got) in outputs[0].values().into_iter().enumerate() {
            let (got, wanted) = (got.to_f64(), dot(&x[at / n * k..][..k], &weights[at % n * k..], dtype));
            let same = got == wanted || got.is_nan() && wanted.is_nan();
            assert!(same, "seed {seed}: {m}×{k}×{n} {dtype} {format:?}, at {at}: {got}, not {wanted}");
        }
    }
}

/// Experts are empty, have one row, or have more than a block, all in one launch.
#[test]
fn grouped_products_match_a_plain_loop() {
    for seed in seeds(150) {
        let random = &mut Random(seed);
        let format = random_format(random);
        let dtype = random.pick(&[Dtype::F32, Dtype::BF16, Dtype::BF16, Dtype::F16]);
        let (m, n, k) = (
            random.pick(&[1, 1, 1, 3]),
            random.pick(&[1, 13, 150]),
            random.pick(&[1, 3]) * format.group_size(),
        );
        let (experts, pairs) =
            (random.pick(&[1, 2, 7]), [random.pick(&[1, 5, 20, 150]), random.pick(&[1, 2])]);
        let (parts, weights) = random_weights(random, format, dtype, &[experts, n, k], false);
        let x = Host::filled(Layout::contiguous(&[9, m, k]), dtype, |_| (random.below(5) as i32 - 2).into());
        let mut inputs =
            [vec![x, random.indices(&pairs, 9), random.indices(&pairs, experts)], parts].concat();
        let mut outputs = [Host::new(Layout::contiguous(&[pairs[0], pairs[1], m, n]), dtype)];
        let kernel = Kernel::Routine(Routine::GatherQuantizedMatmul(format));
        launch_and_replay(kernel.clone(), &inputs, &mut outputs).unwrap();
        let [x, left, right] = [0, 1, 2].map(|input| inputs[input].numbers());
        for (at, got) in outputs[0].numbers().into_iter().enumerate() {
            let row = &x[(left[at / (m * n)] as usize * m + at / n % m) * k..][..k];
            let wanted = dot(row, &weights[(right[at / (m * n)] as usize * n + at % n) * k..], dtype);
            assert_eq!(got, wanted, "seed {seed}: {pairs:?} of {m}×{k}×{n} {dtype} {format:?}, at {at}");
        }
        inputs[2] = Host::filled(Layout::contiguous(&pairs), Dtype::U32, |_| (experts as u32).into());
        assert_eq!(launch(kernel, &inputs, &mut outputs).unwrap_err().kind(), ErrorKind::Index);
    }
}

#[test]
fn untransposed_products_match_a_plain_loop() {
    for seed in seeds(100) {
        let random = &mut Random(seed);
        let format = random_format(random);
        let dtype = random.pick(&[Dtype::F32, Dtype::BF16, Dtype::BF16, Dtype::F16]);
        let (m, n, k) = (
            random.pick(&[1, 1, 3]),
            random.pick(&[1, 3, 9]) * format.group_size(),
            random.pick(&[1, 7, 20, 45]),
        );
        let (experts, pairs) =
            (random.pick(&[1, 2, 7]), [random.pick(&[1, 5, 20, 100]), random.pick(&[1, 2])]);
        let (parts, weights) = random_weights(random, format, dtype, &[experts, k, n], false);
        let x = Host::filled(Layout::contiguous(&[9, m, k]), dtype, |_| (random.below(5) as i32 - 2).into());
        let inputs = [vec![x, random.indices(&pairs, 9), random.indices(&pairs, experts)], parts].concat();
        let mut outputs = [Host::new(Layout::contiguous(&[pairs[0], pairs[1], m, n]), dtype)];
        launch(Kernel::Routine(Routine::GatherQuantizedMatmulUntransposed(format)), &inputs, &mut outputs)
            .unwrap();
        let [x, left, right] = [0, 1, 2].map(|input| inputs[input].numbers());
        let columns: Vec<f64> =
            (0..weights.len()).map(|at| weights[(at / (n * k) * k + at % k) * n + at / k % n]).collect();
        for (at, got) in outputs[0].numbers().into_iter().enumerate() {
            let row = &x[(left[at / (m * n)] as usize * m + at / n % m) * k..][..k];
            let wanted = dot(row, &columns[(right[at / (m * n)] as usize * n + at % n) * k..], dtype);
            assert_eq!(got, wanted, "seed {seed}: {pairs:?} of {m}×{k}×{n} {dtype} {format:?}, at {at}");
        }
    }
}

/// One row of 4-bit weights is multiplied in integers on x86, which must cost no accuracy at any magnitude.
#[test]
fn one_row_is_as_accurate_as_a_sum_of_floats() {
    for seed in seeds(60) {
        let random = &mut Random(seed);
        let format = Format::new(Mode::Affine, Some(random.pick(&[32, 64, 128])), Some(4)).unwrap();
        let (n, k) = (13, random.pick(&[1, 2, 3, 5, 19, 64]) * format.group_size());
        let (mut inputs, weights) = random_weights(random, format, Dtype::F32, &[n, k], false);
        let (magnitude, spread) = (random.pick(&[1e-30, 1e-3, 1.0, 1e25]), random.pick(&[1, 4, 30]));
        let mean = random.pick(&[0.0, 0.5]);
        let mut term = |_| {
            let fraction = random.below(1 << 24) as f64 / f64::from(1 << 24) - mean;
            (magnitude * fraction / f64::from(1 << random.below(spread))).into()
        };
        inputs.insert(0, Host::filled(Layout::contiguous(&[1, k]), Dtype::F32, &mut term));
        let mut outputs = [Host::new(Layout::contiguous(&[1, n]), Dtype::F32)];
        let kernel = Kernel::Routine(Routine::QuantizedMatmul(format));
        launch(kernel.clone(), &inputs, &mut outputs).unwrap();
        let x = inputs[0].numbers();
        for (got, line) in outputs[0].numbers().into_iter().zip(weights.chunks(k)) {
            let greatest = line.iter().fold(0f64, |greatest, weight| greatest.max(weight.abs()));
            let bound = 3e-7 * greatest * x.iter().map(|term| term.abs()).sum::<f64>();
            let wanted = dot(&x, line, Dtype::F64);
            assert!((got - wanted).abs() <= bound, "seed {seed}: {got}, not {wanted}");
        }
        let bad = random.pick(&[f64::NAN, f64::INFINITY]);
        inputs[0] = Host::filled(Layout::contiguous(&[1, k]), Dtype::F32, |at| {
            if at == k - 3 { bad } else { x[at] }.into()
        });
        launch(kernel, &inputs, &mut outputs).unwrap();
        assert!(!outputs[0].numbers().into_iter().any(f64::is_finite), "seed {seed}");
    }
}
