// Cooperative matrices: a subgroup adds `[MATRIX_M, MATRIX_K] x [MATRIX_K, MATRIX_N]` to sums in `float32`.
// The first TEAMS subgroups multiply. With SPARE the driver may make more, which only move data.
//
// WGSL has no `bfloat16` and only square matrices, so these types are Apple's. For Vulkan, native/spirv.rs
// gives them the device's shape and the dtype of the factors.
//
// Matrices pass through workgroup memory, which is CELLS cells of 16 bytes: four sums, or PACK factors. With
// two PLANES a factor is the sum of a high and a low part, and three PASSES multiply all but the low ones
// with each other.

alias Left = coop_mat8x8<f32, A>;
alias Right = coop_mat8x8<f32, B>;
alias Sums = coop_mat8x8<f32, C>;

// Lines of cells. The low parts of a line are `plane` cells after its high ones.
struct Tile { start: i32, pitch: i32, plane: i32 }

// Eight neighbouring elements: their `words` if they are factors as they are stored, and else their `values`.
struct Octet { words: vec4u, values: array<vec4f, 2> }

// A spare cell spreads the lines over the banks.
fn factor_tile(start: i32, length: i32) -> Tile {
    return Tile(start, length / PACK * PLANES + 1, length / PACK);
}
fn sum_tile(start: i32, length: i32) -> Tile { return Tile(start, length / 4 + 1, 0); }

// What is left of a tile after so many lines, and cells of each.
fn skip(tile: Tile, lines: i32, along: i32) -> Tile {
    return Tile(tile.start + lines * tile.pitch + along, tile.pitch, tile.plane);
}

// The matrix at the start of a tile, whose lines are either along the terms or across them.
fn load_left(tile: Tile, plane: i32, along_terms: bool) -> Left {
    let at = (tile.start + plane * tile.plane) * CELL;
    if along_terms { return coopLoadT<Left>(&cells[at], u32(tile.pitch * CELL)); }
    return coopLoad<Left>(&cells[at], u32(tile.pitch * CELL));
}

fn load_right(tile: Tile, plane: i32, along_terms: bool) -> Right {
    let at = (tile.start + plane * tile.plane) * CELL;
    if along_terms { return coopLoad<Right>(&cells[at], u32(tile.pitch * CELL)); }
    return coopLoadT<Right>(&cells[at], u32(tile.pitch * CELL));
}

fn load_sums(tile: Tile) -> Sums {
    return coopLoadT<Sums>(&cells[tile.start * CELL], u32(tile.pitch * CELL));
}

fn store_sums(tile: Tile, sums: Sums) {
    // naga does not evaluate the arguments of this call.
    let start = &cells[tile.start * CELL];
    let pitch = u32(tile.pitch * CELL);
    coopStoreT(sums, start, pitch);
}

fn multiplies(team: i32) -> bool { return (SPARE == 0) | (team < TEAMS); }

// All threads call it together, while the cells are free.
fn zeros(thread: i32) -> Sums {
    if thread < MATRIX_M * MATRIX_N / 4 { write_cell(thread, vec4f()); }
    workgroupBarrier();
    let sums = load_sums(Tile(0, MATRIX_N / 4, 0));
    workgroupBarrier();
    return sums;
}

// Writes the first eight factors of a tile.
fn stage_octet(tile: Tile, octet: Octet, verbatim: bool) {
    if verbatim { write_cell(tile.start, bitcast<vec4f>(octet.words)); } else { stage(tile, octet.values); }
}
