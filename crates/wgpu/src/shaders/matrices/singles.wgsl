// For matrices.wgsl: factors in `float32`. Metal loads matrices only from arrays of scalars.

// The elements of `cells` that make up one.
const CELL = 4;

var<workgroup> cells: array<f32, CELL * CELLS>;

fn read_cell(at: i32) -> vec4f {
    return vec4f(cells[4 * at], cells[4 * at + 1], cells[4 * at + 2], cells[4 * at + 3]);
}
fn write_cell(at: i32, values: vec4f) { unroll i < 4 { cells[4 * at + i] = values[i]; } }

fn rounded(values: vec4f) -> vec4f { return values; }

fn stage(tile: Tile, values: array<vec4f, 2>) { unroll i < 2 { write_cell(tile.start + i, values[i]); } }
