// Merges neighbouring sorted runs: each element finds its rank in the other run.
// Operands: keys and positions to write, keys and positions to read.

fn key_at(place: i32) -> vec2u { return vec2u(load2(2 * place), load2(2 * place + 1)); }

fn each(place: i32) {
    let position = place % p.size;
    let row = place - position;
    let run = position / p.run;
    let second = run % 2 == 1;
    let own = key_at(place);
    let start = min((run ^ 1) * p.run, p.size);
    var low = start;
    for (var high = min(start + p.run, p.size); low < high;) {
        let middle = (low + high) / 2;
        let theirs = key_at(row + middle);
        if select(key_precedes(theirs, own), !key_precedes(own, theirs), second) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    let rank = place - select(0, p.run, second) + low - start;
    store0(2 * rank, own.x);
    store0(2 * rank + 1, own.y);
    store1(rank, load3(place));
}
