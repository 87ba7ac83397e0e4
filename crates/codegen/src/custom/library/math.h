// Metal's mathematical, integer, relational and geometric functions, for scalars and vectors.

namespace unipool {
namespace detail {

template <int COUNT, class... A> using Takes = When<sizeof...(A) == COUNT && are_numeric<A...>>;
template <class... A> using Real = conditional_t<is_narrow<Common<A...>>, Common<A...>, float>;
template <class T> constexpr ulong bits_of(T value) { return make_unsigned_t<T>(value); }

// The sine of `x` half turns, exact at each whole one.
inline float sinpi(float x) {
    const float turns = UNIPOOL_LIBM(rint)(x), sine = UNIPOOL_LIBM(sin)((x - turns) * M_PI_F);
    return UNIPOOL_LIBM(fmod)(turns, 2.0f) == 0 ? sine : -sine;
}

inline float cospi(float x) { return sinpi(0.5f - UNIPOOL_LIBM(fabs)(UNIPOOL_LIBM(fmod)(x, 2.0f))); }

}  // namespace detail

#define UNIPOOL_EACH_1(T) T x
#define UNIPOOL_EACH_2(T) T x, T y
#define UNIPOOL_EACH_3(T) T x, T y, T z
// Applies a formula of `x`, `y` and `z` to each element. It is variadic so that a user's overload is preferred.
#define UNIPOOL_ELEMENTWISE(name, COUNT, Given, Result, ...) \
    template <class... A, detail::Takes<COUNT, A...> = 0> constexpr auto name(A... arguments) { \
        typedef detail::Common<A...> T; \
        return detail::map([](UNIPOOL_EACH_##COUNT(Given)) { return Result(__VA_ARGS__); }, arguments...); \
    }
#define UNIPOOL_REAL(name, COUNT, ...) UNIPOOL_ELEMENTWISE(name, COUNT, float, detail::Real<T>, __VA_ARGS__)
#define UNIPOOL_REAL_1(name) UNIPOOL_REAL(name, 1, UNIPOOL_LIBM(name)(x))
#define UNIPOOL_REAL_2(name) UNIPOOL_REAL(name, 2, UNIPOOL_LIBM(name)(x, y))
#define UNIPOOL_ANY(name, COUNT, ...) UNIPOOL_ELEMENTWISE(name, COUNT, T, T, __VA_ARGS__)
#define UNIPOOL_TEST(name, COUNT, ...) UNIPOOL_ELEMENTWISE(name, COUNT, float, bool, __VA_ARGS__)

namespace detail {
// As in Metal, NaN loses to a number.
template <class T> constexpr T lesser(T a, T b) {
    if constexpr (is_floating_point_v<T>) {
        if (!__builtin_is_constant_evaluated()) return target::fmin(a, b);
    }
    return b < a ? b : a;
}
template <class T> constexpr T greater(T a, T b) {
    if constexpr (is_floating_point_v<T>) {
        if (!__builtin_is_constant_evaluated()) return target::fmax(a, b);
    }
    return a < b ? b : a;
}
template <class T> constexpr T magnitude(T a) {
    if constexpr (is_floating_point_v<T>) return as_type<float>(as_type<uint>(float(a)) & 0x7fffffff);
    else return a < 0 ? T(-a) : a;
}
}  // namespace detail

namespace metal {

UNIPOOL_REAL_1(acos) UNIPOOL_REAL_1(acosh) UNIPOOL_REAL_1(asin) UNIPOOL_REAL_1(asinh) UNIPOOL_REAL_1(atan)
UNIPOOL_REAL_1(atanh) UNIPOOL_REAL_1(ceil) UNIPOOL_REAL_1(cos) UNIPOOL_REAL_1(cosh) UNIPOOL_REAL_1(exp)
UNIPOOL_REAL_1(exp2) UNIPOOL_REAL_1(fabs) UNIPOOL_REAL_1(floor) UNIPOOL_REAL_1(log) UNIPOOL_REAL_1(log2)
UNIPOOL_REAL_1(log10) UNIPOOL_REAL_1(rint) UNIPOOL_REAL_1(round) UNIPOOL_REAL_1(sin) UNIPOOL_REAL_1(sinh)
UNIPOOL_REAL_1(sqrt) UNIPOOL_REAL_1(tan) UNIPOOL_REAL_1(tanh) UNIPOOL_REAL_1(trunc)
UNIPOOL_REAL_2(atan2) UNIPOOL_REAL_2(copysign) UNIPOOL_REAL_2(fdim) UNIPOOL_REAL_2(fmod) UNIPOOL_REAL_2(nextafter)
UNIPOOL_REAL_2(pow)
UNIPOOL_REAL(cospi, 1, detail::cospi(x))
UNIPOOL_REAL(sinpi, 1, detail::sinpi(x))
UNIPOOL_REAL(tanpi, 1, detail::sinpi(x) / detail::cospi(x))
UNIPOOL_REAL(exp10, 1, UNIPOOL_LIBM(pow)(10.0f, x))
UNIPOOL_REAL(rsqrt, 1, 1 / UNIPOOL_LIBM(sqrt)(x))
UNIPOOL_REAL(fract, 1, x != x ? x : target::fmin(x - UNIPOOL_LIBM(floor)(x), 0x1.fffffep-1f))
UNIPOOL_REAL(saturate, 1, target::fmin(target::fmax(x, 0), 1))
UNIPOOL_REAL(divide, 2, x / y)
UNIPOOL_REAL(fmax, 2, target::fmax(x, y))
UNIPOOL_REAL(fmin, 2, target::fmin(x, y))
UNIPOOL_REAL(powr, 2, UNIPOOL_LIBM(pow)(x, y))
UNIPOOL_REAL(step, 2, y < x ? 0.0f : 1.0f)
UNIPOOL_REAL(fma, 3, UNIPOOL_LIBM(fma)(x, y, z))
UNIPOOL_REAL(fmax3, 3, fmax(fmax(x, y), z))
UNIPOOL_REAL(fmin3, 3, fmin(fmin(x, y), z))
UNIPOOL_REAL(mix, 3, x + (y - x) * z)
UNIPOOL_REAL(smoothstep, 3, (x = saturate((z - x) / (y - x)), x * x * (3 - 2 * x)))

UNIPOOL_TEST(isnan, 1, x != x)
UNIPOOL_TEST(isinf, 1, detail::magnitude(x) == INFINITY)
UNIPOOL_TEST(isfinite, 1, detail::magnitude(x) < INFINITY)
UNIPOOL_TEST(isnormal, 1, isfinite(x) && detail::magnitude(x) >= float(numeric_limits<T>::min()))
UNIPOOL_TEST(signbit, 1, as_type<int>(x) < 0)
UNIPOOL_TEST(isordered, 2, x == x && y == y)
UNIPOOL_TEST(isunordered, 2, x != x || y != y)

UNIPOOL_ANY(abs, 1, detail::magnitude(x))
UNIPOOL_ANY(sign, 1, int(x > 0) - int(x < 0))
UNIPOOL_ANY(min, 2, detail::lesser(x, y))
UNIPOOL_ANY(max, 2, detail::greater(x, y))
UNIPOOL_ANY(clamp, 3, min(max(x, y), z))
UNIPOOL_ANY(min3, 3, min(min(x, y), z))
UNIPOOL_ANY(max3, 3, max(max(x, y), z))
UNIPOOL_ANY(median3, 3, max(min(x, y), min(max(x, y), z)))

UNIPOOL_ANY(popcount, 1, target::popcount(detail::bits_of(x)))
UNIPOOL_ANY(clz, 1, target::leading_zeros(detail::bits_of(x)) - (64 - 8 * sizeof(T)))
UNIPOOL_ANY(ctz, 1, popcount(T(~x & (detail::bits_of(x) - 1))))
UNIPOOL_ANY(reverse_bits, 1, target::reverse_bits(detail::bits_of(x)) >> (64 - 8 * sizeof(T)))
UNIPOOL_ANY(rotate, 2,
    detail::bits_of(x) << (y & (8 * sizeof(T) - 1)) | detail::bits_of(x) >> (-y & (8 * sizeof(T) - 1)))
UNIPOOL_ANY(absdiff, 2, detail::bits_of(max(x, y)) - detail::bits_of(min(x, y)))
UNIPOOL_ANY(addsat, 2,
    y > 0 ? min(x, T(numeric_limits<T>::max() - y)) + y : max(x, T(numeric_limits<T>::min() - y)) + y)
UNIPOOL_ANY(subsat, 2,
    y > 0 ? max(x, T(numeric_limits<T>::min() + y)) - y : min(x, T(numeric_limits<T>::max() + y)) - y)
UNIPOOL_ANY(hadd, 2, (x >> 1) + (y >> 1) + (x & y & 1))
UNIPOOL_ANY(rhadd, 2, (x >> 1) + (y >> 1) + ((x | y) & 1))
UNIPOOL_ANY(mulhi, 2, sizeof(T) == 8 ? target::high_product(x, y) - (x < 0 ? y : 0) - (y < 0 ? x : 0)
                                     : ulong(x) * ulong(y) >> (8 * sizeof(T) % 64))
UNIPOOL_ANY(madhi, 3, mulhi(x, y) + z)
UNIPOOL_ANY(mul24, 2, x * y)
UNIPOOL_ANY(mad24, 3, x * y + z)

template <class T, detail::Takes<1, T> = 0> constexpr auto extract_bits(T value, uint offset, uint bits) {
    typedef detail::Element<T> E;
    typedef conditional_t<is_signed_v<E>, long, ulong> Wide;
    const auto extract = [=](E x) { return E(bits == 0 ? 0 : Wide(ulong(x) << (64 - offset - bits)) >> (64 - bits)); };
    return detail::map(extract, value);
}

template <class T, detail::Takes<1, T> = 0> constexpr T insert_bits(T base, T inserted, uint offset, uint bits) {
    typedef detail::Element<T> E;
    const ulong mask = bits == 0 ? 0 : ULONG_MAX >> (64 - bits) << offset;
    return detail::map([=](E x, E y) { return E((x & ~mask) | (ulong(y) << offset & mask)); }, base, inserted);
}

template <class A, class B, class C, detail::Takes<3, A, B, C> = 0> constexpr auto select(A no, B yes, C which) {
    typedef detail::Common<A, B> T;
    return detail::map([](T x, T y, bool z) { return z ? y : x; }, no, yes, which);
}

template <class T, class Power, detail::Takes<2, T, Power> = 0> inline auto ldexp(T value, Power power) {
    return detail::map([](float x, int y) { return detail::Real<T>(UNIPOOL_LIBM(ldexp)(x, y)); }, value, power);
}

template <class T, detail::Takes<1, T> = 0> inline auto ilogb(T value) {
    return detail::map([](float x) { return UNIPOOL_LIBM(ilogb)(x); }, value);
}

template <class T, class Power> inline T frexp(T value, Power& power) {
    power = select(ilogb(value), -1, value == 0 || !isfinite(value)) + 1;
    return ldexp(value, -power);
}

template <class T> inline T modf(T value, T& whole) { return whole = trunc(value), value - whole; }
template <class T> inline T sincos(T angle, T& cosine) { return cosine = cos(angle), sin(angle); }

constexpr bool any(bool value) { return value; }
constexpr bool all(bool value) { return value; }
template <int N> constexpr bool any(vec<bool, N> values) {
    bool found = false;
    for (int index = 0; index < N; ++index) found |= values.at(index);
    return found;
}
template <int N> constexpr bool all(vec<bool, N> values) { return !any(!values); }

template <class T, int N, bool A, bool B> constexpr T dot(vec<T, N, A> a, vec<T, N, B> b) {
    conditional_t<detail::is_narrow<T>, float, T> total = 0;
    for (int index = 0; index < N; ++index) total += decltype(total)(a.at(index)) * b.at(index);
    return total;
}
template <class T, bool A, bool B> constexpr vec<T, 3> cross(vec<T, 3, A> a, vec<T, 3, B> b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
template <class T, int N, bool A> constexpr T length_squared(vec<T, N, A> a) { return dot(a, a); }
template <class T, int N, bool A> inline T length(vec<T, N, A> a) { return sqrt(dot(a, a)); }
template <class T, int N, bool A> inline vec<T, N> normalize(vec<T, N, A> a) { return a / length(a); }
template <class T, int N> constexpr T distance_squared(vec<T, N> a, vec<T, N> b) { return length_squared(a - b); }
template <class T, int N> inline T distance(vec<T, N> a, vec<T, N> b) { return length(a - b); }

template <class T> constexpr T determinant(matrix<T, 2> a) { return a[0].x * a[1].y - a[1].x * a[0].y; }
template <class T> constexpr T determinant(matrix<T, 3> a) { return dot(a[0], cross(a[1], a[2])); }

namespace precise {
using namespace metal;
}

namespace fast {
using namespace metal;
UNIPOOL_REAL(exp, 1, target::fast_exp(x))
UNIPOOL_REAL(log, 1, target::fast_log(x))
}  // namespace fast

}  // namespace metal

// MLX adds this one to Metal's.
UNIPOOL_REAL_1(log1p)

}  // namespace unipool
