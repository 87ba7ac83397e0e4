// Elementary functions of `f64`, for which shaders have none. They rely on no fused multiply-add, since a
// device may split it.

fn size_f64(x: f64) -> u64 { return bitcast<u64>(x) & 0x7ffffffffffffffflu; }
fn is_finite_f64(x: f64) -> bool { return size_f64(x) < 0x7ff0000000000000lu; }
fn has_sign_f64(x: f64) -> bool { return bitcast<i64>(x) < 0li; }
fn with_sign_f64(x: f64, of_sign: f64) -> f64 {
    return fit_f64(bitcast<f64>(size_f64(x) | (bitcast<u64>(of_sign) ^ size_f64(of_sign))));
}
fn infinity_f64() -> f64 { return bitcast<f64>(0x7ff0000000000000lu ^ u64(p.zero)); }
fn not_a_number_f64() -> f64 { return bitcast<f64>(0x7ff8000000000000lu ^ u64(p.zero)); }
fn unless_nan_f64(x: f64, result: f64) -> f64 { return select(result, x, is_nan_f64(x)); }

// Some drivers take ties of `f64` toward zero. Adding 2^52 leaves no bits for a fraction, and so rounds to
// even.
fn round_f64(x: f64) -> f64 {
    let size = bitcast<f64>(size_f64(x));
    let rounded = fit_f64(size + 4503599627370496.0lf) - 4503599627370496.0lf;
    return select(x, with_sign_f64(rounded, x), size_f64(x) < 0x4330000000000000lu);
}

// `x * 2^n` for `n` from -2044 to 2046.
fn scaled_f64(x: f64, n: i32) -> f64 {
    let some = n >> 1u;
    return fit_f64(x * bitcast<f64>(u64(some + 1023) << 52u)) * bitcast<f64>(u64(n - some + 1023) << 52u);
}

// A sum and a product, each with its rounding error.
fn exact_sum(a: f64, b: f64) -> vec2<f64> {
    let sum = fit_f64(a + b);
    let of_b = fit_f64(sum - a);
    return vec2(sum, fit_f64(a - fit_f64(sum - of_b)) + fit_f64(b - of_b));
}

fn exact_product(a: f64, b: f64) -> vec2<f64> {
    let upper = bitcast<vec2<f64>>(bitcast<vec2<u64>>(vec2(a, b)) & vec2(0xfffffffff8000000lu));
    let lower = vec2(fit_f64(a - upper.x), fit_f64(b - upper.y));
    let product = fit_f64(a * b);
    let rest = fit_f64(fit_f64(fit_f64(upper.x * upper.y) - product) + upper.x * lower.y);
    return vec2(product, fit_f64(rest + lower.x * upper.y) + lower.x * lower.y);
}

// `n * log(2)` in two parts, of which the first is exact.
fn doublings(n: f64) -> vec2<f64> {
    return vec2(fit_f64(n * 0.6931471803691238), fit_f64(n * 1.9082149292705877e-10));
}

// `n` and `r` where `exp(x + rest) = 2^n * (1 + r)`, by Taylor's series.
fn exp_parts_f64(x: f64, rest: f64) -> vec2<f64> {
    let n = round(x * 1.4426950408889634);
    let r = fit_f64(fit_f64(x - doublings(n).x) + fit_f64(rest - doublings(n).y));
    let far = 1.0 / 362880 + r * (1.0 / 3628800
        + r * (1.0 / 39916800 + r * (1.0 / 479001600 + r * (1.0 / 6227020800))));
    let near = 1.0 / 120 + r * (1.0 / 720 + r * (1.0 / 5040 + r * (1.0 / 40320 + r * far)));
    return vec2(n, fit_f64(r + r * r * (0.5 + r * (1.0 / 6 + r * (1.0 / 24 + r * near)))));
}

fn exp_times_two_to(x: f64, n: i32) -> f64 {
    let parts = exp_parts_f64(clamp(x, -750.0lf, 715.0lf), 0.0lf);
    return unless_nan_f64(x, scaled_f64(fit_f64(1.0 + parts.y), i32(parts.x) + n));
}

fn exp_f64(x: f64) -> f64 { return exp_times_two_to(x, 0); }

fn expm1_f64(x: f64) -> f64 {
    let parts = exp_parts_f64(clamp(x, -40.0lf, 710.0lf), 0.0lf);
    let half = scaled_f64(0.5lf, i32(parts.x));
    let size = 2.0 * fit_f64(half * parts.y + fit_f64(half - 0.5));
    return unless_nan_f64(x, with_sign_f64(select(size, x, abs(x) < 1e-17), x));
}

fn sigmoid_f64(x: f64) -> f64 {
    let small = exp_f64(-abs_f64(x));
    return select(1.0lf, small, has_sign_f64(x)) / (1.0 + small);
}

// `e`, and `log(m)` in two parts, where `|x| = m * 2^e` and `m` is within a factor of the root of two from
// one.
fn log_parts_f64(x: f64) -> vec3<f64> {
    let subnormal = size_f64(x) < 0x10000000000000lu;
    let bits = i64(select(size_f64(x), size_f64(f64(size_f64(x))), subnormal));
    let e = (bits - 0x3fe6a09e667f3bcdli) >> 52u;
    let f = fit_f64(bitcast<f64>(bits - (e << 52u)) - 1.0);
    let divisor = exact_sum(2.0lf, f);
    let s = fit_f64(f / divisor.x);
    let back = exact_product(s, divisor.x);
    let s_rest = fit_f64(fit_f64(fit_f64(f - back.x) - back.y) - s * divisor.y) / divisor.x;
    let z = s * s;
    let far = 2.0 / 13 + z * (2.0 / 15 + z * (2.0 / 17 + z * (2.0 / 19 + z * (2.0 / 21 + z * (2.0 / 23)))));
    let series = z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9 + z * (2.0 / 11 + z * far)))));
    return vec3(f64(i32(e) - select(0, 1074, subnormal)), fit_f64(2.0 * s),
        fit_f64(2.0 * s_rest * (1.0 + z) + s * series));
}

fn log_special_f64(x: f64, ordinary: f64) -> f64 {
    let positive = select(x, ordinary, is_finite_f64(x));
    return select(-infinity_f64(), select(positive, not_a_number_f64(), has_sign_f64(x)), is_nonzero_f64(x));
}

// The logarithm of `|x|` in two parts.
fn long_log(x: f64) -> vec2<f64> {
    let parts = log_parts_f64(x);
    let rough = exact_sum(doublings(parts.x).x, parts.y);
    return exact_sum(rough.x, fit_f64(rough.y + doublings(parts.x).y + parts.z));
}

fn log_f64(x: f64) -> f64 { return log_special_f64(x, long_log(x).x); }

fn log2_f64(x: f64) -> f64 {
    let parts = log_parts_f64(x);
    return log_special_f64(x, parts.x + fit_f64(parts.y + parts.z) * 1.4426950408889634);
}

fn log10_f64(x: f64) -> f64 {
    let natural = long_log(x);
    let rough = exact_product(natural.x, 0.4342944819032518lf);
    return log_special_f64(x, rough.x
        + fit_f64(rough.y + natural.y * 0.4342944819032518 + natural.x * 1.098319650216765e-17));
}

fn log1p_f64(x: f64) -> f64 {
    let sum = exact_sum(1.0lf, x);
    let rough = log_f64(sum.x);
    return select(rough, with_sign_f64(rough + sum.y / sum.x, x), is_finite_f64(rough));
}

fn log_add_exp_f64(a: f64, b: f64) -> f64 {
    let greater = maximum_f64(a, b);
    return select(greater, greater + log1p_f64(exp_f64(-abs_f64(a - b))), is_finite_f64(greater));
}

fn power_f64(x: f64, y: f64) -> f64 {
    if !is_nonzero_f64(y) | equal_f64(x, 1.0lf) { return 1.0lf; }
    if is_nan_f64(x) | is_nan_f64(y) { return not_a_number_f64(); }
    let base = abs_f64(x);
    let whole = !is_finite_f64(y) | (floor(y) == y);
    let odd = whole & is_finite_f64(y) & (floor(0.5 * y) != 0.5 * y);
    var size = 1.0lf;
    if base == 1.0 {
    } else if !is_nonzero_f64(x) | !is_finite_f64(x) | (abs_f64(y) > 1e20) {
        size = select(0.0lf, infinity_f64(), (base > 1.0) != has_sign_f64(y));
    } else if whole & (y > 0.0) & (y < select(8.0lf, 32.0lf, floor(base) == base)) {
        // Small whole powers should be exact where they can be.
        var square = base;
        for (var left = u32(y); left != 0u; left >>= 1u) {
            size = fit_f64(size * select(1.0lf, square, (left & 1u) != 0u));
            square = fit_f64(square * square);
        }
    } else {
        let natural = long_log(x);
        let exponent = exact_product(natural.x, y);
        let parts = exp_parts_f64(clamp(exponent.x, -750.0lf, 715.0lf),
            clamp(exponent.y + natural.y * y, -1e-9lf, 1e-9lf));
        size = scaled_f64(fit_f64(1.0 + parts.y), i32(parts.x));
    }
    if has_sign_f64(x) & !whole & is_nonzero_f64(x) & is_finite_f64(x) { return not_a_number_f64(); }
    return select(size, with_sign_f64(size, x), odd);
}

// Long division of the significands.
fn remainder_f64(a: f64, b: f64) -> f64 {
    if !is_finite_f64(a) | is_nan_f64(b) | !is_nonzero_f64(b) { return not_a_number_f64(); }
    var rest = a;
    if size_f64(a) >= size_f64(b) {
        let exponents = max(vec2u(u32(size_f64(a) >> 52u), u32(size_f64(b) >> 52u)), vec2u(1u));
        let divisor = size_f64(b) - (u64(exponents.y - 1u) << 52u);
        var left = (size_f64(a) - (u64(exponents.x - 1u) << 52u)) % divisor;
        for (var gap = exponents.x - exponents.y; gap > 0u; gap -= min(gap, 11u)) {
            left = (left << min(gap, 11u)) % divisor;
        }
        rest = with_sign_f64(scaled_f64(f64(left), i32(exponents.y) - 1075), a);
    }
    if !is_nonzero_f64(rest) { return with_sign_f64(0.0lf, b); }
    return select(rest, rest + b, has_sign_f64(rest) != has_sign_f64(b));
}

// The sine and cosine. Quarter turns are counted in fixed point, from the 192 bits of 2 / pi that
// matter at this exponent.
fn sine_and_cosine_f64(x: f64) -> vec2<f64> {
    var r = abs_f64(x);
    var quadrant = 0u;
    if r > 0.7853981633974483 {
        var table = array(
            0x00000000u, 0x00000000u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u,
            0x3c439041u, 0xfe5163abu, 0xdebbc561u, 0xb7246e3au, 0x424dd2e0u, 0x06492eeau, 0x09d1921cu,
            0xfe1deb1cu, 0xb129a73eu, 0xe88235f5u, 0x2ebb4484u, 0xe99c7026u, 0xb45f7e41u, 0x3991d639u,
            0x835339f4u, 0x9c845f8bu, 0xbdf9283bu, 0x1ff897ffu, 0xde05980fu, 0xef2f118bu, 0x5a0a6d1fu,
            0x6d367ecfu, 0x27cb09b7u, 0x4f463f66u, 0x9e5fea2du, 0x7527bac7u, 0xebe5f17bu, 0x3d0739f7u,
            0x8a5292eau, 0x6bfb5fb1u, 0x1f8d5d08u, 0x56033046u, 0xfc7b6babu,

        );
        let start = u32(size_f64(x) >> 52u) - 1013u;
        let digits = (size_f64(x) & 0xffffffffffffflu) | 0x10000000000000lu;
        // The product's words pass through these two from the top, the least first.
        var high = 0lu;
        var low = 0lu;
        var carry = 0lu;
        for (var word = (start >> 5u) + 6u; word > start >> 5u; word--) {
            let bits = (((u64(table[word - 1u]) << 32u) | u64(table[word])) << (start & 31u)) >> 32u;
            let sum = (digits & 0xfffffffflu) * bits + (carry & 0xfffffffflu);
            carry = (digits >> 32u) * bits + (carry >> 32u) + (sum >> 32u);
            low = (low >> 32u) | (high << 32u);
            high = (high >> 32u) | (sum << 32u);
        }
        quadrant = u32((high + (1lu << 61u)) >> 62u);
        let turn = f64(bitcast<i64>(high - (u64(quadrant) << 62u))) + f64(low >> 1u) * 0x1p-63;
        r = fit_f64(turn) * (1.5707963267948966 * 0x1p-62);
    }
    let z = -r * r;
    let s_far =
        1.0 / 39916800 + z * (1.0 / 6227020800 + z * (1.0 / 1307674368000 + z * (1.0 / 355687428096000)));
    let c_far = 1.0 / 3628800 + z * (1.0 / 479001600 + z * (1.0 / 87178291200 + z * (1.0 / 20922789888000)));
    let s = r + r * z * (1.0 / 6 + z * (1.0 / 120 + z * (1.0 / 5040 + z * (1.0 / 362880 + z * s_far))));
    let c = 1.0 + z * (0.5 + z * (1.0 / 24 + z * (1.0 / 720 + z * (1.0 / 40320 + z * c_far))));
    var both = select(vec2(s, c), vec2(c, -s), (quadrant & 1u) != 0u);
    both = select(both, -both, quadrant >= 2u);
    both.x = select(both.x, negative_f64(both.x), has_sign_f64(x));
    return select(vec2(not_a_number_f64()), both, is_finite_f64(x));
}

fn sin_f64(x: f64) -> f64 { return sine_and_cosine_f64(x).x; }
fn cos_f64(x: f64) -> f64 { return sine_and_cosine_f64(x).y; }

fn tan_f64(x: f64) -> f64 {
    let both = sine_and_cosine_f64(x);
    return both.x / both.y;
}

// The polynomials from here on are those of the CPU's functions.
fn atan2_f64(y: f64, x: f64) -> f64 {
    let near = min(size_f64(x), size_f64(y));
    let far = max(size_f64(x), size_f64(y));
    let ratio = select(bitcast<f64>(near) / bitcast<f64>(far), f64(far != 0lu), near == far);
    // Beyond the tangent of pi / 8, the angle is measured from the diagonal.
    let wide = ratio > 0.41421356237309515;
    let t = select(ratio, fit_f64(ratio - 1.0) / fit_f64(ratio + 1.0), wide);
    let z = t * t;
    let last = 0.05858136251906146 + z * (-0.05085383488842828
        + z * (0.03922974453661215 - z * 0.019174543572021238));
    let tail = 0.11111111015146714 + z * (-0.0909090457366906
        + z * (0.07692183087342026 + z * (-0.06664509989818045 + z * last)));
    var angle = fit_f64(t + t * z * (-0.3333333333333333
        + z * (0.19999999999995513 + z * (-0.1428571428466518 + z * tail))));
    angle = fit_f64(select(angle, 0.7853981633974483 + angle, wide));
    angle = fit_f64(select(angle, 1.5707963267948966 - angle, size_f64(y) > size_f64(x)));
    angle = select(angle, 3.141592653589793 - angle, has_sign_f64(x));
    return unless_nan_f64(x, unless_nan_f64(y, with_sign_f64(angle, y)));
}

fn other_leg_f64(x: f64) -> f64 { return sqrt_f64(fit_f64(1.0 - x) * fit_f64(1.0 + x)); }
fn atan_f64(x: f64) -> f64 { return atan2_f64(x, 1.0lf); }
fn asin_f64(x: f64) -> f64 { return atan2_f64(x, other_leg_f64(x)); }
fn acos_f64(x: f64) -> f64 { return atan2_f64(other_leg_f64(x), x); }

fn sinh_f64(x: f64) -> f64 {
    let t = expm1_f64(abs_f64(x));
    return with_sign_f64(select(exp_times_two_to(abs_f64(x), -1), 0.5 * (t + t / (t + 1.0)),
        abs_f64(x) < 40.0), x);
}

fn cosh_f64(x: f64) -> f64 {
    let half = exp_times_two_to(abs_f64(x), -1);
    return half + 0.25 / half;
}

fn tanh_f64(x: f64) -> f64 {
    let t = expm1_f64(2.0 * min(abs_f64(x), 20.0lf));
    return unless_nan_f64(x, with_sign_f64(t / (t + 2.0), x));
}

fn asinh_f64(x: f64) -> f64 {
    let a = abs_f64(x);
    let moderate = log1p_f64(a + a * a / (1.0 + sqrt(1.0 + a * a)));
    return with_sign_f64(select(log_f64(a) + 0.6931471805599453, moderate, a < 1e9), x);
}

fn acosh_f64(x: f64) -> f64 {
    let t = fit_f64(x - 1.0);
    let ordinary = select(log_f64(x) + 0.6931471805599453, log1p_f64(t + sqrt(t * (t + 2.0))), x < 1e9);
    return select(ordinary, not_a_number_f64(), x < 1.0);
}

fn atanh_f64(x: f64) -> f64 {
    let a = abs_f64(x);
    return select(with_sign_f64(0.5 * log1p_f64(2.0 * a / fit_f64(1.0 - a)), x), not_a_number_f64(), a > 1.0);
}

fn erf_below_one(x: f64) -> f64 {
    let z = x * x;
    let last = 1.6447424703317362e-6
        + z * (-1.6208483801871705e-7 + z * (1.3720064546777686e-8 - z * 7.795898827002142e-10));
    let tail = 0.0052239776071164225 + z * (-0.0008548325975389692
        + z * (0.00012055294904839707 + z * (-1.492473690741966e-5 + z * last)));
    return x + x * (0.12837916709551256
        + z * (-0.37612638903183543 + z * (0.11283791670945006 + z * (-0.02686617064323777 + z * tail))));
}

// `1 - erf(a)` for `a` from one to six.
fn erf_rest(a: f64) -> f64 {
    let t = (a - 3.0) / (a + 3.0);
    let last = -8.00978093907608e-6
        + t * (2.0135111426447427e-6 + t * (1.2755818949624478e-6 + t * 3.381355142042904e-9));
    let far = -0.0005970624964924544
        + t * (4.525434558991009e-5 + t * (6.406279226046039e-5 + t * (-1.2845780030775907e-5 + t * last)));
    let near = 0.07166583719747308 + t * (-0.024392499318915004
        + t * (0.004269136356961225 + t * (0.0007077464666941425 + t * far)));
    return exp_f64(-a * a) * (0.17900115118138996
        + t * (-0.3262335600430372 + t * (0.24560380171233487 + t * (-0.15011593650077898 + t * near))));
}

fn erf_f64(x: f64) -> f64 {
    let a = min(abs_f64(x), 6.0lf);
    return unless_nan_f64(x, select(with_sign_f64(1.0 - erf_rest(a), x), erf_below_one(x), a < 1.0));
}

// Polishes a first guess by Halley's method.
fn erf_inv_f64(x: f64) -> f64 {
    let a = abs_f64(x);
    let rest = fit_f64(1.0 - a);
    if is_nan_f64(x) | (rest < 0.0) { return not_a_number_f64(); }
    if rest == 0.0 { return with_sign_f64(infinity_f64(), x); }
    let w = -log_f32(f32(rest));
    var y = f64(select(sqrt(w - 0.5 * log_f32(3.14159265 * w)), erf_inv_f32(f32(a)), rest > 1e-5));
    for (var turn = 0; turn < 3; turn++) {
        let step = select(rest - erf_rest(y), fit_f64(erf_below_one(y)) - a, y < 1.0)
            / (1.1283791670955126 * exp_f64(-y * y));
        y -= step / (1.0 + y * step);
    }
    return with_sign_f64(y, x);
}
