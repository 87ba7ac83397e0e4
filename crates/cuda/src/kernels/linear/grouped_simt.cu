// Grouped GEMM without tensor cores, for `float32` and for older GPUs. Each step decodes its weights into
// shared memory, and a thread sums eight lines for an eighth of the rows.

constexpr int THREADS = 128, LINES = 128, STEP = 32, OWN_ROWS = ROWS / 8;
// What a thread fetches for each step.
constexpr int CHUNKS = STEP / CHUNK, TERMS = ROWS * STEP / THREADS;
typedef Pack<f32, 4> Four;

extern "C" __global__ void __launch_bounds__(THREADS) grouped_gemm(const Arguments p) {
    __shared__ Member members[ROWS];
    __shared__ __align__(16) f32 rows[ROWS][STEP + 4], weights[STEP][LINES + 4];
    const int depth = p.depth, width = p.width, across = (width + LINES - 1) / LINES;
    const int number = blockIdx.x / across, left = blockIdx.x % across * LINES;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    pdl_sync();
    const Tile tile = p.tiles[number];
    if (tile.rows == 0) return;
    if (threadIdx.x < tile.rows) members[threadIdx.x] = p.members[i64(number) * ROWS + threadIdx.x];
    __syncthreads();
    const Line matrix = p.weights.advanced(tile.matrix * p.matrix_step);

    // Where a thread's chunk starts in a step.
    const auto term_of = [&](int n) { return ACROSS ? lane : n * CHUNK; };
    const auto line_of = [&](int n) { return ACROSS ? warp * 32 + n * CHUNK : int(threadIdx.x); };
    Chunk chunks[CHUNKS];
    f32 terms[TERMS];
    const auto fetch = [&](int first) {
#pragma unroll
        for (int n = 0; n < CHUNKS; n++) {
            const int term = first + term_of(n), line = left + line_of(n);
            const Line from =
                matrix.advanced(ACROSS ? i64(term) * (width / CHUNK) : i64(line) * (depth / CHUNK));
            chunks[n] = {};
            if (term < depth && line < width) chunks[n].load(from, (ACROSS ? line : term) / CHUNK);
        }
#pragma unroll
        for (int n = 0; n < TERMS; n++) {
            const int row = warp + 4 * n, term = first + lane;
            terms[n] =
                row < tile.rows && term < depth ? decode(p.x[i64(members[row].source) * depth + term]) : 0;
        }
    };

    const int top = threadIdx.x / 16 * OWN_ROWS, side = threadIdx.x % 16 * 4;
    f32 sums[OWN_ROWS][8] = {};
    fetch(0);
    for (int first = 0; first < depth; first += STEP) {
#pragma unroll
        for (int at = 0; at < STEP; at += 4) {
            const int n = at / CHUNK, place = at % CHUNK;
            Four four;
#pragma unroll
            for (int i = 0; i < 4; i++) four.items[i] = chunks[n].value(place + i);
            if (ACROSS) store_pack(&weights[term_of(n)][line_of(n) + place], four);
#pragma unroll
            for (int i = 0; i < 4 && !ACROSS; i++) weights[at + i][line_of(n)] = four.items[i];
        }
#pragma unroll
        for (int n = 0; n < TERMS; n++) rows[warp + 4 * n][lane] = terms[n];
        __syncthreads();
        fetch(first + STEP);
#pragma unroll 2
        for (int term = 0; term < STEP && top < tile.rows; term += 4) {
            Four x[OWN_ROWS];
#pragma unroll
            for (int row = 0; row < OWN_ROWS; row++) x[row] = load_pack<4>(&rows[top + row][term]);
#pragma unroll
            for (int at = 0; at < 8; at++) {
                const Four w = load_pack<4>(&weights[term + at / 2][side + at % 2 * 64]);
#pragma unroll
                for (int n = 0; n < 4 * OWN_ROWS; n++) {
                    f32& sum = sums[n / 4][at % 2 * 4 + n % 4];
                    sum = fmaf(x[n / 4].items[at / 2], w.items[n % 4], sum);
                }
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int n = 0; n < 8 * OWN_ROWS; n++) {
        const int row = top + n / 8, line = left + side + n / 4 % 2 * 64 + n % 4;
        if (row < tile.rows && line < width)
            p.out[i64(members[row].target) * width + line] = encode<T>(sums[n / 8][n % 8]);
    }
}
