// The tiles of attention with matrices.wgsl. A workgroup holds HELD queries, and takes STEP keys at a time.
// Each team keeps DOWN matrices' rows of the queries and of their sums in registers. Features are padded to
// DEEP and WIDE.
//
// Nothing says which thread holds which element of a matrix, so scores pass through workgroup memory. There
// LANES threads share a row, and each turns OCTETS times eight of them into weights.

var<private> key_octets: array<Octet, KEY_PIECES>;
var<private> value_octets: array<Octet, VALUE_PIECES>;

fn key_tile() -> Tile { return factor_tile(0, DEEP); }
fn value_tile() -> Tile { return factor_tile(skip(key_tile(), STEP, 0).start, WIDE); }
fn weight_tile() -> Tile { return factor_tile(skip(value_tile(), STEP, 0).start, STEP); }
fn score_tile() -> Tile { return sum_tile(skip(weight_tile(), HELD, 0).start, STEP); }

// The line and the first feature of a thread's piece, among lines of this length.
fn piece_at(thread: i32, piece: i32, length: i32) -> vec2i {
    let octets = length / 8;
    if THREADS % octets == 0 {
        return vec2i(thread / octets + piece * (THREADS / octets), thread % octets * 8);
    }
    return vec2i((thread + piece * THREADS) / octets, (thread + piece * THREADS) % octets * 8);
}

fn fetch_keys(thread: i32, head_start: i32, start: i32, end: i32) {
    unroll i < KEY_PIECES {
        let at = piece_at(thread, i, DEEP);
        let place = head_start + max(min(start + at.x, end - 1), 0) * p.k_line + at.y;
        if (DEEP == DEPTH) | (at.y < DEPTH) { key_octets[i] = octet3(place, DEPTH - at.y); }
    }
}

fn fetch_values(thread: i32, head_start: i32, start: i32, end: i32) {
    unroll i < VALUE_PIECES {
        let at = piece_at(thread, i, WIDE);
        let place = head_start + max(min(start + at.x, end - 1), 0) * p.v_line + at.y;
        if (WIDE == WIDTH) | (at.y < WIDTH) { value_octets[i] = octet4(place, WIDTH - at.y); }
    }
}

fn stage_piece(tile: Tile, lines: i32, thread: i32, piece: i32, length: i32, octet: Octet, verbatim: bool) {
    let at = piece_at(thread, piece, length);
    if ((piece + 1) * THREADS <= lines * length / 8) | (at.x < lines) {
        stage_octet(skip(tile, at.x, at.y / PACK), octet, verbatim);
    }
}

fn stage_keys(thread: i32) {
    unroll i < KEY_PIECES { stage_piece(key_tile(), STEP, thread, i, DEEP, key_octets[i], VERBATIM3); }
}

fn stage_values(thread: i32) {
    unroll i < VALUE_PIECES { stage_piece(value_tile(), STEP, thread, i, WIDE, value_octets[i], VERBATIM4); }
}

// Those from `first` to `end` take the place of all other tiles.
fn stage_queries(thread: i32, first: i32, end: i32) {
    unroll i < QUERY_PIECES {
        let at = piece_at(thread, i, DEEP);
        let place = starts.x + min(first + at.x, end - 1) * p.q_line + at.y;
        var octet = Octet();
        if (DEEP == DEPTH) | (at.y < DEPTH) { octet = octet2(place, DEPTH - at.y); }
        stage_piece(key_tile(), HELD, thread, i, DEEP, octet, VERBATIM2);
    }
}

// A team's matrices of held lines, and of sums.
alias Held = array<Left, DOWN * MOST_SLICES * PLANES>;
alias Totals = array<Sums, DOWN * FEATURES>;

// Loads so many slices of a team's lines from a tile.
fn hold(held: ptr<function, Held>, tile: Tile, team: i32, slices: i32) {
    if !multiplies(team) { return; }
    unroll a < DOWN {
        unroll slice < MOST_SLICES {
            let corner = skip(skip(tile, team * DOWN * MATRIX_M, 0), a * MATRIX_M, slice * MATRIX_K / PACK);
            const at = (a * MOST_SLICES + slice) * PLANES;
            if slice < slices {
                unroll plane < PLANES { (*held)[at + plane] = load_left(corner, plane, true); }
            }
        }
    }
}

// Stores the products of a team's lines and those of a tile.
fn score(results: Tile, held: ptr<function, Held>, lines: Tile, team: i32, slices: i32, zero: Sums) {
    if !multiplies(team) { return; }
    var sums: array<Sums, DOWN * ACROSS>;
    unroll a < DOWN { unroll b < ACROSS { sums[a * ACROSS + b] = zero; } }
    unroll slice < MOST_SLICES {
        if slice < slices {
            unroll b < ACROSS {
                let corner = skip(lines, b * MATRIX_N, slice * MATRIX_K / PACK);
                var rights: array<Right, PLANES>;
                unroll plane < PLANES { rights[plane] = load_right(corner, plane, true); }
                unroll turn < PASSES {
                    unroll a < DOWN {
                        const left = (a * MOST_SLICES + slice) * PLANES + turn % 2;
                        const at = a * ACROSS + b;
                        sums[at] = coopMultiplyAdd((*held)[left], rights[turn / 2], sums[at]);
                    }
                }
            }
        }
    }
    let own = skip(results, team * DOWN * MATRIX_M, 0);
    unroll a < DOWN {
        unroll b < ACROSS { store_sums(skip(own, a * MATRIX_M, b * MATRIX_N / 4), sums[a * ACROSS + b]); }
    }
}

// Adds the weighted sums of the lines of a tile.
fn accumulate(sums: ptr<function, Totals>, lines: Tile, team: i32) {
    if !multiplies(team) { return; }
    unroll slice < STEP_SLICES {
        var weights: array<Left, DOWN * PLANES>;
        unroll a < DOWN {
            let corner =
                skip(skip(weight_tile(), team * DOWN * MATRIX_M, 0), a * MATRIX_M, slice * MATRIX_K / PACK);
            unroll plane < PLANES { weights[a * PLANES + plane] = load_left(corner, plane, true); }
        }
        unroll b < FEATURES {
            let corner = skip(lines, slice * MATRIX_K, b * MATRIX_N / PACK);
            var rights: array<Right, PLANES>;
            unroll plane < PLANES { rights[plane] = load_right(corner, plane, false); }
            unroll turn < PASSES {
                unroll a < DOWN {
                    const at = a * FEATURES + b;
                    (*sums)[at] =
                        coopMultiplyAdd(weights[a * PLANES + turn % 2], rights[turn / 2], (*sums)[at]);
                }
            }
        }
    }
}

// Where one of a team's matrices lies in the first columns of the scores.
fn spilled(team: i32, a: i32) -> Tile { return skip(score_tile(), (team * DOWN + a) * MATRIX_M, 0); }

// Whether a thread is a lane of a row.
fn has_row(thread: i32) -> bool { return (HELD * LANES == THREADS) | (thread < HELD * LANES); }
