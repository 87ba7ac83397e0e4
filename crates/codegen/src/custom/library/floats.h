// `half` and `bfloat`, which compute as `float` and round each result.

namespace unipool {
namespace detail {

template <int FRACTION_BITS> constexpr ushort encode(float value) {
#ifdef __CUDA_ARCH__
    if (!__builtin_is_constant_evaluated() && target::can_round<FRACTION_BITS>) {
        return target::round<FRACTION_BITS>(value);
    }
#endif
    const uint bits = as_type<uint>(value), size = bits & 0x7fffffff;
    if (FRACTION_BITS == 7) return size > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const uint sign = bits >> 16 & 0x8000;
    if (size >= 0x477ff000) return size > 0x7f800000 ? 0x7fff : sign | 0x7c00;
    // Adding a half leaves a subnormal's bits, rounded, at the end of the fraction.
    if (size < 0x38800000) return sign | (as_type<uint>(as_type<float>(size) + 0.5f) - 0x3f000000);
    return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

template <int FRACTION_BITS> constexpr float decode(ushort bits) {
    if (FRACTION_BITS == 7) return as_type<float>(uint(bits) << 16);
#ifdef __CUDA_ARCH__
    if (!__builtin_is_constant_evaluated()) return target::widen_half(bits);
#endif
    const uint size = bits & 0x7fff, sign = uint(bits & 0x8000) << 16;
    const uint normal = (size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23);
    return as_type<float>(sign | (size < 0x400 ? as_type<uint>(float(int(size)) * 0x1p-24f) : normal));
}

// Two halves give a half, and so do a half and an integer. All else meets as `float`.
template <class A, class B> using NarrowOf = enable_if_t<
    (is_narrow<A> && (is_same_v<A, B> || is_integer<B>)) || (is_integer<A> && is_narrow<B>),
    conditional_t<is_narrow<A>, A, B>>;

// One arm of a `?:`. C++ cannot choose between a `half` and a number, since each converts to the other.
template <class Other, class T>
constexpr conditional_t<is_narrow<Plain<T>> && !is_same_v<Plain<T>, Plain<Other>>, float, T> arm(T&& value) {
    return static_cast<T&&>(value);
}

}  // namespace detail

namespace metal {

#define UNIPOOL_STEPS(Self) \
    constexpr Self& operator++() { return *this += 1; } \
    constexpr Self& operator--() { return *this -= 1; } \
    constexpr Self operator++(int) { const Self old = *this; return ++*this, old; } \
    constexpr Self operator--(int) { const Self old = *this; return --*this, old; }

template <int FRACTION_BITS> struct narrow_float {
    ushort bits;

    narrow_float() = default;
    template <class T, detail::When<detail::is_number<T>> = 0>
    constexpr narrow_float(T value) : bits(detail::encode<FRACTION_BITS>(float(value))) {}
    template <class T, detail::When<!detail::is_number<T>> = 0, class = decltype(&T::operator float)>
    explicit constexpr narrow_float(T value) : narrow_float(value.operator float()) {}

    constexpr operator float() const { return detail::decode<FRACTION_BITS>(bits); }
    constexpr narrow_float operator+() const { return *this; }
    constexpr narrow_float operator-() const { return as_type<narrow_float>(ushort(bits ^ 0x8000)); }
    UNIPOOL_STEPS(narrow_float)
};

#define UNIPOOL_NARROW_OPERATOR(op) \
    template <class A, class B> constexpr detail::NarrowOf<A, B> operator op(A a, B b) { \
        typedef detail::NarrowOf<A, B> Narrow; \
        return float(Narrow(a)) op float(Narrow(b)); \
    } \
    template <int BITS, class B, detail::When<detail::is_number<B>> = 0> \
    constexpr narrow_float<BITS>& operator op##=(narrow_float<BITS>& a, B b) { return a = a op b; }
UNIPOOL_NARROW_OPERATOR(+)
UNIPOOL_NARROW_OPERATOR(-)
UNIPOOL_NARROW_OPERATOR(*)
UNIPOOL_NARROW_OPERATOR(/)

template <class T> struct numeric_limits {
    static constexpr bool is_integer = is_integral_v<T>, is_signed = is_signed_v<T>;
    static constexpr bool has_infinity = !is_integer, has_quiet_NaN = !is_integer;
    static constexpr int digits = is_same_v<T, bool>   ? 1
                                  : is_integer         ? 8 * sizeof(T) - is_signed
                                  : is_same_v<T, half> ? 11
                                  : sizeof(T) == 2     ? 8
                                                       : 24;

    static constexpr T epsilon() { return is_integer ? T(0) : T(1.0f / float(1ul << (digits - 1))); }
    static constexpr T max() {
        if constexpr (is_integer) return T(ULONG_MAX >> (64 - digits));
        else return T((2 - float(epsilon())) * (is_same_v<T, half> ? 0x1p15f : 0x1p127f));
    }
    static constexpr T lowest() { return is_signed ? T(-max() - T(is_integer)) : T(0); }
    static constexpr T min() {
        if constexpr (is_integer) return lowest();
        else return T(is_same_v<T, half> ? 0x1p-14f : FLT_MIN);
    }
    static constexpr T infinity() { return T(is_integer ? 0.0f : INFINITY); }
    static constexpr T quiet_NaN() { return T(is_integer ? 0.0f : NAN); }
};

}  // namespace metal
}  // namespace unipool
