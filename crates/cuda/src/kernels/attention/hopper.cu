// Flash attention on Hopper. Consumer warpgroups take 64 queries each, and multiply straight from shared
// memory, which TMA fills for a producer. Two of them take turns: one weighs its scores while the other has
// the tensor cores.

// With more than 128 features, registers and shared memory have room for only half as many keys.
constexpr int QUERIES = 64 * CONSUMERS, TILE = DEPTH > 128 || WIDTH > 128 ? 64 : 128, STAGES = 2;
constexpr int PANEL = TILE * 128, QUERY_PANEL = QUERIES * 128;

struct WithMaps {
    TensorMap q, k, v;
    Arguments p;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    attend_hopper(const __grid_constant__ WithMaps all) {
    extern __shared__ uint4 memory[];
    __shared__ u64 barriers[4 * STAGES + 1];
    const Arguments& p = all.p;
    const u32 queries = (shared_address(memory) + 1023) & ~1023;
    const auto keys = [&](int tile) { return queries + KEY_PANELS * (QUERY_PANEL + tile % STAGES * PANEL); };
    const auto values = [&](int tile) {
        return keys(0) + (STAGES * KEY_PANELS + tile % STAGES * VALUE_PANELS) * PANEL;
    };
    enum Signal { KEYS_HERE, VALUES_HERE, KEYS_USED, VALUES_USED, QUERIES_HERE };
    const auto signal = [&](Signal kind, int tile) {
        return Barrier{shared_address(barriers + kind * STAGES + tile % STAGES)};
    };
    if (threadIdx.x <= 4 * STAGES) {
        Barrier{shared_address(barriers + threadIdx.x)}.expect(threadIdx.x / STAGES / 2 == 1 ? CONSUMERS : 1);
    }
    __syncthreads();
    Band<QUERIES> band(p);
    pdl_sync();
    band.narrow(p);
    const int tiles = max(0, band.end - band.start + TILE - 1) / TILE, group = warpgroup();

    if (group == CONSUMERS) {
        give_registers();
        if (threadIdx.x == 128 * CONSUMERS && tiles > 0) {
            signal(QUERIES_HERE, 0)
                .fetch<KEY_PANELS, QUERIES>(queries, all.q, band.batch, band.head, band.top);
            // Keys run a tile ahead of values, as they are used.
            for (int tile = 0; tile <= tiles; tile++) {
                if (tile < tiles) {
                    signal(KEYS_USED, tile).wait(tile / STAGES - 1);
                    signal(KEYS_HERE, tile)
                        .fetch<KEY_PANELS, TILE>(keys(tile), all.k, band.batch, band.group,
                                                 band.start + tile * TILE);
                }
                if (const int last = tile - 1; last >= 0) {
                    signal(VALUES_USED, last).wait(last / STAGES - 1);
                    signal(VALUES_HERE, last)
                        .fetch<VALUE_PANELS, TILE>(values(last), all.v, band.batch, band.group,
                                                   band.start + last * TILE);
                }
            }
        }
    } else {
        take_registers();
        const auto await_turn = [&] {
            if (CONSUMERS > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
        };
        const auto pass_turn = [&] {
            if (CONSUMERS > 1)
                asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group + 1) % CONSUMERS) : "memory");
        };
        const auto release = [&](Signal kind, int tile) {
            if (threadIdx.x % 128 == 0) signal(kind, tile).arrive();
        };
        const u32 own_queries = queries + group * QUERY_PANEL / CONSUMERS;
        Softmax softmax = band.softmax();
        f32 sums[8 * VALUE_PANELS][4] = {}, scores[TILE / 8][4] = {};
        u32 weights[TILE / 16][4];
        const auto weigh = [&](int tile) {
            const int first = band.start + tile * TILE;
            pin(scores);
            release(KEYS_USED, tile);
            softmax.score(p, scores, first, band.end, band.is_edge(first, TILE));
            softmax.weigh(p, scores);
        };
        if (tiles > 0) {
            if (group == CONSUMERS - 1 && tiles > 1) pass_turn();
            signal(QUERIES_HERE, 0).wait(0);
            signal(KEYS_HERE, 0).wait(0);
            start_dots<DEPTH, QUERIES>(scores, own_queries, keys(0));
            await_products<0>();
            weigh(0);
            as_left_sides(weights, scores);
            for (int tile = 1; tile < tiles; tile++) {
                signal(KEYS_HERE, tile).wait(tile / STAGES);
                await_turn();
                start_dots<DEPTH, QUERIES>(scores, own_queries, keys(tile));
                signal(VALUES_HERE, tile - 1).wait((tile - 1) / STAGES);
                start_sums(sums, weights, values(tile - 1));
                if (group < CONSUMERS - 1 || tile + 1 < tiles) pass_turn();
                await_products<1>();
                weigh(tile);
                await_products<0>();
                pin(sums);
                release(VALUES_USED, tile - 1);
                softmax.shrink(sums);
                as_left_sides(weights, scores);
            }
            signal(VALUES_HERE, tiles - 1).wait((tiles - 1) / STAGES);
            start_sums(sums, weights, values(tiles - 1));
            await_products<0>();
            pin(sums);
        }
        band.finish(p, softmax, sums);
    }
}
