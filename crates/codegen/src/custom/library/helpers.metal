// What MLX gives every kernel besides Metal's library. This is Metal source, which every target takes.

typedef half float16_t;
typedef bfloat bfloat16_t;

struct complex64_t {
    float real, imag;

    complex64_t() = default;
    constexpr complex64_t(float real, float imag = 0) : real(real), imag(imag) {}
};

constexpr complex64_t operator-(complex64_t a) { return {-a.real, -a.imag}; }
constexpr complex64_t operator+(complex64_t a, complex64_t b) { return {a.real + b.real, a.imag + b.imag}; }
constexpr complex64_t operator-(complex64_t a, complex64_t b) { return {a.real - b.real, a.imag - b.imag}; }
constexpr complex64_t operator*(complex64_t a, complex64_t b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
constexpr complex64_t operator/(complex64_t a, complex64_t b) {
    const float norm = b.real * b.real + b.imag * b.imag;
    return {(a.real * b.real + a.imag * b.imag) / norm, (a.imag * b.real - a.real * b.imag) / norm};
}
constexpr bool operator==(complex64_t a, complex64_t b) { return a.real == b.real && a.imag == b.imag; }

template <typename T> struct Limits {
    static constexpr constant T finite_max = numeric_limits<T>::max();
    static constexpr constant T finite_min = numeric_limits<T>::lowest();
    static constexpr constant T max = numeric_limits<T>::has_infinity ? numeric_limits<T>::infinity() : T(finite_max);
    static constexpr constant T min = numeric_limits<T>::has_infinity ? T(-max) : T(finite_min);
};

template <typename T, typename U> constexpr T ceildiv(T total, U part) { return (total + part - 1) / part; }

// Where the element lies that is `place`-th in row-major order.
template <typename Location = int64_t, typename Place, typename Shape, typename Strides>
inline Location elem_to_loc(Place place, Shape shape, Strides strides, int ndim) {
    Location location = 0;
    for (int axis = ndim - 1; axis >= 0; place /= shape[axis--]) {
        location += Location(place % shape[axis]) * strides[axis];
    }
    return location;
}
