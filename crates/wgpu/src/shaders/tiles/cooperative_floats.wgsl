// For cooperative_side.wgsl: a side that is not quantized. Lines beyond the last repeat others, and their
// results are dropped.

alias side_Piece = Octet;

fn find_side_line(line: i32) -> vec4i {
    return side_line(min(line, side_count() - select(1, 8, WHOLEOPERAND & (SIDE_ALONG_TERMS == 0))));
}

fn fetch_side_piece(line: i32, found: vec4i, term: i32, end: i32) -> Octet {
    var octet = Octet();
    if WHOLEOPERAND {
        let place = side_at(found, side_term(term));
        if (term < end) & (place >= 0) { octet = octetOPERAND(place, 8); }
        return octet;
    }
    unroll i < 8 {
        const along = select(0, i, SIDE_ALONG_TERMS != 0);
        var own = found;
        if along != i { own = find_side_line(line + i); }
        let place = select(-1, side_at(own, side_term(term + along)), term + along < end);
        octet.values[i / 4][i % 4] = select(0.0, loadOPERAND(max(place, 0)), place >= 0);
    }
    return octet;
}

fn stage_side_piece(tile: Tile, octet: Octet) { stage_octet(tile, octet, VERBATIMOPERAND); }
