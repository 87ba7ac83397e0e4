// Grouped GEMM: many rows, each times one of a stack of quantized matrices, straight from the packed weights.
//
// `group_rows` sorts the products by their matrix, and cuts each group's rows into tiles. A block of
// `grouped_gemm` takes one tile against LINES lines. It gathers the rows into shared memory, and decodes the
// weights in registers as the left side of the tensor cores' products.

constexpr int ROWS = 128, LINES = 128, THREADS = 128;
// Rows are skipped in bands of this many.
constexpr int BAND = 16;
// A step takes four chunks, one for each lane of a quad, in pieces of eight terms. In shared memory a piece of each
// chunk comes before the next of any, and rows are padded, so that no two lanes of a load share a bank.
constexpr int PIECES = CHUNK / 8, PITCH = 4 * PIECES + 4;
// The terms that are paired among themselves.
constexpr int RUN = SPAN > 4 ? 2 * SPAN : 8;

struct Tile { int matrix, first, rows; };
// A product, and the matrix of `x` that it takes.
struct Member { int product, left; };

struct Arguments {
    Line weights;
    const T* x;
    T* out;
    Member* members;
    Tile* tiles;
    // Each product is `height` rows of `chunks` times `width` lines. There is room for `most_tiles`.
    i64 products, height, chunks, width, most_tiles;
    IndexPairs<INDEX, RANK> indices;
};

// Adds one for each `active` lane to the count of its matrix, and returns the lane's place in that. Sorted indices
// would have the whole warp contend for one count.
INLINE int count_in(int* counts, int matrix, bool active) {
    const int lane = threadIdx.x % 32, leader = __shfl_sync(WHOLE_WARP, matrix, 0);
    if (!__all_sync(WHOLE_WARP, active && matrix == leader)) return active ? atomicAdd(counts + matrix, 1) : 0;
    return __shfl_sync(WHOLE_WARP, lane == 0 ? atomicAdd(counts + matrix, 32) : 0, 0) + lane;
}

INLINE int sum_so_far(int x) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const int before = __shfl_up_sync(WHOLE_WARP, x, step);
        if (threadIdx.x % 32 >= step) x += before;
    }
    return x;
}

// A counting sort, by one block. The order within a group is left to chance, since no result depends on it.
extern "C" __global__ void __launch_bounds__(1024) group_rows(const Arguments p) {
    extern __shared__ int counts[];
    __shared__ int used_tiles;
    const int matrices = p.indices.sides[1].length, products = p.products, height = p.height;
    const auto each_product = [&](auto visit) {
        for (int first = threadIdx.x; first - int(threadIdx.x % 32) < products; first += 4 * blockDim.x) {
            I chosen[4][2];
#pragma unroll
            for (int n = 0; n < 4; n++) p.indices.choose(min(first + n * int(blockDim.x), products - 1), chosen[n]);
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const int product = first + n * blockDim.x, place = count_in(counts, chosen[n][1], product < products);
                if (product < products) visit(place, Member{product, int(chosen[n][0])});
            }
        }
        __syncthreads();
    };
    for (int matrix = threadIdx.x; matrix < matrices; matrix += blockDim.x) counts[matrix] = 0;
    pdl_sync();
    __syncthreads();
    each_product([](int, Member) {});
    if (threadIdx.x < 32) {
        int members = 0, tiles = 0;
        for (int matrix = threadIdx.x; matrix - int(threadIdx.x) < matrices; matrix += 32) {
            const int count = matrix < matrices ? counts[matrix] : 0, rows = count * height, own = (rows + ROWS - 1) / ROWS;
            const int start = members + sum_so_far(count) - count, first_tile = tiles + sum_so_far(own) - own;
            if (matrix < matrices) counts[matrix] = start;
            for (int tile = 0; tile < own; tile++) p.tiles[first_tile + tile] = {matrix, start * height + tile * ROWS, min(ROWS, rows - tile * ROWS)};
            members = __shfl_sync(WHOLE_WARP, start + count, 31), tiles = __shfl_sync(WHOLE_WARP, first_tile + own, 31);
        }
        if (threadIdx.x == 0) used_tiles = tiles;
    }
    __syncthreads();
    for (int tile = used_tiles + threadIdx.x; tile < p.most_tiles; tile += blockDim.x) p.tiles[tile] = {};
    each_product([&](int place, Member member) { p.members[place] = member; });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) grouped_gemm(const Arguments p) {
    extern __shared__ uint4 stages[];
    __shared__ const T* sources[ROWS];
    __shared__ T* targets[ROWS];
    const int near = threadIdx.x % 4, far = threadIdx.x % 32 / 4, warp = threadIdx.x / 32;
    const int chunks = p.chunks, width = p.width, height = p.height, across = (width + LINES - 1) / LINES;
    const int left = blockIdx.x % across * LINES;
    pdl_sync();
    const Tile tile = p.tiles[blockIdx.x / across];
    if (tile.rows == 0) return;

    Line lines[4];
#pragma unroll
    for (int line = 0; line < 4; line++) {
        lines[line] = p.weights.advanced((i64(tile.matrix) * width + min(left + 32 * warp + 8 * line + far, width - 1)) * chunks);
    }
    Chunk next[4];
    const auto load_weights = [&](int base) {
#pragma unroll
        for (int line = 0; line < 4; line++) {
            next[line] = {};
            if (base + near < chunks) next[line].load(lines[line], base + near);
        }
    };
    load_weights(0);

    const int own = tile.first + min(int(threadIdx.x), tile.rows - 1);
    const Member member = p.members[own / height];
    sources[threadIdx.x] = p.x + (i64(member.left) * height + own % height) * chunks * CHUNK;
    targets[threadIdx.x] = p.out + (i64(member.product) * height + own % height) * width + left;
    __syncthreads();
    const auto gather_rows = [&](int base) {
        const int slot = threadIdx.x % (4 * PIECES), chunk = base + slot % 4;
        const int term = min(chunk, chunks - 1) * CHUNK + slot / 4 * 8, bytes = chunk < chunks ? 16 : 0;
        uint4* to = stages + base / 4 % 2 * ROWS * PITCH + slot;
#pragma unroll 4
        for (int row = threadIdx.x / (4 * PIECES); row < tile.rows; row += THREADS / (4 * PIECES)) {
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to + row * PITCH)), "l"(sources[row] + term), "r"(bytes) : "memory");
        }
    };
    gather_rows(0);

    // Rows beyond the tile's are whatever shared memory holds. They meet no others, and are not stored.
    f32 sums[ROWS / 8][2][4] = {};
    for (int base = 0; base < chunks; base += 4) {
        const Chunk now[4] = {next[0], next[1], next[2], next[3]};
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (base + 4 < chunks) gather_rows(base + 4), load_weights(base + 4);
        const uint4* staged = stages + base / 4 % 2 * ROWS * PITCH + far * PITCH + near;
#pragma unroll
        for (int run = 0; run < CHUNK / RUN; run++) {
            u32 weights[RUN / 4][2][4];
#pragma unroll
            for (int at = 0; at < 2 * RUN; at++) {
                weights[at / 8][at / 4 % 2][at % 4] = now[at / 4 % 2 * 2 + at % 2].values(run * RUN / 2 + at / 8 * 2 + at / 2 % 2);
            }
#pragma unroll
            for (int band = 0; band < ROWS / BAND; band++) {
                if (band * BAND >= tile.rows) break;
                u32 terms[BAND / 8][RUN / 2];
#pragma unroll
                for (int at = 0; at < BAND / 8 * RUN / 8; at++) {
                    const int octet = at % (BAND / 8), piece = at / (BAND / 8);
                    const uint4 four = staged[(band * BAND + 8 * octet) * PITCH + 4 * (run * RUN / 8 + piece)];
                    memcpy(terms[octet] + 4 * piece, &four, sizeof four);
                }
#pragma unroll
                for (int step = 0; step < RUN / 4; step++) {
#pragma unroll
                    for (int at = 0; at < BAND / 4; at++) {
                        const int octet = at / 2, half = at % 2;
                        multiply_add(sums[band * BAND / 8 + octet][half], weights[step][half], matching(terms[octet], 2 * step), matching(terms[octet], 2 * step + 1));
                    }
                }
            }
        }
    }

    // Through shared memory, so that a row is stored in one piece.
    __syncthreads();
    T (*results)[LINES + 8] = (T (*)[LINES + 8])stages;
#pragma unroll
    for (int at = 0; at < ROWS; at++) {
        const int row = at / 8 * 8 + 2 * near + at % 2, line = 32 * warp + at / 2 % 4 * 8 + far;
        if (at / BAND * BAND < tile.rows) results[row][line] = encode<T>(sums[at / 8][at / 4 % 2][at % 4]);
    }
    __syncthreads();
    const int columns = min(LINES, width - left);
    if (width % 8 == 0 && u64(p.out) % 16 == 0) {
        const int column = threadIdx.x % (LINES / 8) * 8;
        for (int row = threadIdx.x / (LINES / 8); row < tile.rows && column < columns; row += THREADS / (LINES / 8)) {
            *(uint4*)(targets[row] + column) = *(const uint4*)&results[row][column];
        }
    } else if (threadIdx.x < columns) {
        for (int row = 0; row < tile.rows; row++) targets[row][threadIdx.x] = results[row][threadIdx.x];
    }
}
