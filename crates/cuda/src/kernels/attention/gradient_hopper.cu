// Attention's backward pass on Hopper. Consumer warpgroups hold 64 queries or keys each, and a producer
// streams tiles of the other side past them. They do not wait for each other, so one has the tensor cores
// while another weighs.

constexpr int TILE = 64, HELD = CONSUMERS * TILE, STAGES = BLOCKS > 2 ? 3 : 4;
// A *pair* is a tile of queries or keys, and one of the cotangents or values that go with them.
constexpr int SECOND = KEY_PANELS * TILE * 128, PAIR = SECOND + VALUE_PANELS * TILE * 128;

struct WithMaps {
    TensorMap q, k, v, cotangent;
    Backward b;
};

// Shared memory: the pairs that are held, a ring of those that pass, and the `Row`s of those.
struct Ring {
    u32 pairs, barriers;

    // A stage is complete after so many `copies`.
    INLINE Ring(int copies) {
        extern __shared__ __align__(1024) u8 memory[];
        __shared__ u64 words[2 * STAGES + 1];
        pairs = shared_address(memory), barriers = shared_address(words);
        if (threadIdx.x < STAGES) here(threadIdx.x).expect(copies), used(threadIdx.x).expect(HELD / 16);
        if (threadIdx.x == 0) held_here().expect(2 * CONSUMERS);
        __syncthreads();
    }

    INLINE Barrier here(u32 step) const { return {barriers + step % STAGES * 8}; }
    INLINE Barrier used(u32 step) const { return {barriers + (STAGES + step % STAGES) * 8}; }
    INLINE Barrier held_here() const { return {barriers + 2 * STAGES * 8}; }
    INLINE u32 held(int group) const { return pairs + group * PAIR; }
    INLINE u32 passing(u32 step) const { return held(CONSUMERS + step % STAGES); }
    INLINE u32 rows(u32 step) const { return held(CONSUMERS + STAGES) + step % STAGES * TILE * sizeof(Row); }

    INLINE static void fetch(Barrier barrier, u32 pair, const TensorMap& first, const TensorMap& second,
                             int batch, int head, int line) {
        barrier.fetch<KEY_PANELS, TILE>(pair, first, batch, head, line);
        barrier.fetch<VALUE_PANELS, TILE>(pair + SECOND, second, batch, head, line);
    }

    INLINE void hold(const TensorMap& first, const TensorMap& second, int batch, int head, int line) const {
        for (int group = 0; group < CONSUMERS; group++)
            fetch(held_here(), held(group), first, second, batch, head, line + group * TILE);
    }

    INLINE void pass(int step, const TensorMap& first, const TensorMap& second, int batch, int head,
                     int line) const {
        used(step).wait(step / STAGES - 1);
        fetch(here(step), passing(step), first, second, batch, head, line);
    }

    // The scores of a group's pair against that of a step, and the pulls on their weights.
    INLINE void multiply(f32 (&scores)[TILE / 8][4], f32 (&pulls)[TILE / 8][4], int group, int step) const {
        start_dots<DEPTH, TILE>(scores, held(group), passing(step));
        start_dots<WIDTH, TILE>(pulls, held(group) + SECOND, passing(step) + SECOND);
        await_products<0>();
        pin(scores), pin(pulls);
    }

    INLINE void release(int step) const {
        __syncwarp();
        if (threadIdx.x % 32 == 0) used(step).arrive();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) dq_pass(const __grid_constant__ WithMaps all) {
    const Arguments& p = all.b.forward;
    const Ring ring(2);
    const Band<HELD> band(p);
    const int steps = max(0, band.end - band.start + TILE - 1) / TILE, group = warpgroup();
    pdl_sync();
    if (group == CONSUMERS) {
        give_registers();
        if (threadIdx.x > 128 * CONSUMERS || steps == 0) return;
        ring.hold(all.q, all.cotangent, band.batch, band.head, band.top);
        for (int step = 0; step < steps; step++)
            ring.pass(step, all.k, all.v, band.batch, band.group, band.start + step * TILE);
    } else {
        take_registers();
        QueryPass<HELD> pass(all.b, band);
        const int start = p.first_key(band.top + group * TILE),
                  end = p.end_key(band.top + group * TILE + TILE - 1);
        f32 sums[8 * KEY_PANELS][4] = {};
        if (steps > 0) ring.held_here().wait(0);
        for (int step = 0, first = band.start; step < steps; ring.release(step++), first += TILE) {
            ring.here(step).wait(step / STAGES);
            if (first >= end || first + TILE <= start) continue;
            f32 scores[TILE / 8][4], pulls[TILE / 8][4];
            ring.multiply(scores, pulls, group, step);
            pass.pull(scores, pulls, first);
            pass.softmax.shrink(sums);
            u32 pulled[TILE / 16][4];
            as_left_sides(pulled, scores);
            start_sums(sums, pulled, ring.passing(step));
            await_products<0>();
            pin(sums);
        }
        pass.finish(sums);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    dkdv_pass(const __grid_constant__ WithMaps all) {
    const Ring ring(3);
    const KeyPass<HELD, TILE> pass(all.b);
    const int steps = pass.steps(), group = warpgroup();
    auto at = pass.begin();
    pdl_sync();
    if (group == CONSUMERS) {
        give_registers();
        if (threadIdx.x > 128 * CONSUMERS || steps == 0) return;
        ring.hold(all.k, all.v, pass.batch, pass.group, pass.top);
        for (int step = 0; step < steps; step++, at = pass.after(at)) {
            ring.pass(step, all.q, all.cotangent, pass.batch, at.head, at.first);
            const int count = min(TILE, pass.end - at.first);
            ring.here(step).fetch(ring.rows(step), all.b.rows_of(pass.batch, at.head) + at.first,
                                  count * sizeof(Row));
        }
    } else {
        take_registers();
        const int start = pass.first_query(pass.top + group * TILE),
                  end = pass.end_query(pass.top + group * TILE + TILE - 1);
        f32 of_keys[8 * KEY_PANELS][4] = {}, of_values[8 * VALUE_PANELS][4] = {};
        if (steps > 0) ring.held_here().wait(0);
        for (int step = 0; step < steps; ring.release(step++), at = pass.after(at)) {
            ring.here(step).wait(step / STAGES);
            if (at.first >= end || at.first + TILE <= start) continue;
            f32 weights[TILE / 8][4], pulls[TILE / 8][4];
            ring.multiply(weights, pulls, group, step);
            pass.pull(weights, pulls, (const Row*)__cvta_shared_to_generic(ring.rows(step)), at);
            u32 weighed[TILE / 16][4], pulled[TILE / 16][4];
            as_left_sides(weighed, weights), as_left_sides(pulled, pulls);
            start_sums(of_values, weighed, ring.passing(step) + SECOND);
            start_sums(of_keys, pulled, ring.passing(step));
            await_products<0>();
            pin(of_keys), pin(of_values);
        }
        pass.store<DEPTH>(pass.b.of_k, of_keys, pass.b.forward.scale());
        pass.store<WIDTH>(pass.b.of_v, of_values, 1);
    }
}
