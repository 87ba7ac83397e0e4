//! Products with quantized weights of every format, on values whose sums are exact in any order.

use unipool_ir::{Dtype, Format, Kernel, Layout, Mode, Routine, Scalar};

use crate::harness::{Host, Random, launch, seeds};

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

#[test]
fn random_products_match_a_plain_loop() {
    for seed in seeds(300) {
        let random = &mut Random(seed);
        let format = match random.pick(&[
            Mode::Affine,
            Mode::Affine,
            Mode::Affine,
            Mode::Mxfp4,
            Mode::Mxfp8,
            Mode::Nvfp4,
        ]) {
            Mode::Affine => Format::new(
                Mode::Affine,
                Some(random.pick(&[32, 64, 128])),
                Some(random.pick(&[1, 2, 3, 4, 4, 5, 6, 8])),
            ),
            mode => Format::new(mode, None, None),
        };
        let (format, dtype) =
            (format.unwrap(), random.pick(&[Dtype::F32, Dtype::BF16, Dtype::BF16, Dtype::F16]));
        let (mode, bits, size) = (format.mode(), format.bits(), format.group_size());
        let (m, n, groups) = loop {
            let (m, n) = (
                random.pick(&[1, 1, 1, 2, 3, 4, 5, 17, 50, 140, 270]),
                random.pick(&[1, 3, 8, 13, 37, 70, 300]),
            );
            let groups = random.pick(&[1, 2, 3, 9, 25, 51]);
            if m * n * groups * size < 3_000_000 {
                break (m, n, groups);
            }
        };
        let k = groups * size;
        // Wide exponents are drawn only where few of them meet, and NaN is one of those.
        let wild = mode == Mode::Mxfp8 && groups == 1;
        let mut code = |_| match random.below(1 << bits) {
            code if mode == Mode::Mxfp8 && !wild => code & 0x8f | 0x30,
            code => code,
        };
        let codes: Vec<usize> = (0..n * k).map(&mut code).collect();
        let mut words = vec![0u32; n * k * bits / 32];
        for bit in 0..n * k * bits {
            words[bit / 32] |= (codes[bit / bits] as u32 >> (bit % bits) & 1) << (bit % 32);
        }
        let exponents: Vec<i32> = (0..n * groups).map(|_| random.below(3) as i32 - 1).collect();
        // A multiple of the scale, so that the weights are exact in `bfloat16` too.
        let biases: Vec<f64> =
            exponents.iter().map(|&e| -(random.below(1 << bits) as f64) * 2f64.powi(e)).collect();
        let x: Vec<f64> = (0..m * k)
            .map(|at| if wild && at % k != at / k % k { 0.0 } else { random.below(5) as f64 - 2.0 })
            .collect();
        let per_group = Layout::contiguous(&[n, groups]);
        let mut inputs = vec![
            Host::filled(Layout::contiguous(&[m, k]), dtype, |at| x[at].into()),
            Host::filled(Layout::contiguous(&[n, k * bits / 32]), Dtype::U32, |at| words[at].into()),
            match mode {
                Mode::Affine => Host::filled(per_group.clone(), dtype, |at| 2f64.powi(exponents[at]).into()),
                Mode::Nvfp4 => {
                    Host::filled(per_group.clone(), Dtype::U8, |at| (8 * (exponents[at] + 7)).into())
                }
                _ => Host::filled(per_group.clone(), Dtype::U8, |at| (exponents[at] + 127).into()),
            },
        ];
        inputs.extend((mode == Mode::Affine).then(|| Host::filled(per_group, dtype, |at| biases[at].into())));
        let mut outputs = [Host::new(Layout::contiguous(&[m, n]), dtype)];
        launch(Kernel::Routine(Routine::QuantizedMatmul(format)), &inputs, &mut outputs).unwrap();
        let weight = |(at, &code): (usize, &usize)| match 2f64.powi(exponents[at / size]) {
            scale if mode == Mode::Affine => code as f64 * scale + biases[at / size],
            scale => minifloat(code, bits) * scale,
        };
        let weights: Vec<f64> = codes.iter().enumerate().map(weight).collect();
        for (at, got) in outputs[0].values().into_iter().enumerate() {
            let sum: f64 = x[at / n * k..][..k].iter().zip(&weights[at % n * k..]).map(|(x, w)| x * w).sum();
            let (got, wanted) = (got.to_f64(), Scalar::from(sum).cast(dtype).to_f64());
            let same = got == wanted || got.is_nan() && wanted.is_nan();
            assert!(same, "seed {seed}: {m}×{k}×{n} {dtype} {format:?}, at {at}: {got}, not {wanted}");
        }
    }
}
