// For cooperative_side.wgsl: quantized weights on the right, which are decoded on their way into the tile. A
// piece is OCTETS times eight codes in WORDS words. The stored lines are the columns if RIGHT_ALONG_TERMS,
// and else the terms. More operands: the scales, and the biases or the scales again.

struct right_Piece {
    words: array<vec4u, (WORDS + 3) / 4>,
    scale: Scale,
    bias: Scale,
}

fn find_right_line(line: i32) -> vec4i {
    return vec4i(min(line, p.n - select(RIGHT_PIECE, 1, RIGHT_ALONG_TERMS != 0)));
}

fn fetch_right_piece(line: i32, found: vec4i, term: i32, end: i32) -> right_Piece {
    // Terms beyond the last are clamped rather than skipped, so that no branch waits for the loads.
    var at = vec3i(min(term, p.k - 1), found.x, p.n);
    if RIGHT_ALONG_TERMS != 0 { at = vec3i(found.x, min(term, p.k - RIGHT_PIECE), p.k); }
    let piece = (first_stored_line() + at.x) * (at.z / RIGHT_PIECE) + i32(u32(at.y) / RIGHT_PIECE);
    let group = i32(u32(piece) / (GROUP / RIGHT_PIECE));
    var fetched = right_Piece(run2(piece * WORDS, WORDS), load3(group), load4(group));
    fetched.scale = select(Scale(), fetched.scale, term < end);
    fetched.bias = select(Scale(), fetched.bias, term < end);
    return fetched;
}

// The code that starts at bit `start` of `word`, and may end in `next`, moved to bit LOW.
fn code_at(word: u32, next: u32, start: u32) -> u32 {
    var moved = (word >> (max(start, LOW) - LOW)) << (LOW - min(start, LOW));
    if start + BITS > 32u { moved |= next << ((32u - start + LOW) & 31u); }
    return moved & (((1u << BITS) - 1u) << LOW);
}

fn stage_right_piece(tile: Tile, piece: right_Piece) {
    unroll octet < OCTETS {
        var values: array<vec4f, 2>;
        unroll quad < 2 {
            var codes = vec4u();
            unroll i < 4 {
                const bit = (8 * octet + 4 * quad + i) * BITS;
                const word = bit / 32;
                const next = min(word + 1, WORDS - 1);
                codes[i] =
                    code_at(piece.words[word / 4][word % 4], piece.words[next / 4][next % 4], u32(bit % 32));
            }
            values[quad] = dequantized(codes, piece.scale, piece.bias);
        }
        stage(skip(tile, 0, octet * 8 / PACK), values);
    }
}
