// Batches of matrices, and arithmetic that serves real and complex elements alike.

constexpr f64 EPSILON = sizeof(T) == 4 || COMPLEX ? 0x1p-23 : 0x1p-52;

template <class E> struct Matrices {
    E* data;
    i64 matrix_stride, row_stride, column_stride;

    INLINE E& operator()(I matrix, I row, I column) const {
        return data[matrix * I(matrix_stride) + row * I(row_stride) + column * I(column_stride)];
    }
};

INLINE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE f64 not_a_number() { return from_bits<f64>(0x7ff8000000000000ull); }

// Applies `f` to each part of a number.
template <class F, class Map> INLINE F map_parts(F x, Map f) { return F(f(x)); }
template <class Map> INLINE c64 map_parts(c64 x, Map f) { return {f32(f(x.re)), f32(f(x.im))}; }
template <class F> INLINE F times_imaginary(F x, f32) { return x; }
INLINE c64 times_imaginary(c64 x, f32 factor) { return {x.re, factor == 0 ? 0 : x.im * factor}; }

template <class F> INLINE F plus_real(F x, f64 term) { return x + F(term); }
INLINE c64 plus_real(c64 x, f64 term) { return {x.re + f32(term), x.im}; }
template <class F> INLINE F size_of(F x) { return fabs(x); }
INLINE f32 size_of(c64 x) { return fabsf(x.re) + fabsf(x.im); }
