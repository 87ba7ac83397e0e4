// A batch of products `[p.m, k] x [k, p.n]`, 64 by 64 results to a workgroup and 4 by 4 to a thread.
// The shader that follows says what is multiplied: `select_batch`, which gives the range of `k`,
// `left`, `right`, and which way each of those runs in memory.

var<workgroup> left_tile: array<array<T, 65>, 16>;
var<workgroup> right_tile: array<array<T, 65>, 16>;

// The term and the line of the tile that a thread fetches, with neighbours close in memory.
fn fetched(place: i32, along_terms: i32) -> vec2i {
    return select(vec2i(place / 64, place % 64), vec2i(place % 16, place / 16), along_terms != 0);
}

fn put(batch: i32, row: i32, column: i32, values: vec4<T>) {
    for (var j = 0; j < 4; j++) {
        if (row < p.m) & (column + 16 * j < p.n) {
            store0(batch * p.batch_step + row * p.row_step + column + 16 * j, values[j]);
        }
    }
}

fn run(thread: i32, group: i32, part: i32) {
    let across = (p.n + 63) / 64;
    let down = (p.m + 63) / 64;
    let batch = group / (across * down);
    if batch >= p.batches { return; }
    let first_row = group / across % down * 64;
    let first_column = group % across * 64;
    let terms = select_batch(batch);
    let x = thread % 16;
    let y = thread / 16;
    var totals = array<vec4<T>, 4>();
    for (var start = terms.x; start < terms.y; start += 16) {
        for (var place = thread; place < 1024; place += 256) {
            let a = fetched(place, p.left_along_terms);
            let b = fetched(place, p.right_along_terms);
            var pair = vec2<T>();
            if (start + a.x < terms.y) & (first_row + a.y < p.m) { pair.x = left(first_row + a.y, start + a.x); }
            if (start + b.x < terms.y) & (first_column + b.y < p.n) { pair.y = right(start + b.x, first_column + b.y); }
            left_tile[a.x][a.y] = pair.x;
            right_tile[b.x][b.y] = pair.y;
        }
        workgroupBarrier();
        var sums = array<vec4<T>, 4>();
        for (var k = 0; k < 16; k++) {
            let line = vec4(right_tile[k][x], right_tile[k][x + 16], right_tile[k][x + 32], right_tile[k][x + 48]);
            sums[0] += left_tile[k][y] * line;
            sums[1] += left_tile[k][y + 16] * line;
            sums[2] += left_tile[k][y + 32] * line;
            sums[3] += left_tile[k][y + 48] * line;
        }
        totals = array(totals[0] + sums[0], totals[1] + sums[1], totals[2] + sums[2], totals[3] + sums[3]);
        workgroupBarrier();
    }
    for (var i = 0; i < 4; i++) {
        put(batch, first_row + y + 16 * i, first_column + x, totals[i]);
    }
}
