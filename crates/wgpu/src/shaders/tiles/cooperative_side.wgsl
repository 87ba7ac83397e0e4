// For cooperative.wgsl: how a side gets into its tile, which has the order that the side is stored in. In
// each step a thread moves SIDE_PIECES pieces of SIDE_PIECE neighbouring elements. The shader that follows
// says what those are.

// The elements in a line of the tile, its lines, and the threads that share one.
const SIDE_INNER = select(SIDE_LINES, STEP, SIDE_ALONG_TERMS != 0);
const SIDE_OUTER = SIDE_LINES * STEP / SIDE_INNER;
const SIDE_SHARERS = SIDE_INNER / SIDE_PIECE;

var<private> side_lines: array<vec4i, SIDE_PIECES>;
var<private> side_pieces: array<side_Piece, SIDE_PIECES>;

fn side_tile(front: i32) -> Tile { return factor_tile(front + SIDE_START, SIDE_INNER); }

// What is left of a tile after so many of the side's lines and terms.
fn side_skip(tile: Tile, lines: i32, terms: i32) -> Tile {
    if SIDE_ALONG_TERMS != 0 { return skip(tile, lines, terms / PACK); }
    return skip(tile, terms, lines / PACK);
}

// The first line and term of a piece.
fn side_corner(thread: i32, piece: i32) -> vec2i {
    let at =
        vec2i(thread / SIDE_SHARERS + piece * (THREADS / SIDE_SHARERS), thread % SIDE_SHARERS * SIDE_PIECE);
    return select(at.yx, at, SIDE_ALONG_TERMS != 0);
}

fn moves_side(thread: i32) -> bool {
    return (SIDE_OUTER * SIDE_SHARERS >= THREADS) | (thread < SIDE_OUTER * SIDE_SHARERS);
}

fn find_side_lines(thread: i32, first: i32) {
    unroll i < SIDE_PIECES { side_lines[i] = find_side_line(first + side_corner(thread, i).x); }
}

fn fetch_side(thread: i32, first_line: i32, first_term: i32, end: i32) {
    if !moves_side(thread) { return; }
    unroll i < SIDE_PIECES {
        let at = vec2i(first_line, first_term) + side_corner(thread, i);
        side_pieces[i] = fetch_side_piece(at.x, side_lines[i], at.y, end);
    }
}

fn stage_side(thread: i32, front: i32) {
    if !moves_side(thread) { return; }
    let at = side_corner(thread, 0);
    let tile = side_skip(side_tile(front), at.x, at.y);
    unroll i < SIDE_PIECES { stage_side_piece(skip(tile, i * (THREADS / SIDE_SHARERS), 0), side_pieces[i]); }
}
