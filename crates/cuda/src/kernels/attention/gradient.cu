// Attention's backward pass with `mma`. A block takes ROWS queries and passes over KEYS at a time, or it
// takes ROWS keys and passes over STEP queries at a time.

extern __shared__ uint4 memory[];

extern "C" __global__ void __launch_bounds__(THREADS) dq_pass(const Backward b) {
    // Rows that move to registers pass through the room of the tiles.
    const Tile keys = (Tile)memory, values = keys + KEYS, held = RESIDENT ? values + KEYS : keys;
    const Arguments& p = b.forward;
    const Band<ROWS> band(p);
    const int batch = band.batch, head = band.head, group = band.group, end = band.end;
    pdl_sync();

    fetch<ROWS, DEPTH>(held, p.q.at(batch, head, band.top), p.q.strides[2], band.count);
    fetch<ROWS, WIDTH>(held + ROWS, b.cotangent.at(batch, head, band.top), b.cotangent.strides[2],
                       band.count);
    QueryPass<ROWS> pass(b, band);
    round_factors<ROWS, DEPTH>(held), await_factors<ROWS, WIDTH>(held + ROWS);
    Held<DEPTH> query(held);
    Held<WIDTH> cotangent(held + ROWS);
    __syncthreads();

    const auto fetch_values = [&](int first) {
        if (first < end) fetch<KEYS, WIDTH>(values, p.v.at(batch, group, first), p.v.strides[2], end - first);
    };
    fetch_values(band.start);
    f32 sums[DEPTH / 8][4] = {};
    for (int first = band.start; first < end; first += KEYS) {
        await_factors<KEYS, WIDTH>(values);
        fetch<KEYS, DEPTH>(keys, p.k.at(batch, group, first), p.k.strides[2], end - first);
        f32 pulls[KEYS / 8][4] = {}, scores[KEYS / 8][4] = {};
        cotangent.dot_lines(pulls, values);
        await_factors<KEYS, DEPTH>(keys);
        fetch_values(first + KEYS);
        query.dot_lines(scores, keys);
        pass.pull(scores, pulls, first);
        pass.softmax.shrink(sums);
        add_lines(sums, scores, keys);
    }
    pass.finish(sums);
}

template <bool OF_KEYS, bool OF_VALUES> INLINE void pass_keys(const Backward& b, Row* rows) {
    const Tile queries = (Tile)memory, cotangents = queries + 2 * STEP,
               held = RESIDENT ? cotangents + 2 * STEP : queries;
    const Arguments& p = b.forward;
    const KeyPass<ROWS, STEP> pass(b);
    const int batch = pass.batch, end = pass.end;
    pdl_sync();

    fetch<ROWS, DEPTH>(held, p.k.at(batch, pass.group, pass.top), p.k.strides[2], pass.count);
    fetch<ROWS, WIDTH>(held + ROWS, p.v.at(batch, pass.group, pass.top), p.v.strides[2], pass.count);
    round_factors<ROWS, DEPTH>(held), await_factors<ROWS, WIDTH>(held + ROWS);
    Held<DEPTH> key(held);
    Held<WIDTH> value(held + ROWS);
    __syncthreads();

    const auto fetch_step = [&](int step, auto at) {
        if (step >= pass.steps()) return;
        const int place = step % 2 * STEP, line = threadIdx.x, count = end - at.first;
        fetch<STEP, DEPTH>(queries + place, p.q.at(batch, at.head, at.first), p.q.strides[2], count);
        fetch<STEP, WIDTH>(cotangents + place, b.cotangent.at(batch, at.head, at.first),
                           b.cotangent.strides[2], count);
        const Row* const row = b.rows_of(batch, at.head) + at.first + min(line, count - 1);
        if (line < STEP) start_copy<16>(rows + place + line, row, 16);
    };
    f32 of_keys[DEPTH / 8][4] = {}, of_values[WIDTH / 8][4] = {};
    auto at = pass.begin();
    fetch_step(0, at);
    for (int step = 0; step < pass.steps(); step++, at = pass.after(at)) {
        const int place = step % 2 * STEP;
        round_factors<STEP, DEPTH>(queries + place), await_factors<STEP, WIDTH>(cotangents + place);
        fetch_step(step + 1, pass.after(at));
        f32 weights[STEP / 8][4] = {}, pulls[STEP / 8][4] = {};
        key.dot_lines(weights, queries + place);
        if (OF_KEYS) value.dot_lines(pulls, cotangents + place);
        pass.pull(weights, pulls, rows + place, at);
        if (OF_VALUES) add_lines(of_values, weights, cotangents + place);
        if (OF_KEYS) add_lines(of_keys, pulls, queries + place);
    }
    if (OF_KEYS) pass.template store<DEPTH>(b.of_k, of_keys, p.scale());
    if (OF_VALUES) pass.template store<WIDTH>(b.of_v, of_values, 1);
}

// Where registers cannot hold both sums, the keys' and the values' have blocks APART.
extern "C" __global__ void __launch_bounds__(THREADS) dkdv_pass(const Backward b) {
    __shared__ Row rows[2 * STEP];
    if constexpr (!APART) pass_keys<true, true>(b, rows);
    else if (blockIdx.y == 0) pass_keys<true, false>(b, rows);
    else pass_keys<false, true>(b, rows);
}
