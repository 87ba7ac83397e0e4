// Floats for gemv.wgsl and linear.wgsl, in chunks of QUADS times four.

alias Totals = array<vec4f, ROWS>;
// One of each of four columns.
alias Chunks = array<array<vec4f, QUADS>, 4>;

fn accumulate(totals: ptr<function, Totals>, first_row: i32, weights: Chunks, chunk: i32) {
    unroll row < ROWS {
        let x = features(first_row, row, chunk * 4 * QUADS);
        unroll quad < QUADS {
            (*totals)[row] +=
                x[quad] * mat4x4f(weights[0][quad], weights[1][quad], weights[2][quad], weights[3][quad]);
        }
    }
}
