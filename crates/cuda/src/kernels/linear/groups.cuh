// Grouped GEMM: many rows, each times one of a stack of matrices, straight from the weights as they are
// stored.
//
// `group_rows` sorts the rows by their matrix into tiles of up to ROWS. A block of `grouped_gemm` takes one
// tile against LINES lines, and gathers its rows as it loads them.

struct Tile {
    int matrix, rows;
};
// A row of `x`, and that of the result.
struct Member {
    int source, target;
};

struct Arguments {
    Line weights;
    const T* x;
    T* out;
    // ROWS for each tile.
    Member* members;
    Tile* tiles;
    // Each product is `height` rows of `depth` terms, times `width` lines.
    i64 products, height, depth, width;
    // The chunks from one matrix of the stack to the next.
    i64 matrix_step;
    IndexPairs<INDEX, RANK> indices;
};

// A block takes one matrix. Its tiles come after one for each ROWS of the matrices before, and one more for
// each of those, so no block needs another's count. The order of its rows is left to chance, since no result
// depends on it.
extern "C" __global__ void __launch_bounds__(1024) group_rows(const Arguments p) {
    __shared__ int before, own, placed;
    const int matrix = blockIdx.x, products = p.products, height = p.height;
    if (threadIdx.x == 0) before = own = placed = 0;
    pdl_sync();
    __syncthreads();
    int lower = 0, equal = 0;
    // Which of the thread's first 64 products are the block's.
    u64 found = 0;
    for (int turn = 0; turn * blockDim.x < products; turn += 8) {
        INDEX indices[8];
#pragma unroll
        for (int n = 0; n < 8; n++)
            indices[n] = p.indices.load(min((turn + n) * blockDim.x + threadIdx.x, products - 1), 1);
#pragma unroll
        for (int n = 0; n < 8; n++) {
            if ((turn + n) * blockDim.x + threadIdx.x >= products) break;
            const int chosen = p.indices.matrix(indices[n], 1);
            lower += chosen < matrix, equal += chosen == matrix;
            if (chosen == matrix && turn < 64) found |= 1ull << (turn + n);
        }
    }
    const auto add = [](int a, int b) { return a + b; };
    lower = fold_lanes(lower, 32, add), equal = fold_lanes(equal, 32, add);
    if (threadIdx.x % 32 == 0) atomicAdd(&before, lower * height), atomicAdd(&own, equal * height);
    __syncthreads();

    // Tiles are about equally full, in the steps by which the tensor cores can skip rows.
    const int rows = own, needed = max(1, (rows + ROWS - 1) / ROWS);
    const int each = min(ROWS, ((rows + needed - 1) / needed + 31) / 32 * 32);
    const int first = before / ROWS + matrix, end = (before + rows) / ROWS + matrix + 1;
    for (int tile = threadIdx.x; first + tile < end; tile += blockDim.x) {
        p.tiles[first + tile] = {matrix, max(0, min(each, rows - tile * each))};
    }
    const auto enter = [&](int product) {
        const int source = p.indices.matrix(p.indices.load(product, 0), 0) * height;
        for (int row = 0, place = atomicAdd(&placed, height); row < height; row++, place++)
            p.members[i64(first + place / each) * ROWS + place % each] = {source + row,
                                                                          product * height + row};
    };
    for (; found; found &= found - 1) enter((__ffsll(found) - 1) * blockDim.x + threadIdx.x);
    for (int product = 64 * blockDim.x + threadIdx.x; equal > 0 && product < products;
         product += blockDim.x) {
        if (p.indices.matrix(p.indices.load(product, 1), 1) == matrix) enter(product);
    }
}
