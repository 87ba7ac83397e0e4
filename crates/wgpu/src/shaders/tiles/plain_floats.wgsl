// For plain.wgsl: a side that is not quantized. Lines beyond the last repeat others, and their results are
// dropped.

fn find_side_lines(first: i32) {
    let in_runs = WHOLEOPERAND & (SIDE_ALONG_TERMS == 0);
    unroll i < 4 { lines[i] = side_line(min(first + i, side_count() - select(1, 4, in_runs))); }
}

// The block from this term on, as it is stored.
fn side_block(first: i32, end: i32) -> Block {
    var block = Block();
    // A software device would take seconds to compile all loads written out.
    let loads = select(4 + select(0, i32(p.zero), SOFTWARE), 1, WHOLEOPERAND);
    unroll i < 4 {
        for (var j = 0; j < loads; j++) {
            let term = first + select(i, j, SIDE_ALONG_TERMS != 0);
            let place = side_at(lines[select(j, i, SIDE_ALONG_TERMS != 0)], side_term(term));
            if (term < end) & (place >= 0) {
                if WHOLEOPERAND {
                    block[i] = runOPERAND(place, 4)[0];
                } else {
                    block[i][j] = loadOPERAND(place);
                }
            }
        }
    }
    return block;
}
