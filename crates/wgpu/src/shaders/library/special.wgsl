// Special functions of `f32`. The polynomials are least-squares fits, good to 1e-7 of their value.

// `sin(pi x) / (pi x)`, for |x| up to a half.
fn sinc(x: f32) -> f32 {
    let z = x * x;
    return 1.0 + z * (-1.64493308 + z * (0.811712358 + z * (-0.190426097 + z * 0.0246876819)));
}

fn lgamma_of_positive(x: f32) -> f32 {
    // The recurrence takes `x` to `2 + z`, with |z| up to a half.
    let whole = round(min(x, 8.0));
    let z = fit_f32(min(x, 8.0) - whole);
    let tail = -0.00738715437 + z * (0.00287889734
        + z * (-0.0011795943 + z * (0.000570185575 - z * 0.000266337626)));
    let near_two =
        z * (0.422784335 + z * (0.322467018 + z * (-0.0673522324 + z * (0.0205816219 + z * tail))));
    let factors = select(vec3f(1.0), z + vec3f(2.0, 3.0, 4.0), vec3f(whole) > vec3f(2.0, 3.0, 4.0))
        * select(vec3f(1.0), z + vec3f(5.0, 6.0, 7.0), vec3f(whole) > vec3f(5.0, 6.0, 7.0));
    let down = log_f32(select(factors.x * factors.y * factors.z, x, whole == 0.0));
    let small = near_two + select(down, -down, whole == 0.0) - select(0.0, log1p_f32(z), whole < 2.0);
    let r = 1.0 / x;
    let stirling =
        (x - 0.5) * fit_f32(log_f32(x) - 1.0) + (0.418938533 + r * (1.0 / 12 - r * r * (1.0 / 360)));
    return select(stirling, small, x < 8.0);
}

fn lgamma_f32(x: f32) -> f32 {
    let a = abs_f32(x);
    let fraction = select(abs_f32(fit_f32(a - round(a))), a, a < 0.5);
    let positive = lgamma_of_positive(a);
    let reflected = -log_f32(a) - log_f32(fraction) - log_f32(sinc(fraction)) - positive;
    let is_pole = has_sign(x) & !is_nonzero_f32(fraction);
    return unless_nan(x, select(select(positive, reflected, has_sign(x)), infinity(),
        is_pole | is_infinite(x)));
}

fn digamma_of_positive(x: f32) -> f32 {
    // The recurrence takes `x` to `t`, from one to two, where the function has its root.
    let whole = floor(min(x, 8.0));
    let fraction = fit_f32(min(x, 8.0) - whole);
    let t = fit_f32(fraction + 1.0);
    let z = fit_f32(fraction - 0.5);
    let tail = -0.0059121659 + z * (0.00209879819 + z * (-0.000841629964 + z * 0.000327626976));
    let slope = 1.42658382 + z * (0.315614731 + z * (-0.0628141832 + z * (0.0179356586 + z * tail)));
    let near_root = fit_f32(fit_f32(t - 1.4616321325302124) - 1.24381499e-8) * slope / t;
    let terms = select(vec3f(), 1.0 / (t + vec3f(0.0, 1.0, 2.0)), vec3f(whole) > vec3f(1.0, 2.0, 3.0))
        + select(vec3f(), 1.0 / (t + vec3f(3.0, 4.0, 5.0)), vec3f(whole) > vec3f(4.0, 5.0, 6.0));
    let small = near_root + select(terms.x + terms.y + terms.z, -divide_f32(1.0, x), whole == 0.0);
    let r = 1.0 / x;
    return select(log_f32(x) - r * (0.5 + r * (1.0 / 12 - r * r * (1.0 / 120))), small, x < 8.0);
}

fn digamma_f32(x: f32) -> f32 {
    if !is_nonzero_f32(x) { return with_sign(infinity(), negative_f32(x)); }
    let positive = digamma_of_positive(select(x, 1.0 - x, has_sign(x)));
    if !has_sign(x) { return select(x, positive, is_finite(x)); }
    let fraction = fit_f32(x - round(x));
    let rest = fit_f32(0.5 - abs(fraction));
    let cotangent = divide_f32(rest * sinc(rest), fraction * sinc(fraction));
    return select(not_a_number(), positive - 3.14159265 * cotangent, is_finite(x) & is_nonzero_f32(fraction));
}

fn erfc_f32(x: f32) -> f32 {
    let a = min(abs_f32(x), 10.1);
    let t = divide_f32(2.0, 2.0 + a);
    let z = fit_f32(t - 0.5);
    let tail = -0.102936001 + z * (0.0975561079 + z * (0.0461833777 + z * (-0.0684530657 + z * 0.013231218)));
    let scaled = t * (0.510791356 + z * (0.687160942
        + z * (0.558943409 + z * (0.145742458 + z * (-0.17203714 + z * tail)))));
    // The square of the upper half of `a` is exact.
    let upper = bitcast<f32>(bitcast<u32>(a) & 0xfffff000u);
    let value = fit_f32(scaled * exp_f32(fit_f32(upper - a) * (upper + a))) * exp_f32(-upper * upper);
    return unless_nan(x, select(value, 2.0 - fit_f32(value), has_sign(x)));
}

// The power series of the modified Bessel function of order `n`, without its first factor, for |x| up to 8.
fn bessel_series(x: f32, n: f32) -> f32 {
    let k = mat4x4f(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16);
    let y = 0.25 * x * x;
    return four_terms(y, k[0], n, four_terms(y, k[1], n,
        four_terms(y, k[2], n, four_terms(y, k[3], n, 1.0))));
}

fn four_terms(y: f32, k: vec4f, n: f32, rest: f32) -> f32 {
    let ratios = y / (k * (k + n));
    return 1.0 + ratios.x * (1.0 + ratios.y * (1.0 + ratios.z * (1.0 + ratios.w * rest)));
}

// `factor * exp(|x|) / sqrt(|x|)`, in halves, since the exponential overflows before the result does.
fn bessel_growth(x: f32, factor: f32) -> f32 {
    let a = min(abs_f32(x), 93.0);
    let half = exp_f32(0.5 * a);
    return fit_f32(divide_f32(factor, sqrt_f32(a)) * half) * half;
}

fn i0_f32(x: f32) -> f32 {
    let r = 1.0 / abs(x);
    let factor = 0.398942415 + r * (0.0498502374 + r * (0.0287564128 + r * (0.0178351808 + r * 0.116634169)));
    return unless_nan(x, select(bessel_growth(x, factor), bessel_series(x, 0.0),
        size_f32(x) < size_f32(8.0)));
}

fn i1_f32(x: f32) -> f32 {
    let r = 1.0 / abs(x);
    let factor =
        0.39894212 + r * (-0.149582547 + r * (-0.0475861434 + r * (-0.0274418337 - r * 0.142880611)));
    let small = 0.5 * x * bessel_series(x, 1.0);
    return unless_nan(x, with_sign(select(bessel_growth(x, factor), small, size_f32(x) < size_f32(8.0)), x));
}

fn copy_sign_f32(a: f32, b: f32) -> f32 { return with_sign(a, b); }
fn copy_sign_f64(a: f64, b: f64) -> f64 { return with_sign_f64(a, b); }

// By the bits alone, since comparisons may take subnormal numbers for zero.
fn next_after_FLOAT(a: T, b: T) -> T {
    let sign = U(1) << (WIDTH - 1u);
    let start = bitcast<U>(a);
    let goal = bitcast<U>(b);
    if is_nan_FLOAT(a) { return a; }
    if is_nan_FLOAT(b) | (start == goal) | (((start | goal) << 1u) == U(0)) { return b; }
    if (start << 1u) == U(0) { return bitcast<T>((goal & sign) | U(1)); }
    return bitcast<T>(select(start - U(1), start + U(1), ((start ^ goal) < sign) & (goal > start)));
}
