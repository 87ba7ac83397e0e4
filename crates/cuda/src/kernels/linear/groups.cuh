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
    const auto each_product = [&](auto visit) {
        for (int first = threadIdx.x; first < products; first += 8 * blockDim.x) {
            I chosen[8][2];
#pragma unroll
            for (int n = 0; n < 8; n++)
                p.indices.choose(min(first + n * int(blockDim.x), products - 1), chosen[n]);
#pragma unroll
            for (int n = 0; n < 8; n++) {
                if (const int product = first + n * blockDim.x; product < products) visit(product, chosen[n]);
            }
        }
    };
    if (threadIdx.x == 0) before = own = placed = 0;
    pdl_sync();
    __syncthreads();
    int lower = 0, equal = 0;
    each_product(
        [&](int, const I(&chosen)[2]) { lower += chosen[1] < matrix, equal += chosen[1] == matrix; });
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
    if (equal == 0) return;
    each_product([&](int product, const I(&chosen)[2]) {
        if (chosen[1] != matrix) return;
        for (int row = 0, place = atomicAdd(&placed, height); row < height; row++, place++) {
            p.members[i64(first + place / each) * ROWS + place % each] = {int(chosen[0]) * height + row,
                                                                          product * height + row};
        }
    });
}
