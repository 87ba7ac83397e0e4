// The scalar operations that are exact, or one rounding from it. See text/library.rs for the capitals.

fn add_ANY(a: T, b: T) -> T { return a + b; }
fn subtract_ANY(a: T, b: T) -> T { return a - b; }
// The compiler would take `x - x` for zero, were it to see that both are the same.
fn subtract_FLOAT(a: T, b: T) -> T { return a - bitcast<T>(bitcast<U>(b) + U(p.zero)); }
fn multiply_ANY(a: T, b: T) -> T { return a * b; }
fn and_ANY(a: T, b: T) -> T { return a & b; }
fn or_ANY(a: T, b: T) -> T { return a | b; }
fn xor_INTEGER(a: T, b: T) -> T { return a ^ b; }
fn xor_bool(a: bool, b: bool) -> bool { return a != b; }
fn not_INTEGER(x: T) -> T { return ~x; }
fn not_bool(x: bool) -> bool { return !x; }

fn equal_ANY(a: T, b: T) -> bool { return all(a == b) & !is_nan_ANY(a) & !is_nan_ANY(b); }
fn not_equal_ANY(a: T, b: T) -> bool { return !equal_ANY(a, b); }
fn less_ANY(a: T, b: T) -> bool { return (a < b) & !is_nan_ANY(a) & !is_nan_ANY(b); }
fn less_bool(a: bool, b: bool) -> bool { return !a & b; }
fn less_c64(a: vec2f, b: vec2f) -> bool {
    return less_f32(a.x, b.x) | (equal_f32(a.x, b.x) & less_f32(a.y, b.y));
}
fn less_equal_ANY(a: T, b: T) -> bool { return less_ANY(a, b) | equal_ANY(a, b); }
fn maximum_ANY(a: T, b: T) -> T { return select(b, a, is_nan_ANY(a) | (less_ANY(b, a) & !is_nan_ANY(b))); }
fn minimum_ANY(a: T, b: T) -> T { return select(b, a, is_nan_ANY(a) | (less_ANY(a, b) & !is_nan_ANY(b))); }

fn negative_INTEGER(x: T) -> T { return T(0) - x; }
fn abs_INTEGER(x: T) -> T { return select(x, T(0) - x, x < T(0)); }
fn sign_INTEGER(x: T) -> T { return select(T(x != T(0)), ~T(0), x < T(0)); }
fn shift_left_INTEGER(a: T, b: T) -> T { return select(T(0), a << u32(b), bitcast<U>(b) < U(BITS)); }

fn shift_right_INTEGER(a: T, b: T) -> T {
    return select(select(T(0), ~T(0), a < T(0)), a >> u32(b), bitcast<U>(b) < U(BITS));
}

fn floor_divide_UNSIGNED(a: T, b: T) -> T { return select(a / b, T(0), b == T(0)); }

fn floor_divide_SIGNED(a: T, b: T) -> T {
    let truncated = a / b;
    return select(truncated - T((truncated * b != a) & ((a < T(0)) != (b < T(0)))), T(0), b == T(0));
}

fn remainder_INTEGER(a: T, b: T) -> T { return select(a - floor_divide_INTEGER(a, b) * b, T(0), b == T(0)); }

fn power_INTEGER(a: T, b: T) -> T {
    if (b < T(0)) & (abs_INTEGER(a) != T(1)) { return T(0); }
    var result = T(1);
    var square = a;
    for (var left = bitcast<U>(b); left != U(0); left >>= 1u) {
        result *= select(T(1), square, (left & U(1)) == U(1));
        square *= square;
    }
    return result;
}

fn negative_FLOAT(x: T) -> T { return bitcast<T>(bitcast<U>(x) ^ (U(1) << (WIDTH - 1u))); }
fn abs_FLOAT(x: T) -> T { return bitcast<T>(bitcast<U>(x) & (~U(0) >> 1u)); }
fn sign_FLOAT(x: T) -> T { return select(T(x > T(0)) - T(x < T(0)), x, is_nan_FLOAT(x)); }
fn floor_FLOAT(x: T) -> T { return floor(x); }
fn ceil_FLOAT(x: T) -> T { return ceil(x); }
fn round_FLOAT(x: T) -> T { return round(x); }
fn trunc_FLOAT(x: T) -> T { return trunc(x); }
fn rsqrt_FLOAT(x: T) -> T { return divide_FLOAT(T(1), sqrt_FLOAT(x)); }
fn divide_f64(a: f64, b: f64) -> f64 { return a / b; }
fn sqrt_f64(x: f64) -> f64 { return sqrt(x); }

// Hardware divides by an approximate reciprocal, so that 6 / 3 may miss 2; one Newton step mends it.
fn divide_f32(a: f32, b: f32) -> f32 {
    let rough = fit_f32(a / b);
    if SOFTWARE { return rough; }
    let better = fit_f32(rough + fit_f32(fma(-rough, b, a)) / b);
    return select(rough, better, is_finite(better) & is_nonzero_f32(rough));
}

fn sqrt_f32(x: f32) -> f32 {
    let rough = fit_f32(select(sqrt(x), not_a_number(), x < 0.0));
    if SOFTWARE { return rough; }
    let better = fit_f32(rough + fit_f32(fma(-rough, rough, x)) / (2.0 * rough));
    return select(rough, better, is_finite(better) & is_nonzero_f32(rough));
}

// Long division of the significands, as `%` rounds its quotient.
fn remainder_f32(a: f32, b: f32) -> f32 {
    if !is_finite(a) | is_nan_f32(b) | !is_nonzero_f32(b) { return not_a_number(); }
    var rest = a;
    if size_f32(a) >= size_f32(b) {
        let sizes = vec2u(size_f32(a), size_f32(b));
        let exponents = max(sizes >> vec2u(23u), vec2u(1u));
        let digits = sizes - ((exponents - 1u) << vec2u(23u));
        var left = digits.x % digits.y;
        for (var gap = exponents.x - exponents.y; gap > 0u; gap -= min(gap, 8u)) {
            left = (left << min(gap, 8u)) % digits.y;
        }
        rest = with_sign(scaled(f32(left), i32(exponents.y) - 150), a);
    }
    if !is_nonzero_f32(rest) { return with_sign(0.0, b); }
    return select(rest, rest + b, has_sign(rest) != has_sign(b));
}

// `x * 2^n` for `n` from -252 to 254.
fn scaled(x: f32, n: i32) -> f32 {
    let some = n >> 1u;
    return fit_f32(x * bitcast<f32>((some + 127) << 23u)) * bitcast<f32>((n - some + 127) << 23u);
}

fn complex_f32(a: f32, b: f32) -> vec2f { return vec2f(a, b); }
fn real_c64(x: vec2f) -> f32 { return x.x; }
fn imag_c64(x: vec2f) -> f32 { return x.y; }
fn negative_c64(x: vec2f) -> vec2f { return vec2f(negative_f32(x.x), negative_f32(x.y)); }

fn multiply_c64(a: vec2f, b: vec2f) -> vec2f {
    return vec2f(fit_f32(a.x * b.x) - fit_f32(a.y * b.y), fit_f32(a.x * b.y) + fit_f32(a.y * b.x));
}
