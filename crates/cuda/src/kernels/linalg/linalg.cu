// What surrounds cuSOLVER's factorisations: layouts, scaling, pivots and failures. Matrices of up to 32 rows
// and columns have an LU factorisation and substitution here, which round exactly as the CPU's do.

constexpr int SMALL = 32;

// A number from -1 to 1 that seems random.
INLINE f32 scattered(u32 first, u32 second) {
    u32 bits = (first + 1) * 0x9e3779b1u ^ (second + 1) * 0x85ebca77u;
    bits = (bits ^ bits >> 15) * 0x2c1b3c6du;
    return i32((bits ^ bits >> 13) * 0x297a2d39u) * 0x1p-31f;
}

// Biased exponents, of which a larger number has the larger, and zero has none.
constexpr u32 BIAS = 2048, NOT_FINITE = ~0u;
template <class F> INLINE u32 exponent(F x) {
    return !isfinite(x) ? NOT_FINITE : x == 0 ? 0 : ilogb(x) + BIAS;
}
INLINE u32 exponent(c64 x) { return max(exponent(x.re), exponent(x.im)); }

enum Part : i64 { WHOLE, LOWER, UPPER, HERMITIAN, CONJUGATE };
enum Scaling : i64 { UNSCALED, MEASURE, DOWN, UP, KEEP };

struct Convert {
    Matrices<const T> from;
    Matrices<T> to;
    // One for each matrix, or for each column if `exponent_stride` is not zero.
    u32* exponents;
    i64 exponent_stride;
    // Null, or not zero for each matrix that is to be dithered on its way down.
    const i32* dithered;
    Part part;
    Scaling scaling;
    i64 by_columns, count;
    Divisor inner, outer;
};

// Copies a part of each matrix, scaled by a power of two. With MEASURE it finds the largest exponents
// instead.
extern "C" __global__ void convert(const Convert p) {
    pdl_sync();
    if (thread_number() >= p.count) return;
    I matrix = thread_number();
    const I inner = p.inner.split(matrix), outer = p.outer.split(matrix);
    const I row = p.by_columns ? inner : outer, column = p.by_columns ? outer : inner;
    T x = {};
    if (p.part == HERMITIAN) {
        x = times_imaginary(p.from(matrix, max(row, column), min(row, column)),
                            (row > column) - (row < column));
    } else if (p.part == LOWER ? row >= column : p.part != UPPER || row <= column) {
        x = times_imaginary(p.from(matrix, row, column), p.part == CONJUGATE ? -1 : 1);
    }
    if (p.scaling != UNSCALED) {
        u32* slot = p.exponents + (p.exponent_stride ? matrix * p.exponent_stride + column : matrix);
        const u32 largest = *slot;
        if (p.scaling == MEASURE) {
            if (exponent(x) > largest) atomicMax(slot, exponent(x));
        } else if (largest == NOT_FINITE && !p.exponent_stride) {
            // The libraries may lose a NaN, or iterate for ever. So they get zeros, and the results become
            // NaN.
            x = map_parts(x, [&](auto) { return p.scaling == DOWN ? 0 : not_a_number(); });
        } else if (largest != NOT_FINITE && largest != 0 && p.scaling != KEEP) {
            const int power = int(largest - BIAS) * (p.scaling == DOWN ? -1 : 1);
            x = map_parts(x, [&](auto part) { return scalbn(part, power); });
            if (p.scaling == DOWN && p.dithered && p.dithered[matrix]) {
                x = plus_real(x, 2 * EPSILON * scattered(max(row, column), min(row, column)));
            }
        }
    }
    p.to(matrix, row, column) = x;
}

struct Addresses {
    T** out;
    T* first;
    i64 stride, count;
};

// Batched cuBLAS takes the address of each matrix.
extern "C" __global__ void addresses(const Addresses p) {
    pdl_sync();
    if (thread_number() < p.count) p.out[thread_number()] = p.first + thread_number() * p.stride;
}

struct Probe {
    Matrices<const T> a;
    // Null on the way there, and then what that has left in `to`.
    const T* from;
    T* to;
    i32* statuses;
    i64 count, columns, tolerance;
    Divisor rows;
};

// Multiplies a vector of signs by a basis, and then by its adjoint, which must bring it back. A warp takes a
// row.
extern "C" __global__ void probe(const Probe p) {
    pdl_sync();
    if (thread_number() / 32 >= p.count) return;
    I matrix = thread_number() / 32;
    const I row = p.rows.split(matrix);
    const auto sign = [](I place) { return scattered(place, 0) < 0 ? -1.0 : 1.0; };
    T sum = {};
#pragma unroll 4
    for (I column = threadIdx.x % 32; column < p.columns; column += 32) {
        const T x = p.from ? p.from[matrix * p.columns + column] : plus_real(T{}, sign(column));
        sum = op_add(sum, op_multiply(times_imaginary(p.a(matrix, row, column), p.from ? -1 : 1), x));
    }
    sum = fold_lanes(sum, 32, [](T a, T b) { return op_add(a, b); });
    if (!p.from) {
        p.to[thread_number() / 32] = sum;
    } else if (size_of(plus_real(sum, -sign(row))) > p.tolerance * EPSILON) {
        p.statuses[matrix] = 1;
    }
}

struct FirstFailure {
    const i32* statuses;
    i64 count;
    Report report;
};

// One block reports the first matrix whose status is not zero.
extern "C" __global__ void first_failure(const FirstFailure p) {
    pdl_sync();
    i64 first = p.count;
#pragma unroll 8
    for (i64 matrix = threadIdx.x; matrix < p.count; matrix += blockDim.x) {
        if (p.statuses[matrix] != 0) first = min(first, matrix);
    }
    first = fold_lanes(first, blockDim.x, [](i64 a, i64 b) { return min(a, b); });
    if (threadIdx.x == 0 && first < p.count) p.report.fail(first, 0);
}

#if !COMPLEX

struct SmallLu {
    Matrices<const T> a;
    Matrices<T> factors;
    u32 *pivots, *order;
    i64 count, rows, columns;
};

// A warp eliminates a matrix with partial pivoting, a lane to a row.
extern "C" __global__ void __launch_bounds__(128) small_lu(const SmallLu p) {
    __shared__ T tiles[4][SMALL][SMALL + 1];
    pdl_sync();
    if (thread_number() / 32 >= p.count) return;
    const I matrix = thread_number() / 32;
    const int lane = threadIdx.x % 32, rows = p.rows, columns = p.columns, steps = min(rows, columns);
    T(*a)[SMALL + 1] = tiles[threadIdx.x / 32];
#pragma unroll 8
    for (int row = 0; row < rows; row++) {
        if (lane < columns) a[row][lane] = p.a(matrix, row, lane);
    }
    int source = lane;
    for (int step = 0; step < steps; step++) {
        __syncwarp();
        const T size = lane >= step && lane < rows ? fabs(a[lane][step]) : T(-1);
        const T largest = fold_lanes(size, 32, [](T x, T y) { return fmax(x, y); });
        // NaN is taken first, or a zero above it would hide it.
        const u32 undefined = __ballot_sync(WHOLE_WARP, is_nan(size));
        const u32 candidates = __ballot_sync(WHOLE_WARP, size == largest);
        const int best = undefined ? 31 - __clz(undefined) : __ffs(candidates) - 1;
        source = from_lane(source, lane == step ? best : lane == best ? step : lane);
        if (lane == 0) p.pivots[matrix * steps + step] = best;
        __syncwarp();
        if (lane < columns) {
            const T displaced = a[step][lane];
            a[step][lane] = a[best][lane];
            a[best][lane] = displaced;
        }
        __syncwarp();
        const T pivot = a[step][step];
        if (pivot != 0 && lane > step && lane < rows) {
            const T multiplier = a[lane][step] /= pivot;
            for (int later = step + 1; later < columns; later++)
                a[lane][later] -= a[step][later] * multiplier;
        }
    }
    __syncwarp();
    if (lane < rows) p.order[matrix * rows + lane] = source;
    for (int row = 0; row < rows && lane < columns; row++) p.factors(matrix, row, lane) = a[row][lane];
}

struct BlockLu {
    // Factored in place.
    Matrices<T> a;
    i32* swaps;
    i64 rows, columns;
};

// LAPACK's `getrf` for oblong matrices, which no library has for batches. A block takes one, and a warp a
// column.
extern "C" __global__ void __launch_bounds__(1024) block_lu(const BlockLu p) {
    const I matrix = blockIdx.x, rows = p.rows, columns = p.columns, steps = min(rows, columns);
    pdl_sync();
    for (I step = 0; step < steps; step++) {
        T largest = 0;
        for (I row = step + threadIdx.x; row < rows; row += blockDim.x)
            largest = fmax(largest, fabs(p.a(matrix, row, step)));
        largest = fold_lanes(largest, blockDim.x, [](T x, T y) { return fmax(x, y); });
        I best = rows - 1;
        for (I row = step + threadIdx.x; row < rows; row += blockDim.x) {
            if (fabs(p.a(matrix, row, step)) == largest) best = min(best, row);
        }
        best = fold_lanes(best, blockDim.x, [](I x, I y) { return min(x, y); });
        const T pivot = p.a(matrix, best, step);
        if (threadIdx.x == 0) p.swaps[matrix * steps + step] = best + 1;
        __syncthreads();
        for (I column = threadIdx.x; column < columns; column += blockDim.x) {
            const T displaced = p.a(matrix, step, column);
            p.a(matrix, step, column) = p.a(matrix, best, column);
            p.a(matrix, best, column) = displaced;
        }
        __syncthreads();
        if (pivot == 0) continue;
        for (I row = step + 1 + threadIdx.x; row < rows; row += blockDim.x) p.a(matrix, row, step) /= pivot;
        __syncthreads();
        for (I column = step + 1 + threadIdx.x / 32; column < columns; column += blockDim.x / 32) {
            const T above = p.a(matrix, step, column);
#pragma unroll 4
            for (I row = step + 1 + threadIdx.x % 32; row < rows; row += 32)
                p.a(matrix, row, column) -= above * p.a(matrix, row, step);
        }
        __syncthreads();
    }
}

struct RowOrder {
    // LAPACK's pivots, which count from one.
    const i32* swaps;
    u32 *pivots, *order;
    i64 count, steps;
    Divisor rows;
};

// Each thread follows one row of the factors back through the swaps.
extern "C" __global__ void row_order(const RowOrder p) {
    pdl_sync();
    if (thread_number() >= p.count) return;
    I matrix = thread_number();
    const i32 row = p.rows.split(matrix);
    const i32* swaps = p.swaps + matrix * p.steps;
    // A column of NaN has no largest element, and its pivot may be any number.
    const auto partner = [&](i32 step) {
        return u32(swaps[step] - 1) < p.rows.value ? swaps[step] - 1 : step;
    };
    i32 source = row;
#pragma unroll 16
    for (i32 step = p.steps - 1; step >= 0; step--) {
        const i32 other = partner(step);
        source = source == step ? other : source == other ? step : source;
    }
    p.order[thread_number()] = source;
    if (row < p.steps) p.pivots[matrix * p.steps + row] = partner(row);
}

struct ZeroPivots {
    Matrices<const T> a;
    i32* statuses;
    i64 count, side;
};

// A warp looks along a diagonal.
extern "C" __global__ void zero_pivots(const ZeroPivots p) {
    pdl_sync();
    if (thread_number() / 32 >= p.count) return;
    const I matrix = thread_number() / 32;
    bool found = false;
#pragma unroll 8
    for (I step = threadIdx.x % 32; step < p.side; step += 32) found |= p.a(matrix, step, step) == 0;
    p.statuses[matrix] = __any_sync(WHOLE_WARP, found);
}

struct Determinant {
    Matrices<const T> factors;
    const u32* pivots;
    T* out;
    i64 count, side;
};

// The exponent is kept apart, so that nothing overflows or vanishes on the way.
extern "C" __global__ void determinant(const Determinant p) {
    pdl_sync();
    if (thread_number() >= p.count) return;
    const I matrix = thread_number();
    f64 product = 1;
    int total = 0;
#pragma unroll 8
    for (I step = 0; step < p.side; step++) {
        int own, carried;
        const f64 pivot = frexp(f64(p.factors(matrix, step, step)), &own);
        product = frexp(product * (p.pivots[matrix * p.side + step] == step ? pivot : -pivot), &carried);
        total += own + carried;
    }
    p.out[matrix] = product == 0 ? 0 : scalbn(product, total);
}

struct PermuteRows {
    // Null for the identity.
    const T* from;
    const u32* order;
    T* to;
    i64 count;
    Divisor columns, rows;
};

extern "C" __global__ void permute_rows(const PermuteRows p) {
    pdl_sync();
    if (thread_number() >= p.count) return;
    I line = thread_number();
    const I column = p.columns.split(line), source = p.order[line];
    p.rows.split(line);
    p.to[thread_number()] =
        p.from ? p.from[(line * p.rows.value + source) * p.columns.value + column] : T(source == column);
}

struct SmallSubstitute {
    Matrices<const T> a;
    Matrices<T> x;
    i64 count, side, upper, unit;
    Divisor columns;
};

// A thread solves for one column, in place.
extern "C" __global__ void small_substitute(const SmallSubstitute p) {
    pdl_sync();
    if (thread_number() >= p.count) return;
    I matrix = thread_number();
    const I column = p.columns.split(matrix);
    const int side = p.side;
    T x[SMALL];
#pragma unroll 8
    for (int row = 0; row < side; row++) x[row] = p.x(matrix, row, column);
    for (int turn = 0; turn < side; turn++) {
        const int row = p.upper ? side - 1 - turn : turn, first = p.upper ? row + 1 : 0;
        T rest = x[row];
#pragma unroll 4
        for (int known = first; known < first + turn; known++) rest -= p.a(matrix, row, known) * x[known];
        p.x(matrix, row, column) = x[row] = p.unit ? rest : rest / p.a(matrix, row, row);
    }
}

struct SemiDefinite {
    Matrices<const T> a;
    Matrices<T> factor;
    i32* statuses;
    // A matrix for each block.
    f64* work;
    i64 count, side;
};

// The CPU's algorithm for a matrix that is not positive definite: a column of zeros wherever what is left of
// the matrix is zero but for rounding. Returns whether it is indefinite.
INLINE bool factor_semi_definite(const SemiDefinite& p, I matrix) {
    const I side = p.side;
    bool undefined = false;
    for (I place = threadIdx.x; place < side * side; place += blockDim.x) {
        undefined |= place / side >= place % side && !isfinite(p.a(matrix, place / side, place % side));
    }
    undefined = __syncthreads_or(undefined);
    f64* work = p.work + i64(blockIdx.x) * side * side;
    for (I step = 0; step < side; step++) {
        f64* column = work + step * side;
        const f64 diagonal = fabs(f64(p.a(matrix, step, step)));
        bool beyond_noise = false;
        for (I row = step + threadIdx.x; row < side && !undefined; row += blockDim.x) {
            f64 rest = p.a(matrix, row, step);
#pragma unroll 8
            for (I done = 0; done < step; done++) rest -= work[done * side + step] * work[done * side + row];
            column[row] = rest;
            beyond_noise |= fabs(rest) > sqrt(EPSILON) * sqrt(diagonal * fabs(f64(p.a(matrix, row, row))));
        }
        beyond_noise = __syncthreads_or(beyond_noise);
        const f64 pivot = undefined ? not_a_number() : column[step];
        const bool vanishes = pivot <= EPSILON * diagonal;
        __syncthreads();
        if (vanishes && beyond_noise) return true;
        for (I row = step + threadIdx.x; row < side; row += blockDim.x) {
            p.factor(matrix, row, step) = column[row] = vanishes ? 0 : column[row] / sqrt(pivot);
        }
        __syncthreads();
    }
    return false;
}

// Factors again the matrices that cuSOLVER refused or that are not finite. A block checks one for each warp.
extern "C" __global__ void __launch_bounds__(1024) semi_definite(const SemiDefinite p) {
    __shared__ bool doubtful[32];
    pdl_sync();
    const int warps = blockDim.x / 32;
    for (i64 first = blockIdx.x; first < p.count; first += i64(gridDim.x) * warps) {
        const i64 own = first + i64(threadIdx.x / 32) * gridDim.x;
        bool doubt = own < p.count && p.statuses[own] != 0;
#pragma unroll 8
        for (I step = threadIdx.x % 32; step < p.side; step += 32) {
            doubt |= own < p.count && !isfinite(p.factor(own, step, step));
        }
        doubtful[threadIdx.x / 32] = __any_sync(WHOLE_WARP, doubt);
        __syncthreads();
        for (int warp = 0; warp < warps; warp++) {
            if (!doubtful[warp]) continue;
            const I matrix = first + i64(warp) * gridDim.x;
            const bool indefinite = factor_semi_definite(p, matrix);
            if (threadIdx.x == 0) p.statuses[matrix] = indefinite;
        }
        __syncthreads();
    }
}

struct FormQ {
    Matrices<const T> reflections;
    const T* scales;
    Matrices<T> q;
    i64 count, rows;
    Divisor columns;
};

// LAPACK's `orgqr`, which no library has for batches. A thread reflects one column of the identity.
extern "C" __global__ void form_q(const FormQ p) {
    pdl_sync();
    if (thread_number() >= p.count) return;
    I matrix = thread_number();
    const I column = p.columns.split(matrix), rows = p.rows;
    for (I row = 0; row < rows; row++) p.q(matrix, row, column) = row == column;
    for (I step = column; step >= 0; step--) {
        f64 overlap = p.q(matrix, step, column);
        for (I row = step + 1; row < rows; row++)
            overlap += p.reflections(matrix, row, step) * p.q(matrix, row, column);
        const T weight = overlap * p.scales[matrix * p.columns.value + step];
        p.q(matrix, step, column) -= weight;
        for (I row = step + 1; row < rows; row++)
            p.q(matrix, row, column) -= weight * p.reflections(matrix, row, step);
    }
}

#endif
