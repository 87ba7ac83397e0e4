// Vectors and small matrices. They are aligned like their elements, since Apple's GPUs forgive a misaligned cast
// and others fault.

namespace unipool {
namespace metal {
template <class T, int N, bool PACKED = false> struct vec;
}

namespace detail {

template <class T> struct Form { typedef T Element; static constexpr int width = 0; };
template <class T, int N, bool PACKED> struct Form<vec<T, N, PACKED>> {
    typedef T Element;
    static constexpr int width = N;
};
template <class T> using Element = typename Form<T>::Element;

constexpr int widest() { return 0; }
template <class... Rest> constexpr int widest(int first, Rest... rest) {
    return first > widest(rest...) ? first : widest(rest...);
}

// The elements of the vectors among these, or zero if all are scalars.
template <class... A> constexpr int width = widest(Form<A>::width...);
template <class... A> constexpr bool are_numeric = (is_number<Element<A>> && ...);

// The type in which operands meet. A scalar takes that of a vector's elements.
template <class A, class... Rest> struct Meeting { typedef Element<A> type; };
template <class A, class B, class... Rest> struct Meeting<A, B, Rest...> {
    typedef decltype(Element<A>() + Element<B>()) Sum;
    typedef conditional_t<is_same_v<Element<A>, Element<B>>, Element<A>, Sum> Promoted;
    typedef conditional_t<(width<A> > 0), A, conditional_t<(width<B> > 0), B, Promoted>> First;
    typedef typename Meeting<First, Rest...>::type type;
};
template <class... A> using Common = typename Meeting<A...>::type;

template <class T> constexpr Element<T> part(const T& value, int index) {
    if constexpr (width<T> == 0) return value;
    else return value.at(index);
}

// Applies a function of scalars to scalars, or to each element of vectors.
template <class F, class... A> constexpr auto map(F function, A... arguments) {
    if constexpr (width<A...> == 0) {
        return function(arguments...);
    } else {
        vec<decltype(function(part(arguments, 0)...)), width<A...>> result{};
        for (int index = 0; index < width<A...>; ++index) result.at(index) = function(part(arguments, index)...);
        return result;
    }
}

#define UNIPOOL_AT(element) \
    constexpr T& at(int index) { return element; } \
    constexpr const T& at(int index) const { return element; }
template <class T, int N, bool PACKED> struct Elements { T items[N]; UNIPOOL_AT(items[index]) };
template <class T> struct Elements<T, 2, false> { T x, y; UNIPOOL_AT(index == 0 ? x : y) };
template <class T> struct Elements<T, 3, true> { T x, y, z; UNIPOOL_AT(index == 0 ? x : index == 1 ? y : z) };
template <class T> struct Elements<T, 3, false> { T x, y, z, padding; UNIPOOL_AT(index == 0 ? x : index == 1 ? y : z) };
template <class T> struct Elements<T, 4, false> {
    T x, y, z, w;
    UNIPOOL_AT(index == 0 ? x : index == 1 ? y : index == 2 ? z : w)
};

// A swizzle is a number with a digit for each element, from the last: `.xz` is 31.
constexpr int length_of(int swizzle) { return swizzle == 0 ? 0 : 1 + length_of(swizzle / 10); }

// A swizzle that is assigned to.
template <class Vector, int SWIZZLE> struct Swizzled {
    typedef vec<Element<Vector>, length_of(SWIZZLE)> Value;
    Vector& whole;

    constexpr Value operator=(Value value) {
        for (int index = 0, rest = SWIZZLE; rest != 0; ++index, rest /= 10) whole.at(rest % 10 - 1) = value.at(index);
        return value;
    }
#define UNIPOOL_UPDATE(op) \
    constexpr Value operator op##=(Value value) { return *this = whole.template swizzle<SWIZZLE>() op value; }
    UNIPOOL_UPDATE(+) UNIPOOL_UPDATE(-) UNIPOOL_UPDATE(*) UNIPOOL_UPDATE(/) UNIPOOL_UPDATE(%)
    UNIPOOL_UPDATE(&) UNIPOOL_UPDATE(|) UNIPOOL_UPDATE(^) UNIPOOL_UPDATE(<<) UNIPOOL_UPDATE(>>)
};

}  // namespace detail

namespace metal {

template <class T, int N, bool PACKED> struct vec : detail::Elements<T, N, PACKED> {
    vec() = default;
    template <class U, detail::When<detail::is_number<U>> = 0> constexpr vec(U value) : vec::Elements{} {
        for (int index = 0; index < N; ++index) this->at(index) = T(value);
    }
    constexpr vec(const vec<T, N, !PACKED>& other) : vec::Elements{} { put(0, other); }
    template <class U, bool OTHER, detail::When<!is_same_v<U, T>> = 0>
    explicit constexpr vec(const vec<U, N, OTHER>& other) : vec::Elements{} { put(0, other); }
    template <class... A, detail::When<(sizeof...(A) > 1)> = 0> constexpr vec(A... pieces) : vec::Elements{} {
        static_assert((detail::widest(1, detail::width<A>) + ...) <= N, "too many elements for this vector");
        int next = 0;
        ((next = put(next, pieces)), ...);
    }

    constexpr T& operator[](int index) {
        return __builtin_is_constant_evaluated() ? this->at(index) : reinterpret_cast<T*>(this)[index];
    }
    constexpr const T& operator[](int index) const {
        return __builtin_is_constant_evaluated() ? this->at(index) : reinterpret_cast<const T*>(this)[index];
    }

    template <int SWIZZLE> constexpr auto swizzle() const {
        vec<T, detail::length_of(SWIZZLE)> result{};
        for (int index = 0, rest = SWIZZLE; rest != 0; ++index, rest /= 10) result.at(index) = this->at(rest % 10 - 1);
        return result;
    }
    template <int SWIZZLE> constexpr detail::Swizzled<vec, SWIZZLE> swizzled() { return {*this}; }

    constexpr vec operator+() const { return *this; }
    constexpr vec operator-() const { return detail::map([](T a) { return T(-a); }, *this); }
    constexpr vec operator~() const { return detail::map([](T a) { return T(~a); }, *this); }
    constexpr vec<bool, N> operator!() const { return detail::map([](T a) { return !a; }, *this); }
    UNIPOOL_STEPS(vec)

private:
    template <class Piece> constexpr int put(int next, Piece piece) {
        for (int index = 0; index < detail::widest(1, detail::width<Piece>); ++index) {
            this->at(next++) = T(detail::part(piece, index));
        }
        return next;
    }
};

template <class T, int N> using packed_vec = vec<T, N, N == 3>;

#define UNIPOOL_VECTOR_OPERATOR(op, Result) \
    template <class A, class B, detail::When<(detail::width<A, B> > 0 && detail::are_numeric<A, B>)> = 0> \
    constexpr auto operator op(A a, B b) { \
        typedef detail::Common<A, B> T; \
        return detail::map([](auto x, auto y) { return Result(T(x) op T(y)); }, a, b); \
    }
#define UNIPOOL_VECTOR_ARITHMETIC(op) \
    UNIPOOL_VECTOR_OPERATOR(op, T) \
    template <class T, int N, bool PACKED, class B> \
    constexpr vec<T, N, PACKED>& operator op##=(vec<T, N, PACKED>& a, B b) { return a = vec<T, N, PACKED>(a op b); }
UNIPOOL_VECTOR_ARITHMETIC(+) UNIPOOL_VECTOR_ARITHMETIC(-) UNIPOOL_VECTOR_ARITHMETIC(*) UNIPOOL_VECTOR_ARITHMETIC(/)
UNIPOOL_VECTOR_ARITHMETIC(%) UNIPOOL_VECTOR_ARITHMETIC(&) UNIPOOL_VECTOR_ARITHMETIC(|) UNIPOOL_VECTOR_ARITHMETIC(^)
UNIPOOL_VECTOR_ARITHMETIC(<<) UNIPOOL_VECTOR_ARITHMETIC(>>)
UNIPOOL_VECTOR_OPERATOR(==, bool) UNIPOOL_VECTOR_OPERATOR(!=, bool) UNIPOOL_VECTOR_OPERATOR(<, bool)
UNIPOOL_VECTOR_OPERATOR(<=, bool) UNIPOOL_VECTOR_OPERATOR(>, bool) UNIPOOL_VECTOR_OPERATOR(>=, bool)
UNIPOOL_VECTOR_OPERATOR(&&, bool) UNIPOOL_VECTOR_OPERATOR(||, bool)

#define UNIPOOL_VECTORS(T) \
    typedef vec<T, 2> T##2, packed_##T##2; \
    typedef vec<T, 3> T##3; \
    typedef vec<T, 3, true> packed_##T##3; \
    typedef vec<T, 4> T##4, packed_##T##4;
UNIPOOL_VECTORS(bool) UNIPOOL_VECTORS(char) UNIPOOL_VECTORS(uchar) UNIPOOL_VECTORS(short) UNIPOOL_VECTORS(ushort)
UNIPOOL_VECTORS(int) UNIPOOL_VECTORS(uint) UNIPOOL_VECTORS(long) UNIPOOL_VECTORS(ulong)
UNIPOOL_VECTORS(half) UNIPOOL_VECTORS(bfloat) UNIPOOL_VECTORS(float)

template <class T, size_t N> struct array {
    T items[N];
    constexpr T& operator[](size_t index) { return items[index]; }
    constexpr const T& operator[](size_t index) const { return items[index]; }
    constexpr T* data() { return items; }
    constexpr const T* data() const { return items; }
    constexpr size_t size() const { return N; }
};

template <class T, int COLUMNS, int ROWS = COLUMNS> struct matrix {
    typedef vec<T, ROWS> Column;
    Column columns[COLUMNS];

    matrix() = default;
    // From the value of the diagonal, or the columns, or the elements of one column after another.
    template <class... A, detail::When<detail::are_numeric<A...>> = 0> constexpr matrix(A... pieces) : columns{} {
        const conditional_t<(detail::width<A...> > 0), Column, T> given[] = {pieces...};
        for (int column = 0; column < COLUMNS; ++column) {
            for (int row = 0; row < ROWS; ++row) {
                if constexpr (detail::width<A...> > 0) columns[column][row] = given[column][row];
                else if constexpr (sizeof...(A) > 1) columns[column][row] = given[column * ROWS + row];
                else if (row == column) columns[column][row] = given[0];
            }
        }
    }

    constexpr Column& operator[](int column) { return columns[column]; }
    constexpr const Column& operator[](int column) const { return columns[column]; }

    friend constexpr matrix operator*(matrix a, T factor) {
        for (Column& column : a.columns) column *= factor;
        return a;
    }
    friend constexpr matrix operator*(T factor, matrix a) { return a * factor; }
    friend constexpr matrix operator+(matrix a, matrix b) {
        for (int column = 0; column < COLUMNS; ++column) a[column] += b[column];
        return a;
    }
    friend constexpr matrix operator-(matrix a, matrix b) { return a + b * T(-1); }
    friend constexpr Column operator*(matrix a, vec<T, COLUMNS> b) {
        Column result = a[0] * b[0];
        for (int column = 1; column < COLUMNS; ++column) result += a[column] * b[column];
        return result;
    }
    friend constexpr vec<T, COLUMNS> operator*(Column a, matrix b) { return transpose(b) * a; }
    template <int N> friend constexpr matrix<T, N, ROWS> operator*(matrix a, matrix<T, N, COLUMNS> b) {
        matrix<T, N, ROWS> result{};
        for (int column = 0; column < N; ++column) result[column] = a * b[column];
        return result;
    }
};

template <class T, int COLUMNS, int ROWS> constexpr matrix<T, ROWS, COLUMNS> transpose(matrix<T, COLUMNS, ROWS> a) {
    matrix<T, ROWS, COLUMNS> result{};
    for (int column = 0; column < COLUMNS; ++column) {
        for (int row = 0; row < ROWS; ++row) result[row][column] = a[column][row];
    }
    return result;
}

#define UNIPOOL_MATRICES(T, COLUMNS) \
    typedef matrix<T, COLUMNS, 2> T##COLUMNS##x2; \
    typedef matrix<T, COLUMNS, 3> T##COLUMNS##x3; \
    typedef matrix<T, COLUMNS, 4> T##COLUMNS##x4;
UNIPOOL_MATRICES(half, 2) UNIPOOL_MATRICES(half, 3) UNIPOOL_MATRICES(half, 4)
UNIPOOL_MATRICES(float, 2) UNIPOOL_MATRICES(float, 3) UNIPOOL_MATRICES(float, 4)

}  // namespace metal
}  // namespace unipool
