// Matrices that a SIMD group holds together. Each lane has two neighbours of a row, the same as on Apple's GPUs,
// since kernels rely on that through `thread_elements`.

namespace unipool {
namespace detail {

inline uint own_row() { return (target::lane() >> 2 & 4) + (target::lane() >> 1 & 3); }
inline uint own_column() { return (target::lane() >> 1 & 4) + (target::lane() & 1) * 2; }
constexpr uint holder(uint row, uint column) {
    return (row & 4) * 4 + (row & 3) * 2 + (column & 4) * 2 + (column & 2) / 2;
}

inline ulong place(int element, ulong stride, ulong2 origin, bool transposed) {
    const ulong row = own_row(), column = own_column() + element;
    return (origin.y + (transposed ? column : row)) * stride + origin.x + (transposed ? row : column);
}

}  // namespace detail

namespace metal {

template <class T, int COLUMNS, int ROWS = COLUMNS> struct simdgroup_matrix {
    static_assert(COLUMNS == 8 && ROWS == 8, "a simdgroup_matrix is 8 by 8");
    vec<T, 2> elements;

    simdgroup_matrix() = default;
    explicit simdgroup_matrix(T diagonal)
        : elements(select(T(0), diagonal, uint2(0, 1) + detail::own_column() == detail::own_row())) {}

    vec<T, 2>& thread_elements() { return elements; }
    const vec<T, 2>& thread_elements() const { return elements; }
};
typedef simdgroup_matrix<half, 8> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat, 8> simdgroup_bfloat8x8;
typedef simdgroup_matrix<float, 8> simdgroup_float8x8;

template <class T, int COLUMNS, int ROWS = COLUMNS, class U>
inline simdgroup_matrix<T, COLUMNS, ROWS> make_filled_simdgroup_matrix(U value) {
    simdgroup_matrix<T, COLUMNS, ROWS> filled;
    filled.elements = value;
    return filled;
}

// Other lanes may have just written what a lane loads, or be about to read what it stores.
template <class T> inline void simdgroup_load(simdgroup_matrix<T, 8>& to, const T* from, ulong stride = 8,
                                              ulong2 origin = 0, bool transposed = false, detail::Site site = {}) {
    target::simdgroup_barrier(site);
    for (int element = 0; element < 2; ++element) {
        to.elements.at(element) = from[detail::place(element, stride, origin, transposed)];
    }
    target::simdgroup_barrier(site);
}

template <class T> inline void simdgroup_store(const simdgroup_matrix<T, 8>& from, T* to, ulong stride = 8,
                                               ulong2 origin = 0, bool transposed = false, detail::Site site = {}) {
    target::simdgroup_barrier(site);
    for (int element = 0; element < 2; ++element) {
        to[detail::place(element, stride, origin, transposed)] = from.elements.at(element);
    }
    target::simdgroup_barrier(site);
}

template <class D, class A, class B, class C>
inline void simdgroup_multiply_accumulate(simdgroup_matrix<D, 8>& result, simdgroup_matrix<A, 8> a,
                                          simdgroup_matrix<B, 8> b, simdgroup_matrix<C, 8> addend,
                                          detail::Site site = {}) {
    const detail::Lanes<float4> lanes(float4(a.elements, b.elements), site);
    const uint row = detail::own_row(), column = detail::own_column();
    float2 total(addend.elements);
    for (uint inner = 0; inner < 8; ++inner) {
        const float left = lanes.at(detail::holder(row, inner), [=](const float4& both) { return both.at(inner % 2); });
        const float2 right =
            lanes.at(detail::holder(inner, column), [](const float4& both) { return float2(both.z, both.w); });
        total = fma(left, right, total);
    }
    result.elements = vec<D, 2>(total);
}

template <class D, class A, class B>
inline void simdgroup_multiply(simdgroup_matrix<D, 8>& result, simdgroup_matrix<A, 8> a, simdgroup_matrix<B, 8> b,
                               detail::Site site = {}) {
    simdgroup_multiply_accumulate(result, a, b, make_filled_simdgroup_matrix<float, 8>(0), site);
}

template <class T> inline simdgroup_matrix<T, 8> operator*(simdgroup_matrix<T, 8> a, simdgroup_matrix<T, 8> b) {
    return simdgroup_multiply(a, a, b), a;
}

}  // namespace metal
}  // namespace unipool
