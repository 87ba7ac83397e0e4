// What every kernel starts with: element types, scalar operations and index arithmetic.
// No header is included, because a machine with only a driver has none. `I`, the type of indices, is
// defined before this.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct flag {
    u8 bits;
};
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};
struct alignas(8) c64 {
    f32 re, im;
};

#define INLINE __forceinline__
constexpr u32 WHOLE_WARP = ~0u;

// Programmatic dependent launch (PDL): the next kernel may start once every block of this one has said so.
INLINE void pdl_release() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the kernels before. Until then a kernel may write no global memory, and read only settled inputs.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void pdl_sync() { pdl_release(), pdl_wait(); }

// A parameter that is indexed where it lies, and not copied for each thread.
#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

// Brings elements into the L2 cache. That is safe before `pdl_wait`, whoever is still writing them.
template <class E> INLINE void prefetch(const E* from, i64 count) {
#if __CUDA_ARCH__ >= 900
    const u32 bytes = count * sizeof(E) & ~15;
    if (bytes > 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(u64(from) & ~15ull), "r"(bytes));
#endif
}

// An element of type T is held as a Value<T>: `decode` reads it, and `encode` rounds it back.
template <class T> INLINE T decode(T x) { return x; }
INLINE bool decode(flag x) { return x.bits != 0; }
INLINE f32 decode(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE f32 decode(f16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <class T> using Value = decltype(decode(T()));

template <class T> INLINE T encode(Value<T> x) { return x; }
template <> INLINE flag encode<flag>(bool x) { return {x}; }

// The conversions of two numbers at once are the faster ones, even for one.
template <> INLINE f16 encode<f16>(f32 x) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
    return {u16(pair)};
#else
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return {bits};
#endif
}

// The bits of the nearest bfloat16, in the upper half of a word.
INLINE u32 round_to_bf16(f32 x) {
    u32 bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
    return bits;
#else
    return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
#endif
}

template <> INLINE bf16 encode<bf16>(f32 x) { return {u16(round_to_bf16(x) >> 16)}; }

template <class T> INLINE Value<T> fit(Value<T> x) { return decode(encode<T>(x)); }
template <> INLINE f32 fit<bf16>(f32 x) { return __uint_as_float(round_to_bf16(x)); }

// For a value that has been rounded already.
template <class T> INLINE T encode_exact(Value<T> x) { return encode<T>(x); }
template <> INLINE bf16 encode_exact<bf16>(f32 x) { return {u16(__float_as_uint(x) >> 16)}; }

template <class To, class From> INLINE To reinterpret(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> INLINE Value<T> from_bits(u64 bits) { return decode(reinterpret<T>(bits)); }

// Neighbouring elements that one instruction loads or stores.
template <class T, int N> struct alignas(sizeof(T) * N) Pack {
    T items[N];
};

// Packs move as plain words, which the compiler does not take apart.
template <int BYTES> struct Words;
template <> struct Words<1> {
    typedef u8 Type;
};
template <> struct Words<2> {
    typedef u16 Type;
};
template <> struct Words<4> {
    typedef u32 Type;
};
template <> struct Words<8> {
    typedef uint2 Type;
};
template <> struct Words<16> {
    typedef uint4 Type;
};

template <int N, class T> INLINE Pack<T, N> load_pack(const T* from) {
    return reinterpret<Pack<T, N>>(*(const typename Words<sizeof(T) * N>::Type*)from);
}

template <int N, class T> INLINE void store_pack(T* to, Pack<T, N> pack) {
    typedef typename Words<sizeof(T) * N>::Type Type;
    *(Type*)to = reinterpret<Type>(pack);
}

// Integer arithmetic is done in this type, which wraps.
template <int BYTES> struct UnsignedOf {
    typedef u32 Type;
};
template <> struct UnsignedOf<8> {
    typedef u64 Type;
};
template <class T> using Unsigned = typename UnsignedOf<sizeof(T)>::Type;

template <class T> INLINE bool is_nan(T x) { return x != x; }
INLINE bool is_nan(c64 x) { return x.re != x.re || x.im != x.im; }
template <class T> INLINE bool is_nonzero(T x) { return x != 0; }
INLINE bool is_nonzero(c64 x) { return x.re != 0 || x.im != 0; }

template <class T, class F> INLINE T saturate_to(F x) {
    constexpr bool is_signed = T(-1) < T(0);
    constexpr T greatest = T(~0ull >> (64 - 8 * sizeof(T) + is_signed)), least = T(~greatest);
    return x != x ? T(0) : x >= F(greatest) ? greatest : x <= F(least) ? least : T(x);
}

// The templates are for integers, or for every type that has no overload.
template <class T> INLINE T op_add(T a, T b) { return T(Unsigned<T>(a) + Unsigned<T>(b)); }
template <class T> INLINE T op_subtract(T a, T b) { return T(Unsigned<T>(a) - Unsigned<T>(b)); }
template <class T> INLINE T op_multiply(T a, T b) { return T(Unsigned<T>(a) * Unsigned<T>(b)); }
template <class T> INLINE T op_negative(T x) { return T(0 - Unsigned<T>(x)); }
template <class T> INLINE T op_abs(T x) { return x < 0 ? op_negative(x) : x; }
template <class T> INLINE T op_sign(T x) { return x != x ? x : T((x > 0) - (x < 0)); }
template <class T> INLINE T op_not(T x) { return T(~x); }
INLINE bool op_not(bool x) { return !x; }
template <class T> INLINE T op_and(T a, T b) { return T(a & b); }
template <class T> INLINE T op_or(T a, T b) { return T(a | b); }
template <class T> INLINE T op_xor(T a, T b) { return T(a ^ b); }
template <class T> INLINE T op_shift_left(T a, T b) {
    return Unsigned<T>(b) < 8 * sizeof(T) ? T(Unsigned<T>(a) << b) : T(0);
}
template <class T> INLINE T op_shift_right(T a, T b) {
    return Unsigned<T>(b) < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0);
}

template <class T> INLINE T op_floor_divide(T a, T b) {
    if (b == 0) return 0;
    if (b < 0 && b == T(-1)) return op_negative(a);
    T truncated = a / b;
    return T(truncated - (T(truncated * b) != a && (a < 0) != (b < 0)));
}

template <class T> INLINE T op_remainder(T a, T b) {
    return b == 0 ? T(0) : op_subtract(a, op_multiply(op_floor_divide(a, b), b));
}

template <class T> INLINE T op_power(T a, T b) {
    if (b < 0 && op_abs(a) != 1) return 0;
    T result = 1;
    for (Unsigned<T> left = b; left != 0; left >>= 1, a = op_multiply(a, a)) {
        if (left & 1) result = op_multiply(result, a);
    }
    return result;
}

// `log(x) - digamma(x)`, from ten on.
INLINE f64 digamma_tail(f64 x) {
    const f64 z = 1 / (x * x), tail = -1.0 / 240 + z * (1.0 / 132 + z * (-691.0 / 32760 + z / 12));
    return 0.5 / x + z * (1.0 / 12 + z * (-1.0 / 120 + z * (1.0 / 252 + z * tail)));
}

// As on the CPU, in 64 bits for both dtypes.
inline __device__ f64 digamma(f64 x) {
    if (x == 0) return -1 / x;
    f64 total = 0;
    if (x < 0) {
        if (x == rint(x)) return from_bits<f64>(0x7ff8000000000000ull);
        total = -3.141592653589793 * cospi(x) / sinpi(x);
        x = 1 - x;
    }
    if (x >= 10) return total + (log(x) - digamma_tail(x));
    const f64 root = 1.4616321449683622, far = root + 10, distance = (x - root) - 9.549995429965697e-17;
    f64 steps = 0;
    for (int k = 9; k >= 0; k--) steps += distance / ((x + k) * (root + k));
    return total + (steps + (log1p(distance / far) + (digamma_tail(far) - digamma_tail(x + 10))));
}

#define IN_C(F, S, name) \
    INLINE F op_##name(F x) { return name##S(x); }
#define FLOAT_OPERATIONS(F, S)                                                             \
    IN_C(F, S, floor)                                                                      \
    IN_C(F, S, ceil)                                                                       \
    IN_C(F, S, trunc)                                                                      \
    IN_C(F, S, sqrt)                                                                       \
    IN_C(F, S, exp)                                                                        \
    IN_C(F, S, expm1)                                                                      \
    IN_C(F, S, log)                                                                        \
    IN_C(F, S, log2)                                                                       \
    IN_C(F, S, log10)                                                                      \
    IN_C(F, S, log1p)                                                                      \
    IN_C(F, S, erf)                                                                        \
    IN_C(F, S, erfc)                                                                       \
    IN_C(F, S, lgamma)                                                                     \
    IN_C(F, S, sin)                                                                        \
    IN_C(F, S, cos)                                                                        \
    IN_C(F, S, tan)                                                                        \
    IN_C(F, S, asin)                                                                       \
    IN_C(F, S, acos)                                                                       \
    IN_C(F, S, atan)                                                                       \
    IN_C(F, S, sinh)                                                                       \
    IN_C(F, S, cosh)                                                                       \
    IN_C(F, S, tanh)                                                                       \
    IN_C(F, S, asinh)                                                                      \
    IN_C(F, S, acosh)                                                                      \
    IN_C(F, S, atanh)                                                                      \
    INLINE F op_abs(F x) { return fabs##S(x); }                                            \
    INLINE F op_negative(F x) { return -x; }                                               \
    INLINE F op_round(F x) { return rint##S(x); }                                          \
    INLINE F op_rsqrt(F x) { return 1 / sqrt##S(x); }                                      \
    INLINE F op_erf_inv(F x) { return erfinv##S(x); }                                      \
    INLINE F op_digamma(F x) { return digamma(x); }                                        \
    INLINE F op_i0(F x) { return cyl_bessel_i0##S(x); }                                    \
    INLINE F op_i1(F x) { return cyl_bessel_i1##S(x); }                                    \
    INLINE F op_copy_sign(F a, F b) { return copysign##S(a, b); }                          \
    INLINE F op_next_after(F a, F b) { return nextafter##S(a, b); }                        \
    INLINE F op_sigmoid(F x) {                                                             \
        F small = exp##S(-fabs##S(x));                                                     \
        return (x < 0 ? small : 1) / (1 + small);                                          \
    }                                                                                      \
    INLINE F op_add(F a, F b) { return a + b; }                                            \
    INLINE F op_subtract(F a, F b) { return a - b; }                                       \
    INLINE F op_multiply(F a, F b) { return a * b; }                                       \
    INLINE F op_divide(F a, F b) { return a / b; }                                         \
    INLINE F op_power(F a, F b) { return b == 2 ? a * a : pow##S(a, b); }                  \
    INLINE F op_atan2(F a, F b) { return atan2##S(a, b); }                                 \
    INLINE F op_remainder(F a, F b) {                                                      \
        F rest = fmod##S(a, b);                                                            \
        return rest == 0 ? copysign##S(F(0), b) : (rest < 0) != (b < 0) ? rest + b : rest; \
    }                                                                                      \
    INLINE F op_log_add_exp(F a, F b) {                                                    \
        return (a > b ? a : b) + log1p##S(a == b ? F(1) : exp##S(-fabs##S(a - b)));        \
    }
FLOAT_OPERATIONS(f32, f)
FLOAT_OPERATIONS(f64, )

// For bfloat16, the hardware's approximations are close enough to round as the functions above do, but for a
// tie in the sigmoid.
INLINE f32 bf16_divide(f32 a, f32 b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
INLINE f32 bf16_sqrt(f32 x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE f32 bf16_rsqrt(f32 x) { return rsqrtf(x); }
// Of a number that is at least one.
INLINE f32 rough_reciprocal(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE f32 bf16_sigmoid(f32 x) {
    const f32 small = __expf(-fabsf(x));
    return (x < 0 ? small : 1) * rough_reciprocal(1 + small);
}
INLINE f32 bf16_tanh(f32 x) {
    f32 square = x * 2.88539008f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(square));
    // Near zero the formula cancels, and the result rounds to `x`.
    return fabsf(x) < 0.0625f ? x : fmaf(rough_reciprocal(square + 1), -2, 1);
}

// Two values of bfloat16 for one instruction, which rounds as `fit` does. Between two such the compiler keeps
// them packed.
struct bf16x2 {
    u32 bits;

    static INLINE bf16x2 of(f32 low, f32 high) {
        return {__float_as_uint(low) >> 16 | __float_as_uint(high) & 0xffff0000};
    }
    static INLINE bf16x2 nearest(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
        u32 bits;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
        return {bits};
#else
        return of(fit<bf16>(low), fit<bf16>(high));
#endif
    }
    INLINE f32 low() const { return __uint_as_float(bits << 16); }
    INLINE f32 high() const { return __uint_as_float(bits & 0xffff0000); }
};

#if __CUDA_ARCH__ >= 900
#define PAIRED(name, instruction)                                               \
    INLINE bf16x2 name(bf16x2 a, bf16x2 b) {                                    \
        asm(instruction ".rn.bf16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits)); \
        return a;                                                               \
    }
#else
#define PAIRED(name, instruction)                                                                  \
    INLINE bf16x2 name(bf16x2 a, bf16x2 b) {                                                       \
        return bf16x2::of(fit<bf16>(name(a.low(), b.low())), fit<bf16>(name(a.high(), b.high()))); \
    }
#endif
PAIRED(op_add, "add")
PAIRED(op_subtract, "sub")
PAIRED(op_multiply, "mul")

INLINE c64 op_complex(f32 re, f32 im) { return {re, im}; }
INLINE f32 op_real(c64 x) { return x.re; }
INLINE f32 op_imag(c64 x) { return x.im; }
INLINE c64 op_negative(c64 x) { return {-x.re, -x.im}; }
INLINE c64 op_add(c64 a, c64 b) { return {a.re + b.re, a.im + b.im}; }
INLINE c64 op_subtract(c64 a, c64 b) { return {a.re - b.re, a.im - b.im}; }
INLINE c64 op_multiply(c64 a, c64 b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }

template <class T> INLINE bool op_equal(T a, T b) { return a == b; }
template <class T> INLINE bool op_less(T a, T b) { return a < b; }
INLINE bool op_equal(c64 a, c64 b) { return a.re == b.re && a.im == b.im; }
INLINE bool op_less(c64 a, c64 b) { return a.re < b.re || (a.re == b.re && a.im < b.im); }
template <class T> INLINE bool op_not_equal(T a, T b) { return !op_equal(a, b); }
template <class T> INLINE bool op_less_equal(T a, T b) { return op_less(a, b) || op_equal(a, b); }
// No real number compares with NaN anyway. Operators that cut short would become branches.
template <class T> INLINE bool beats(T, bool compares) { return compares; }
INLINE bool beats(c64 b, bool compares) { return compares & !is_nan(b); }
template <class T> INLINE T op_maximum(T a, T b) { return is_nan(a) | beats(b, op_less(b, a)) ? a : b; }
template <class T> INLINE T op_minimum(T a, T b) { return is_nan(a) | beats(b, op_less(a, b)) ? a : b; }

// Threefry-2x32 with 20 rounds, of `x` and `y` under the key `a` and `b`.
INLINE uint2 threefry(u32 a, u32 b, u32 x, u32 y) {
    const u32 schedule[3] = {a, b, a ^ b ^ 0x1bd11bda}, rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    // Shifts and logic fill the integer units. A factor of one that the compiler cannot see sends the sums to
    // the multipliers.
    const u32 one = gridDim.z;
    x += a, y += b;
#pragma unroll
    for (int block = 0; block < 5; block++) {
#pragma unroll
        for (int round = 0; round < 4; round++) {
            x += y * one;
            y = __funnelshift_l(y, y, rotations[block % 2][round]) ^ x;
        }
        x = x * one + schedule[(block + 1) % 3];
        y = y * one + (schedule[(block + 2) % 3] + block + 1);
    }
    return make_uint2(x, y);
}

// The `x` of another lane of the warp.
template <class V> INLINE V from_lane(V x, int lane) { return V(__shfl_sync(WHOLE_WARP, x, lane)); }
INLINE c64 from_lane(c64 x, int lane) { return {from_lane(x.re, lane), from_lane(x.im, lane)}; }

// The fold of `x` over each `lanes` neighbouring threads, among which this one has a `place`: a power of two,
// or whole warps. Before the next with the same `Join` there must be a barrier.
template <class V, class Join> INLINE V fold_once(V x, int lanes, int place, Join join) {
    const int lane = threadIdx.x % 32;
    if (lanes < 32) {
#pragma unroll
        for (int reach = 8; reach > 0; reach /= 2) {
            if (reach < lanes) x = join(x, from_lane(x, lane ^ reach));
        }
        return x;
    }
#pragma unroll
    for (int reach = 16; reach > 0; reach /= 2) x = join(x, from_lane(x, lane ^ reach));
    if (lanes == 32) return x;
    __shared__ V totals[32];
    const int warps = u32(lanes) / 32;
    if (lane == 0) totals[threadIdx.x / 32] = x;
    __syncthreads();
    x = totals[(threadIdx.x - place) / 32 + min(lane, warps - 1)];
#pragma unroll 1
    for (int reach = 1 << 31 - __clz(warps - 1); reach > 0; reach >>= 1) {
        const V other = from_lane(x, lane + reach);
        if (lane + reach < warps) x = join(x, other);
    }
    return from_lane(x, 0);
}

template <class V, class Join> INLINE V fold_lanes(V x, int lanes, Join join) {
    x = fold_once(x, lanes, threadIdx.x % lanes, join);
    if (lanes > 32) __syncthreads();
    return x;
}

INLINE i32 quotient(i32 n, i32, i32 magic, i32 shift) { return (__umulhi(n, magic) + n) >> shift; }
INLINE i64 quotient(i64 n, i64 divisor, i64, i64) { return u64(n) / u64(divisor); }

// The dispatches that share a grid. Unused entries start beyond every block.
template <class Arguments, int N> struct Members {
    struct {
        u32 first_block, groups;
    } grids[N];
    Arguments each[N];

    // The arguments of this block's dispatch, and its place there.
    INLINE const Arguments& find(I& group, I& part) const {
        int member = 0;
#pragma unroll
        for (int span = N; span > 1; span -= span / 2) {
            if (grids[member + span / 2].first_block <= blockIdx.x) member += span / 2;
        }
        const u32 block = blockIdx.x - grids[member].first_block, groups = grids[member].groups;
        group = block % groups, part = block / groups;
        return each[member];
    }
};

// The fields of hand-written kernels' arguments have 64 bits each, and twins in the host's `arguments/`.
struct Divisor {
    i64 value, magic, shift;

    // Divides `n`, and returns the remainder.
    INLINE I split(I& n) const {
        const I whole = n;
        n = quotient(whole, I(value), I(magic), I(shift));
        return whole - n * I(value);
    }
};

// Axes that N arrays are stepped through together.
template <int RANK, int N> struct Walk {
    struct {
        Divisor length;
        i64 strides[N];
    } axes[RANK];

    INLINE void advance(I place, I (&offsets)[N]) const {
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; axis--) {
            const I index = axis > 0 ? axes[axis].length.split(place) : place;
#pragma unroll
            for (int array = 0; array < N; array++) offsets[array] += index * I(axes[axis].strides[array]);
        }
    }
};

// Where a kernel tells the host of an index out of range, in one store so that reports cannot mix.
struct Report {
    ulonglong2* words;

    INLINE void fail(u64 index, i64 length) const { *words = make_ulonglong2(index, length + 1); }

    // Whether `index` is on an axis of `length`, and if so at which `place`.
    template <class Index> INLINE bool check(Index index, i64 length, I& place) const {
        const u64 wrapped = u64(index) + (index < 0 ? length : 0);
        place = I(wrapped);
        if (wrapped >= u64(length)) fail(index, length);
        return wrapped < u64(length);
    }
};

// The two index arrays of a gathered product.
template <class Index, int RANK> struct IndexPairs {
    struct {
        const Index* data;
        i64 length;
    } sides[2];
    Walk<RANK, 2> walk;
    Report report;

    INLINE Index load(I number, int side) const {
        I offsets[2] = {};
        walk.advance(number, offsets);
        return sides[side].data[offsets[side]];
    }

    // The matrix that an index takes from its stack, or the first if it is out of range. A report is a store,
    // which later loads wait for.
    INLINE I matrix(Index index, int side) const {
        I place;
        return report.check(index, sides[side].length, place) ? place : 0;
    }

    // The matrices that product `number` takes from both stacks.
    INLINE void choose(I number, I (&chosen)[2]) const {
        const Index left = load(number, 0), right = load(number, 1);
        chosen[0] = matrix(left, 0), chosen[1] = matrix(right, 1);
    }
};
