// The singular value decomposition of a batch, by one-sided Jacobi rotations. A block takes a matrix, which
// is scaled to about one, lies by columns and has no more of those than rows.

constexpr int MOST_COLUMNS = 512, MOST_SWEEPS = 60;
// Columns whose squares sum to less are lost in the rounding of the others.
constexpr f64 NEGLIGIBLE = EPSILON * EPSILON / 256;

struct Jacobi {
    // Destroyed on the way.
    T* a;
    // All null, unless vectors are wanted. `v` is `rotations` with its columns sorted.
    T *u, *v, *rotations;
    REAL* values;
    i32* statuses;
    i64 rows, columns, u_columns;
};

template <class F> INLINE F scaled(F x, REAL factor) {
    return map_parts(x, [&](auto part) { return part * factor; });
}
template <class F> INLINE F conjugate(F x) { return times_imaginary(x, -1); }
template <class F> INLINE F squared(F x) { return x * x; }
INLINE f32 squared(c64 x) { return x.re * x.re + x.im * x.im; }
template <class F> INLINE f64 modulus(F x) { return fabs(x); }
INLINE f64 modulus(c64 x) { return hypot(f64(x.re), f64(x.im)); }
INLINE T phase_of(T x) {
    const f64 size = modulus(x);
    return size == 0 ? plus_real(T{}, 1) : map_parts(x, [&](auto part) { return part / size; });
}

template <class F> INLINE F warp_sum(F x) {
    return fold_lanes(x, 32, [](F a, F b) { return op_add(a, b); });
}

// A lane keeps to the same rows of every column, so a warp needs no barrier between its own steps.
template <class Visit> INLINE void each_row(int first, int end, Visit visit) {
#pragma unroll 4
    for (int row = first + (threadIdx.x - first) % 32; row < end; row += 32) visit(row);
}

template <class Visit> INLINE void each_by_warp(int first, int end, Visit visit) {
    for (int place = first + threadIdx.x / 32; place < end; place += blockDim.x / 32) visit(place);
}

INLINE f64 sum_of_squares(const T* x, int first, int end) {
    f64 sum = 0;
    each_row(first, end, [&](int row) { sum += squared(x[row]); });
    return warp_sum(sum);
}

struct Rotation {
    // One minus the cosine, which keeps small angles from changing lengths.
    REAL versine;
    T sine;

    // That which makes two columns orthogonal, from their squared lengths and their product.
    INLINE Rotation(f64 first, f64 second, T overlap) {
        const f64 cotangent = (second - first) / (2 * modulus(overlap));
        const f64 tangent = copysign(1.0, cotangent) / (fabs(cotangent) + sqrt(1 + cotangent * cotangent));
        const f64 cosine = 1 / sqrt(1 + tangent * tangent);
        versine = squared(tangent * cosine) / (1 + cosine),
        sine = scaled(phase_of(overlap), tangent * cosine);
    }

    INLINE void apply(T* x, T* y, int rows) const {
        each_row(0, rows, [&](int row) {
            const T a = x[row], b = y[row];
            x[row] = op_subtract(a, op_add(scaled(a, versine), op_multiply(conjugate(sine), b)));
            y[row] = op_add(b, op_subtract(op_multiply(sine, a), scaled(b, versine)));
        });
    }
};

// Meets each pair of columns once, in the order of a round-robin tournament. Returns whether any was turned.
INLINE bool sweep(T* a, T* rotations, int rows, int columns) {
    const int rounds = (columns - 1) | 1;
    bool turned = false;
    for (int round = 0; round < rounds; round++) {
        each_by_warp(columns % 2, (columns + 1) / 2, [&](int pair) {
            const I i = (round + pair) % rounds, j = pair == 0 ? rounds : (round + rounds - pair) % rounds;
            T *const x = a + i * rows, *const y = a + j * rows, overlap = {};
            REAL first = 0, second = 0;
            each_row(0, rows, [&](int row) {
                first += squared(x[row]), second += squared(y[row]);
                overlap = op_add(overlap, op_multiply(conjugate(x[row]), y[row]));
            });
            first = warp_sum(first), second = warp_sum(second), overlap = warp_sum(overlap);
            if (min(first, second) < NEGLIGIBLE) return;
            if (modulus(overlap) <= 4 * EPSILON * sqrt(f64(first) * second)) return;
            const Rotation rotation(first, second, overlap);
            rotation.apply(x, y, rows);
            if (rotations) rotation.apply(rotations + i * columns, rotations + j * columns, columns);
            turned = true;
        });
        __syncthreads();
    }
    return __syncthreads_or(turned);
}

// `U` is the `Q` of the orthogonal columns, which completes the basis where they run out.
INLINE void form_u(T* a, const int* order, int rank, int rows, T* u, int u_columns) {
    __shared__ REAL scales[MOST_COLUMNS];
    __shared__ T signs[MOST_COLUMNS];
    const auto column = [&](int place) { return a + I(order[place]) * rows; };
    const auto reflect = [&](int step, T* y) {
        const T* const normal = column(step);
        T overlap = {};
        each_row(step, rows,
                 [&](int row) { overlap = op_add(overlap, op_multiply(conjugate(normal[row]), y[row])); });
        overlap = scaled(warp_sum(overlap), scales[step]);
        each_row(step, rows,
                 [&](int row) { y[row] = op_subtract(y[row], op_multiply(overlap, normal[row])); });
    };
    for (int step = 0; step < rank; step++) {
        if (threadIdx.x < 32) {
            const f64 length = sqrt(sum_of_squares(column(step), step, rows));
            if (threadIdx.x == step % 32) {
                T& head = column(step)[step];
                scales[step] = 1 / (length * (length + modulus(head)));
                signs[step] = scaled(phase_of(head), -1);
                head = op_subtract(head, scaled(signs[step], length));
            }
        }
        __syncthreads();
        each_by_warp(step + 1, rank, [&](int later) { reflect(step, column(later)); });
        __syncthreads();
    }
    each_by_warp(0, u_columns, [&](int place) {
        T *const y = u + I(place) * rows, sign = place < rank ? signs[place] : plus_real(T{}, 1);
        each_row(0, rows, [&](int row) { y[row] = row == place ? sign : T{}; });
        for (int step = min(place, rank - 1); step >= 0; step--) reflect(step, y);
    });
}

extern "C" __global__ void __launch_bounds__(1024) jacobi(const Jacobi p) {
    __shared__ f64 squares[MOST_COLUMNS];
    __shared__ int order[MOST_COLUMNS];
    const int rows = p.rows, columns = p.columns;
    const i64 matrix = blockIdx.x, square = columns * columns;
    T *const a = p.a + matrix * rows * columns, *const rotations =
                                                    p.u ? p.rotations + matrix * square : nullptr;
    pdl_sync();
    for (int place = threadIdx.x; rotations && place < square; place += blockDim.x)
        rotations[place] = plus_real(T{}, place % (columns + 1) == 0);
    __syncthreads();
    int sweeps = 0;
    while (sweeps < MOST_SWEEPS && sweep(a, rotations, rows, columns)) sweeps++;
    if (threadIdx.x == 0) p.statuses[matrix] = sweeps == MOST_SWEEPS;

    each_by_warp(0, columns,
                 [&](int place) { squares[place] = sum_of_squares(a + I(place) * rows, 0, rows); });
    __syncthreads();
    for (int place = threadIdx.x; place < columns; place += blockDim.x) {
        int before = 0;
        for (int other = 0; other < columns; other++)
            before += other < place ? squares[other] >= squares[place] : squares[other] > squares[place];
        order[before] = place, p.values[matrix * columns + before] = sqrt(squares[place]);
    }
    if (!p.u) return;
    __syncthreads();
    for (int place = threadIdx.x; place < square; place += blockDim.x)
        p.v[matrix * square + place] = rotations[order[place / columns] * columns + place % columns];
    // Those near the limit may have been left out of the sweeps.
    int rank = 0;
    while (rank < columns && squares[order[rank]] > 2 * NEGLIGIBLE) rank++;
    form_u(a, order, rank, rows, p.u + matrix * rows * p.u_columns, p.u_columns);
}
