// What MLX adds to Metal's own library on a Mac: `log1p`, and functions of `bfloat`.

#include <metal_stdlib>
using namespace metal;

#define UNIPOOL_FOR_BFLOAT template <typename T, enable_if_t<is_same<T, bfloat>::value, int> = 0> inline bfloat
#define UNIPOOL_BFLOAT_1(name) UNIPOOL_FOR_BFLOAT name(T x) { return bfloat(name(float(x))); }
#define UNIPOOL_BFLOAT_2(name) UNIPOOL_FOR_BFLOAT name(T x, T y) { return bfloat(name(float(x), float(y))); }
#define UNIPOOL_BFLOAT_3(name) \
    UNIPOOL_FOR_BFLOAT name(T x, T y, T z) { return bfloat(name(float(x), float(y), float(z))); }
#define UNIPOOL_BFLOAT_SHUFFLE(name) \
    UNIPOOL_FOR_BFLOAT name(T x, ushort lane) { return as_type<bfloat>(name(as_type<ushort>(x), lane)); }
#define UNIPOOL_BFLOAT_MATH \
    UNIPOOL_BFLOAT_1(abs) UNIPOOL_BFLOAT_1(acos) UNIPOOL_BFLOAT_1(acosh) UNIPOOL_BFLOAT_1(asin) \
    UNIPOOL_BFLOAT_1(asinh) UNIPOOL_BFLOAT_1(atan) UNIPOOL_BFLOAT_1(atanh) UNIPOOL_BFLOAT_1(ceil) \
    UNIPOOL_BFLOAT_1(cos) UNIPOOL_BFLOAT_1(cosh) UNIPOOL_BFLOAT_1(exp) UNIPOOL_BFLOAT_1(exp2) \
    UNIPOOL_BFLOAT_1(exp10) UNIPOOL_BFLOAT_1(fabs) UNIPOOL_BFLOAT_1(floor) UNIPOOL_BFLOAT_1(fract) \
    UNIPOOL_BFLOAT_1(log) UNIPOOL_BFLOAT_1(log2) UNIPOOL_BFLOAT_1(log10) UNIPOOL_BFLOAT_1(rint) \
    UNIPOOL_BFLOAT_1(round) UNIPOOL_BFLOAT_1(rsqrt) UNIPOOL_BFLOAT_1(sin) UNIPOOL_BFLOAT_1(sinh) \
    UNIPOOL_BFLOAT_1(sqrt) UNIPOOL_BFLOAT_1(tan) UNIPOOL_BFLOAT_1(tanh) UNIPOOL_BFLOAT_1(trunc) \
    UNIPOOL_BFLOAT_2(atan2) UNIPOOL_BFLOAT_2(fmax) UNIPOOL_BFLOAT_2(fmin) UNIPOOL_BFLOAT_2(fmod) \
    UNIPOOL_BFLOAT_2(max) UNIPOOL_BFLOAT_2(min) UNIPOOL_BFLOAT_2(pow) UNIPOOL_BFLOAT_3(fma)

namespace metal {
UNIPOOL_BFLOAT_MATH
UNIPOOL_BFLOAT_1(simd_sum) UNIPOOL_BFLOAT_1(simd_product) UNIPOOL_BFLOAT_1(simd_min) UNIPOOL_BFLOAT_1(simd_max)
UNIPOOL_BFLOAT_1(simd_prefix_inclusive_sum) UNIPOOL_BFLOAT_1(simd_prefix_exclusive_sum)
UNIPOOL_BFLOAT_SHUFFLE(simd_broadcast) UNIPOOL_BFLOAT_SHUFFLE(simd_shuffle) UNIPOOL_BFLOAT_SHUFFLE(simd_shuffle_xor)
UNIPOOL_BFLOAT_SHUFFLE(simd_shuffle_up) UNIPOOL_BFLOAT_SHUFFLE(simd_shuffle_down)
namespace fast { UNIPOOL_BFLOAT_MATH }
namespace precise { UNIPOOL_BFLOAT_MATH }
}  // namespace metal

// The quotient cancels the rounding of the sum.
template <typename T> inline T log1p(T value) {
    const float x = float(value), sum = 1 + x;
    return T(sum == 1 || sum == INFINITY ? x : precise::log(sum) * (x / (sum - 1)));
}
