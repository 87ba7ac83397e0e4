// For linear.wgsl: every workgroup computes its rows for itself, into workgroup memory, which spares a
// dispatch and a barrier. Generated code defines `make_row`, which writes the other outputs too if told to.

// A gap after every eight vectors spreads the chunks of neighbouring lanes over the banks.
var<workgroup> staged: array<vec4f, STAGED / 32 * 9>;

fn staged_at(row: i32, term: i32) -> i32 {
    let quad = (row * p.k + term) >> 2u;
    return quad + (quad >> 3u);
}

fn prologue(thread: i32, first_row: i32, stores: bool) {
    for (var row = 0; row < ROWS; row++) {
        make_row(thread, min(first_row + row, p.m - 1), row, stores & (first_row + row < p.m));
    }
    workgroupBarrier();
}

fn features(first_row: i32, row: i32, term: i32) -> array<vec4f, QUADS> {
    var x: array<vec4f, QUADS>;
    unroll quad < QUADS { x[quad] = staged[staged_at(row, term) + quad]; }
    return x;
}
