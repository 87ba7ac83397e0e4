// Scans lines of `p.size` neighbours, a workgroup to a chunk of `p.chunk` steps, 1024 of them at a time.
// The operands are those of scan.wgsl.

var<workgroup> running: array<T, 256>;

fn run(thread: i32, group: i32, part: i32) {
    if group >= p.all_chunks { return; }
    let start = group / p.chunks * p.size;
    let first = group % p.chunks * p.chunk;
    let end = min(first + p.chunk, p.size);
    var before = identity();
    if (p.chunks > 1) & (p.totals == 0) { before = load2(group); }
    var total = identity();
    for (var tile = first; tile < end; tile += 1024) {
        let steps = tile + 4 * thread + vec4i(0, 1, 2, 3);
        let inside = min(steps, vec4i(end - 1));
        let at = start + select(inside, p.size - 1 - inside, p.reverse != 0);
        var own: array<T, 5>;
        own[0] = identity();
        unroll i < 4 { own[i + 1] = select(own[i], combine(own[i], load1(at[i])), steps[i] < end); }
        var mine = own[4];
        for (var reach = 1; reach < 256; reach *= 2) {
            running[thread] = mine;
            workgroupBarrier();
            if thread >= reach { mine = combine(running[thread - reach], mine); }
            workgroupBarrier();
        }
        running[thread] = mine;
        workgroupBarrier();
        let earlier = combine(before, select(total, combine(total, running[max(thread - 1, 0)]), thread > 0));
        total = combine(total, running[255]);
        workgroupBarrier();
        unroll i < 4 {
            if (steps[i] < end) & (p.totals == 0) {
                store0(at[i], combine(earlier, select(own[i], own[i + 1], p.inclusive != 0)));
            }
        }
    }
    if (p.totals != 0) & (thread == 0) { store0(group, total); }
}
