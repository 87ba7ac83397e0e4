// Floats for few_rows.wgsl, in chunks of QUADS times four. `select_batch` sets where the matrices start.

var<private> starts: vec2i;

fn accumulate(totals: ptr<function, Totals>, first_row: i32, columns: vec4i, chunk: i32) {
    let term = chunk * 4 * QUADS;
    var weights: array<array<vec4f, QUADS>, 4>;
    unroll column < 4 { weights[column] = run2(starts.y + columns[column] * p.right_column + term, p.k - term); }
    unroll row < ROWS {
        let x = run1(starts.x + min(first_row + row, p.m - 1) * p.left_row + term, p.k - term);
        unroll quad < QUADS {
            (*totals)[row] += x[quad] * mat4x4f(weights[0][quad], weights[1][quad], weights[2][quad], weights[3][quad]);
        }
    }
}
