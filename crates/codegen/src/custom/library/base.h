// Metal's scalar types, type traits and macros. No file is included: NVRTC has none, and they are slow to compile.
//
// All is inside `unipool`, the user's code too, where Metal's `float4` and `exp` hide those of CUDA.

#define __METAL_VERSION__ 320
#define __HAVE_BFLOAT__ 1
#define METAL_FUNC inline __attribute__((always_inline))

#undef INFINITY
#undef NAN
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#define HUGE_VALF INFINITY
#define HUGE_VALH half(INFINITY)
#define MAXFLOAT FLT_MAX
#define MAXHALF HALF_MAX
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define HALF_MAX half(65504)
#define HALF_MIN half(0x1p-14f)
#define HALF_EPSILON half(0x1p-10f)
#define CHAR_BIT 8
#define CHAR_MAX 127
#define CHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define M_E_F 2.71828182846f
#define M_LOG2E_F 1.44269504089f
#define M_LOG10E_F 0.434294481903f
#define M_LN2_F 0.69314718056f
#define M_LN10_F 2.30258509299f
#define M_PI_F 3.14159265359f
#define M_PI_2_F 1.57079632679f
#define M_PI_4_F 0.785398163397f
#define M_1_PI_F 0.318309886184f
#define M_2_PI_F 0.636619772368f
#define M_2_SQRTPI_F 1.1283791671f
#define M_SQRT2_F 1.41421356237f
#define M_SQRT1_2_F 0.707106781187f
#define M_E_H half(M_E_F)
#define M_LOG2E_H half(M_LOG2E_F)
#define M_LN2_H half(M_LN2_F)
#define M_PI_H half(M_PI_F)
#define M_SQRT2_H half(M_SQRT2_F)
#define assert(condition) ((void)0)

namespace unipool {
namespace metal {

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;

template <int FRACTION_BITS> struct narrow_float;
typedef narrow_float<10> half;
typedef narrow_float<7> bfloat;

template <class T, T VALUE> struct integral_constant {
    typedef T value_type;
    static constexpr T value = VALUE;
    constexpr operator T() const { return VALUE; }
};
template <bool VALUE> using bool_constant = integral_constant<bool, VALUE>;
typedef bool_constant<true> true_type;
typedef bool_constant<false> false_type;

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { typedef T type; };
template <bool, class A, class B> struct conditional { typedef B type; };
template <class A, class B> struct conditional<true, A, B> { typedef A type; };
template <class T> struct remove_const { typedef T type; };
template <class T> struct remove_const<const T> { typedef T type; };
template <class T> struct remove_cv : remove_const<T> {};
template <class T> struct remove_cv<volatile T> : remove_const<T> {};
template <class T> struct remove_cv<const volatile T> : remove_const<T> {};
template <class T> struct remove_reference { typedef T type; };
template <class T> struct remove_reference<T&> { typedef T type; };
template <class T> struct remove_reference<T&&> { typedef T type; };
template <bool TRUTH, class T = void> using enable_if_t = typename enable_if<TRUTH, T>::type;
template <bool TRUTH, class A, class B> using conditional_t = typename conditional<TRUTH, A, B>::type;
template <class T> using remove_const_t = typename remove_const<T>::type;
template <class T> using remove_cv_t = typename remove_cv<T>::type;
template <class T> using remove_reference_t = typename remove_reference<T>::type;

template <class, class> struct is_same : false_type {};
template <class T> struct is_same<T, T> : true_type {};
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;
template <class T, class... Others> constexpr bool is_any_of_v = (is_same_v<remove_cv_t<T>, Others> || ...);

#define UNIPOOL_TRAIT(name, ...) \
    template <class T> constexpr bool name##_v = __VA_ARGS__; \
    template <class T> struct name : bool_constant<name##_v<T>> {};
UNIPOOL_TRAIT(is_floating_point, is_any_of_v<T, float, double, half, bfloat>)
UNIPOOL_TRAIT(is_unsigned, is_any_of_v<T, bool, uchar, ushort, uint, ulong, unsigned long long>)
UNIPOOL_TRAIT(is_integral, is_unsigned_v<T> || is_any_of_v<T, char, int8_t, short, int, long, long long>)
UNIPOOL_TRAIT(is_arithmetic, is_integral_v<T> || is_floating_point_v<T>)
UNIPOOL_TRAIT(is_signed, is_arithmetic_v<T> && !is_unsigned_v<T>)

template <class T> using make_unsigned_t =
    conditional_t<sizeof(T) == 1, uchar,
    conditional_t<sizeof(T) == 2, ushort,
    conditional_t<sizeof(T) == 4, uint, ulong>>>;

template <class To, class From> constexpr To as_type(From value) {
    static_assert(sizeof(To) == sizeof(From), "as_type needs two types of one size");
    return __builtin_bit_cast(To, value);
}

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

}  // namespace metal

using namespace metal;

namespace detail {
template <bool TRUTH> using When = enable_if_t<TRUTH, int>;
template <class T> using Plain = remove_cv_t<remove_reference_t<T>>;
template <class T> constexpr bool is_narrow = is_any_of_v<T, half, bfloat>;
template <class T> constexpr bool is_integer = is_integral_v<T> || __is_enum(T);
template <class T> constexpr bool is_number = is_integer<T> || is_floating_point_v<T>;
}  // namespace detail
}  // namespace unipool
