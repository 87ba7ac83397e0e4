// Products of strided matrices. Those of a batch lie along a walk of BATCH_RANK axes; or pairs of indices of
// type INDEX, along RANK axes, choose them; or with SEGMENTS each has its own range of terms.

struct Matrix {
    const T* data;
    i64 row_step, column_step;
};

struct Arguments {
    Result result;
    Matrix sides[2];
    // The rows that may share a block, for the kernels that build on this file.
    i64 stack;
#if defined(INDEX)
    struct {
        IndexPairs<INDEX, RANK> indices;
        i64 matrix_steps[2];
    } gathered;
#elif defined(SEGMENTS)
    struct {
        const u32* bounds;
        Report report;
    } segments;
#else
    Walk<BATCH_RANK, 2> batches;
#endif
};

struct Factors {
    const Arguments& p;
    I starts[2] = {}, first = 0, end;
    bool left_along_terms, right_along_terms;

    INLINE Factors(const Arguments& p, I batch)
        : p(p),
          end(p.result.k),
          left_along_terms(p.sides[0].column_step == 1),
          right_along_terms(p.sides[1].row_step == 1) {
#if defined(INDEX)
        p.gathered.indices.choose(batch, starts);
        starts[0] *= I(p.gathered.matrix_steps[0]), starts[1] *= I(p.gathered.matrix_steps[1]);
#elif defined(SEGMENTS)
        const u32 from = p.segments.bounds[2 * batch], to = p.segments.bounds[2 * batch + 1];
        if (to > p.result.k) p.segments.report.fail(to, p.result.k);
        const bool any = from < to && to <= p.result.k;
        first = any ? from : 0;
        end = any ? to : 0;
#else
        p.batches.advance(batch, starts);
#endif
    }

    INLINE const T* at(int side, I row, I column) const {
        return p.sides[side].data
               + (starts[side] + row * I(p.sides[side].row_step) + column * I(p.sides[side].column_step));
    }
    INLINE V left(I row, I term) const { return decode(*at(0, row, term)); }
    INLINE V right(I term, I column) const { return decode(*at(1, term, column)); }
};

#if !defined(WIDTH) && !defined(TENSOR) && !defined(PACK)
extern "C" __global__ void __launch_bounds__(256) multiply(const Arguments p) {
    pdl_sync();
    multiply_tiles<Factors>(p);
}
#elif defined(WIDTH)
// For few rows. Where the right matrix is contiguous along the terms a warp takes one result, WIDTH
// terms at a load; otherwise a block takes 32 neighbouring results, and each warp an eighth of their terms.
extern "C" __global__ void __launch_bounds__(256) multiply(const Arguments p) {
    __shared__ V totals[8][32];
    const bool along = p.sides[1].row_step == 1;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, columns = along ? 8 : 32;
    const I m = p.result.m, n = p.result.n, across = (n + columns - 1) / columns;
    const I row = blockIdx.x % m, batch = blockIdx.x / m / across;
    const I column = blockIdx.x / m % across * columns + (along ? warp : lane);
    pdl_sync();
    const Factors factors(p, batch);
    V total = V();
#pragma unroll 4
    for (I term = (along ? lane : warp) * WIDTH; term < factors.end; term += (along ? 32 : 8) * WIDTH) {
        const auto a = load_pack<WIDTH>(factors.at(0, row, term));
        const auto b = load_pack<WIDTH>(factors.at(1, term, min(column, n - 1)));
#pragma unroll
        for (int k = 0; k < WIDTH; k++) total = multiply_add(decode(a.items[k]), decode(b.items[k]), total);
    }
    if (along) {
        total = fold_lanes(total, 32, [](V a, V b) { return op_add(a, b); });
    } else {
        totals[warp][lane] = total;
        __syncthreads();
        for (int other = 1; other < 8; other++) total = op_add(total, totals[other][lane]);
    }
    if ((along ? lane : warp) == 0 && column < n)
        p.result.out[(batch * m + row) * n + column] = encode<T>(total);
}
#endif
