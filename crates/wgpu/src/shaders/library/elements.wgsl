// How elements are stored, rounded and converted. See text/library.rs for the names in capitals.
//
// A value of 8 or 16 bits is held in 32. `decode` ignores the bits above it; `encode` clears them.

fn decode_bool(w: u32) -> bool { return (w & 0xffu) != 0u; }
fn encode_bool(x: bool) -> u32 { return u32(x); }

fn decode_INTEGER(w: u32) -> T { return fit_INTEGER(bitcast<T>(w)); }
fn encode_INTEGER(x: T) -> u32 { return bitcast<u32>(x) & (0xffffffffu >> (32u - BITS)); }

fn decode_u64(w: vec2u) -> u64 { return (u64(w.y) << 32u) | u64(w.x); }
fn encode_u64(x: u64) -> vec2u { return vec2u(u32(x), u32(x >> 32u)); }
fn decode_i64(w: vec2u) -> i64 { return bitcast<i64>(decode_u64(w)); }
fn encode_i64(x: i64) -> vec2u { return encode_u64(bitcast<u64>(x)); }
fn decode_f64(w: vec2u) -> f64 { return bitcast<f64>(decode_u64(w)); }
fn encode_f64(x: f64) -> vec2u { return encode_u64(bitcast<u64>(x)); }
fn decode_c64(w: vec2u) -> vec2f { return bitcast<vec2f>(w); }
fn encode_c64(x: vec2f) -> vec2u { return bitcast<vec2u>(x); }
fn decode_f32(w: u32) -> f32 { return bitcast<f32>(w); }
fn encode_f32(x: f32) -> u32 { return bitcast<u32>(x); }

fn decode_bf16(w: u32) -> f32 { return bitcast<f32>(w << 16u); }

fn encode_bf16(x: f32) -> u32 {
    let w = bitcast<u32>(x);
    return select(w + 0x7fffu + ((w >> 16u) & 1u), w | 0x400000u, is_nan_f32(x)) >> 16u;
}

// The built-in conversions may round either way, and flush subnormals where the hardware has no `f16`.
fn decode_f16(w: u32) -> f32 {
    if HALVES { return unpack2x16float(w).x; }
    let size = w & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
    return bitcast<f32>(select(normal, subnormal, size < 0x400u) | ((w & 0x8000u) << 16u));
}

fn encode_f16(x: f32) -> u32 {
    let size = bitcast<u32>(x) & 0x7fffffffu;
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let subnormal = u32(round(abs(x) * 0x1p24f));
    let rounded = select(select(normal, subnormal, size < 0x38800000u), 0x7e00u, is_nan_f32(x));
    return rounded | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

// Rounds a result to its dtype. Floats pass through a zero that the compiler cannot see, or it
// would reorder sums and cancel terms across operations.
fn fit_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ p.zero); }
fn fit_f64(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) ^ u64(p.zero)); }
fn fit_c64(x: vec2f) -> vec2f { return vec2f(fit_f32(x.x), fit_f32(x.y)); }
fn fit_f16(x: f32) -> f32 { return decode_f16(encode_f16(x)); }
fn fit_bf16(x: f32) -> f32 { return decode_bf16(encode_bf16(x)); }
fn fit_bool(x: bool) -> bool { return x; }
fn fit_INTEGER(x: T) -> T { return (x << (WIDTH - BITS)) >> (WIDTH - BITS); }

// Shaders need not honour NaN in comparisons, so these look at the bits.
fn size_f32(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan_f32(x: f32) -> bool { return (bitcast<u32>(x) << 1u) > 0xff000000u; }
fn is_nan_f64(x: f64) -> bool { return (bitcast<u64>(x) << 1u) > 0xffe0000000000000lu; }
fn is_nan_c64(x: vec2f) -> bool { return is_nan_f32(x.x) | is_nan_f32(x.y); }
fn is_nan_ANY(x: T) -> bool { return false; }
fn is_infinite(x: f32) -> bool { return size_f32(x) == 0x7f800000u; }
fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) << 1u) < 0xff000000u; }
fn has_sign(x: f32) -> bool { return bitcast<i32>(x) < 0; }
// LLVM 15, in Mesa 22.3, miscompiles a choice between this and `of_sign` for AVX-512, unless `fit` stands
// between.
fn with_sign(x: f32, of_sign: f32) -> f32 {
    return fit_f32(bitcast<f32>(size_f32(x) | (bitcast<u32>(of_sign) & 0x80000000u)));
}
fn infinity() -> f32 { return bitcast<f32>(0x7f800000u ^ p.zero); }
fn not_a_number() -> f32 { return bitcast<f32>(0x7fc00000u ^ p.zero); }

fn is_nonzero_FLOAT(x: T) -> bool { return (bitcast<U>(x) << 1u) != U(0); }
fn is_nonzero_c64(x: vec2f) -> bool { return is_nonzero_f32(x.x) | is_nonzero_f32(x.y); }
fn is_nonzero_INTEGER(x: T) -> bool { return x != T(0); }

fn saturate_f32_INTEGER(x: f32) -> T {
    let inside = select(T(x), GREATEST, x >= BEYOND);
    return select(select(inside, LEAST, x <= LOWEST), T(0), is_nan_f32(x));
}

fn saturate_f64_INTEGER(x: f64) -> T {
    let inside = select(T(x), GREATEST, x >= BEYOND);
    return select(select(inside, LEAST, x <= LOWEST), T(0), is_nan_f64(x));
}

// Keys whose order as pairs of unsigned words, the high one last, is the order of a sort.
fn key_bool(x: bool) -> vec2u { return vec2u(u32(x), 0u); }
fn key_UNSIGNED(x: T) -> vec2u { return vec2u(x, 0u); }
fn key_SIGNED(x: T) -> vec2u { return vec2u(bitcast<u32>(x) ^ 0x80000000u, 0u); }
fn key_u64(x: u64) -> vec2u { return encode_u64(x); }
fn key_i64(x: i64) -> vec2u { return encode_i64(x) ^ vec2u(0u, 0x80000000u); }
fn key_f32(x: f32) -> vec2u { return vec2u(ordered_f32(x), 0u); }
fn key_f64(x: f64) -> vec2u { return encode_u64(ordered_f64(x)); }
fn key_precedes(a: vec2u, b: vec2u) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }

// A NaN imaginary part comes after all numbers, but before a NaN real part.
fn key_c64(x: vec2f) -> vec2u {
    return select(vec2u(ordered_f32(x.y), ordered_f32(x.x)), vec2u(ordered_f32(x.x), ~1u),
        is_nan_f32(x.y) & !is_nan_f32(x.x));
}

fn ordered_FLOAT(x: T) -> U {
    let top = U(1) << (WIDTH - 1u);
    let size = bitcast<U>(x) & ~top;
    return select(select(top - size, top + size, bitcast<U>(x) < top), ~U(0), is_nan_FLOAT(x));
}
