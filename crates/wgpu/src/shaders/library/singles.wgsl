// Elementary functions of `f32`, to a few units in the last place and with C's special values.
// The built-in ones promise only an absolute error, on a small range, for finite arguments.

fn unless_nan(x: f32, result: f32) -> f32 { return select(result, x, is_nan_f32(x)); }

// Taylor's series, for |r| up to ln(2) / 2.
fn expm1_near_zero(r: f32) -> f32 {
    let tail = 1.0 / 120 + r * (1.0 / 720 + r * (1.0 / 5040 + r * (1.0 / 40320)));
    return r + r * r * (0.5 + r * (1.0 / 6 + r * (1.0 / 24 + r * tail)));
}

// `n`, in the low bits of a float, and `r` where `exp(x) = 2^n * (1 + r)`.
fn exp_parts_f32(x: f32) -> vec2f {
    let rounded = fit_f32(x * 1.44269504 + 0x1.8p23f);
    let n = fit_f32(rounded - 0x1.8p23f);
    return vec2f(rounded, expm1_near_zero(fit_f32(fit_f32(x - n * 0.693359375) + n * 2.12194440e-4)));
}

fn exp_f32(x: f32) -> f32 {
    let parts = exp_parts_f32(clamp(x, -105.0, 89.0));
    let near_one = 1.0 + fit_f32(parts.y);
    // A normal result needs only its exponent changed.
    if size_f32(x) < size_f32(87.0) {
        return bitcast<f32>(bitcast<u32>(near_one) + (bitcast<u32>(parts.x) << 23u));
    }
    return unless_nan(x, scaled(near_one, bitcast<i32>(parts.x) - 0x4b400000));
}

fn expm1_f32(x: f32) -> f32 {
    return select(exp_f32(x) - 1.0, with_sign(expm1_near_zero(x), x), size_f32(x) < size_f32(0.35));
}

fn sigmoid_f32(x: f32) -> f32 {
    let small = exp_f32(-abs_f32(x));
    return divide_f32(select(1.0, small, has_sign(x)), 1.0 + small);
}

// `e` and `log(m)` where `|x| = m * 2^e` and `m` is within a factor of the root of two from one.
fn log_parts(x: f32) -> vec2f {
    let subnormal = size_f32(x) < 0x800000u;
    let bits = i32(select(size_f32(x), size_f32(f32(size_f32(x))), subnormal));
    let e = (bits - 0x3f3504f3) >> 23u;
    let f = fit_f32(bitcast<f32>(bits - (e << 23u)) - 1.0);
    let s = f / (2.0 + f);
    let z = s * s;
    let series = z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9))));
    return vec2f(f32(e - select(0, 149, subnormal)), fit_f32(f - fit_f32(s * (f - series))));
}

fn log_special(x: f32, ordinary: f32) -> f32 {
    let positive = select(x, ordinary, is_finite(x));
    return select(-infinity(), select(positive, not_a_number(), has_sign(x)), is_nonzero_f32(x));
}

fn log_f32(x: f32) -> f32 {
    let parts = log_parts(x);
    return log_special(x, parts.x * 0.693359375 + fit_f32(parts.y - parts.x * 2.12194440e-4));
}

fn log2_f32(x: f32) -> f32 {
    let parts = log_parts(x);
    return log_special(x, parts.x + parts.y * 1.44269504);
}

fn log10_f32(x: f32) -> f32 {
    let parts = log_parts(x);
    return log_special(x, parts.x * 0.30078125 + fit_f32(parts.y * 0.434294482 + parts.x * 2.48745664e-4));
}

fn log1p_f32(x: f32) -> f32 {
    let sum = fit_f32(1.0 + x);
    let rough = log_f32(sum);
    let lost = fit_f32(x - fit_f32(sum - 1.0));
    return select(rough, with_sign(rough + lost / sum, x), is_finite(rough));
}

fn log_add_exp_f32(a: f32, b: f32) -> f32 {
    let greater = maximum_f32(a, b);
    return select(greater, greater + log1p_f32(exp_f32(-abs_f32(a - b))), is_finite(greater));
}

fn power_f32(x: f32, y: f32) -> f32 {
    if !is_nonzero_f32(y) | equal_f32(x, 1.0) { return 1.0; }
    if is_nan_f32(x) | is_nan_f32(y) { return not_a_number(); }
    let base = abs_f32(x);
    let whole = is_infinite(y) | (floor(y) == y);
    let odd = whole & (abs(y) < 0x1p24f) & ((i32(y) & 1) == 1);
    var size = 1.0;
    if base == 1.0 {
    } else if !is_nonzero_f32(x) | is_infinite(x) | (abs_f32(y) > 0x1p40f) {
        size = select(0.0, infinity(), (base > 1.0) != has_sign(y));
    } else if whole & (abs(y) < 8.0) {
        // Small whole powers should be exact where they can be.
        let n = u32(abs(y));
        let square = fit_f32(base * base);
        size = select(1.0, base, (n & 1u) != 0u) * select(1.0, square, (n & 2u) != 0u);
        size = fit_f32(size) * select(1.0, square * square, (n & 4u) != 0u);
        size = select(size, divide_f32(1.0, size), has_sign(y));
    } else {
        // The product of the exponent and the upper half of `y` is exact.
        let parts = log_parts(x);
        let upper = bitcast<f32>(bitcast<u32>(y) & 0xfffff000u);
        let exact = fit_f32(parts.x * upper);
        let rest = fit_f32(parts.x * fit_f32(y - upper) + y * (parts.y * 1.44269504));
        let n = round(clamp(exact + rest, -200.0, 200.0));
        let r = clamp(fit_f32(exact - n) + rest, -1.0, 1.0);
        size = scaled(1.0 + fit_f32(expm1_near_zero(r * 0.693147181)), i32(n));
    }
    if has_sign(x) & !whole & is_nonzero_f32(x) & is_finite(x) { return not_a_number(); }
    return select(size, with_sign(size, x), odd);
}

// The upper word of the product of a number of 24 bits and one of 32.
fn high_product(a: u32, b: u32) -> u32 {
    let middle = (a & 0xffffu) * (b >> 16u) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u)
        + (((middle & 0xffffu) + (a >> 16u) * (b & 0xffffu)) >> 16u);
}

// The sine and cosine. Quarter turns are counted in fixed point, from the bits of 2 / pi that
// matter at this exponent.
fn sine_and_cosine(x: f32) -> vec2f {
    var r = abs_f32(x);
    var quadrant = 0u;
    if r > 0.785398163 {
        var table = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u,
            0xfe5163abu);
        let start = (size_f32(x) >> 23u) - 120u;
        let word = start >> 5u;
        let these = vec3u(table[word], table[word + 1u], table[word + 2u]);
        let next = vec3u(these.yz, table[word + 3u]);
        let bits = (these << vec3u(start & 31u)) | ((next >> vec3u(1u)) >> vec3u(31u - (start & 31u)));
        let digits = (size_f32(x) & 0x7fffffu) | 0x800000u;
        let low = digits * bits.y + high_product(digits, bits.z);
        let high = digits * bits.x + high_product(digits, bits.y) + u32(low < digits * bits.y) + (low >> 31u);
        quadrant = (high + 0x20000000u) >> 30u;
        let turn = f32(bitcast<i32>(high - (quadrant << 30u))) + f32(bitcast<i32>(low)) * 0x1p-32f;
        r = fit_f32(turn) * (1.57079632679 * 0x1p-30);
    }
    let z = r * r;
    let s = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))));
    let c = 1.0 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320 - z * (1.0 / 3628800)))));
    var both = select(vec2f(s, c), vec2f(c, -s), (quadrant & 1u) != 0u);
    both = select(both, -both, quadrant >= 2u);
    both.x = select(both.x, negative_f32(both.x), has_sign(x));
    return select(vec2f(not_a_number()), both, is_finite(x));
}

fn sin_f32(x: f32) -> f32 { return sine_and_cosine(x).x; }
fn cos_f32(x: f32) -> f32 { return sine_and_cosine(x).y; }

fn tan_f32(x: f32) -> f32 {
    let both = sine_and_cosine(x);
    return divide_f32(both.x, both.y);
}

// The polynomials from here on interpolate their functions at Chebyshev points.
fn atan2_f32(y: f32, x: f32) -> f32 {
    let near = min(size_f32(x), size_f32(y));
    let far = max(size_f32(x), size_f32(y));
    let t = select(divide_f32(bitcast<f32>(near), bitcast<f32>(far)), f32(far != 0u), near == far);
    let z = t * t;
    let tail =
        -0.0834972486 + z * (0.057089556 + z * (-0.030351866 + z * (0.0104876496 - z * 0.00170117011)));
    var angle =
        t + t * z * (-0.333332777 + z * (0.199980751 + z * (-0.142600164 + z * (0.109323412 + z * tail))));
    angle = select(angle, 1.57079633 - angle, size_f32(y) > size_f32(x));
    angle = select(angle, 3.14159265 - angle, has_sign(x));
    return unless_nan(x, unless_nan(y, with_sign(angle, y)));
}

fn other_leg(x: f32) -> f32 { return sqrt_f32(fit_f32(1.0 - x) * fit_f32(1.0 + x)); }
fn atan_f32(x: f32) -> f32 { return atan2_f32(x, 1.0); }
fn asin_f32(x: f32) -> f32 { return atan2_f32(x, other_leg(x)); }
fn acos_f32(x: f32) -> f32 { return atan2_f32(other_leg(x), x); }

// Half of `exp(x)`, which is finite for a little longer.
fn half_exp(x: f32) -> f32 {
    let root = exp_f32(0.5 * x);
    return fit_f32(0.5 * root) * root;
}

fn sinh_f32(x: f32) -> f32 {
    let t = expm1_f32(abs_f32(x));
    return with_sign(select(half_exp(abs_f32(x)), 0.5 * (t + t / (t + 1.0)), abs_f32(x) < 80.0), x);
}

fn cosh_f32(x: f32) -> f32 {
    let t = exp_f32(abs_f32(x));
    return select(half_exp(abs_f32(x)), 0.5 * t + 0.5 / t, abs_f32(x) < 80.0);
}

fn tanh_f32(x: f32) -> f32 {
    let parts = exp_parts_f32(2.0 * min(abs_f32(x), 10.0));
    let scale = bitcast<f32>((bitcast<u32>(parts.x) + 127u) << 23u);
    let t = fit_f32(scale * fit_f32(parts.y) + fit_f32(scale - 1.0));
    return unless_nan(x, with_sign(divide_f32(t, t + 2.0), x));
}

fn asinh_f32(x: f32) -> f32 {
    let a = abs_f32(x);
    return with_sign(select(log_f32(a) + 0.693147181, log1p_f32(a + a * a / (1.0 + sqrt(1.0 + a * a))),
        a < 1e4), x);
}

fn acosh_f32(x: f32) -> f32 {
    let t = fit_f32(x - 1.0);
    let ordinary = select(log_f32(x) + 0.693147181, log1p_f32(t + sqrt(t * (t + 2.0))), x < 1e4);
    return select(ordinary, not_a_number(), x < 1.0);
}

fn atanh_f32(x: f32) -> f32 {
    let a = abs_f32(x);
    return select(with_sign(0.5 * log1p_f32(2.0 * a / fit_f32(1.0 - a)), x), not_a_number(), a > 1.0);
}

fn erf_f32(x: f32) -> f32 {
    let z = x * x;
    let small_tail = -0.0268542115 + z * (0.00518908724 + z * (-0.00080168643 + z * 7.87587487e-05));
    let small = x * (1.12837911 + z * (-0.37612626 + z * (0.112835944 + z * small_tail)));
    let a = min(abs_f32(x), 4.0);
    let t = a - 1.0;
    let tail = -0.00225144136 + t * (0.000285350543
        + t * (-1.50075875e-05 + t * (-1.50381038e-06 + t * 2.16618062e-07)));
    let log_erfc =
        a * (-1.84960556 + t * (-0.789360404 + t * (-0.0537599511 + t * (0.0122376466 + t * tail))));
    return unless_nan(x, select(with_sign(1.0 - exp_f32(log_erfc), x), small, a < 1.0));
}

fn erf_inv_f32(x: f32) -> f32 {
    let w = -log_f32(fit_f32(1.0 - x) * fit_f32(1.0 + x));
    let s = w - 2.5;
    let s_tail = -4.9724199e-06 + s * (-3.46398519e-06
        + s * (4.68131361e-07 + s * (2.33359678e-08 - s * 8.93192631e-09)));
    let central = 1.50140941 + s * (0.24664028
        + s * (-0.00417739293 + s * (-0.00125272642 + s * (0.000218349393 + s * s_tail))));
    let t = sqrt(w) - 3.0;
    let t_tail = -0.00359459501 + t * (0.00148983696
        + t * (-6.2952633e-05 + t * (-0.000313715573 + t * 0.000120385863)));
    let outer = 2.83297682 + t * (1.00167501
        + t * (0.00944545027 + t * (-0.00763777411 + t * (0.00568534806 + t * t_tail))));
    return x * select(w, select(outer, central, w < 5.0), is_finite(w));
}
