// Quantized weights for few_rows.wgsl, read as they are stored. A chunk is OCTETS times eight codes of BITS
// bits, which fill WORDS words, and CHUNKS of them share a scale. The shader that follows says what codes
// mean: `weights` of those whose lowest bit is bit LOW, and `rescaled`.

// The rows and the columns that come before those of this batch.
var<private> skipped: vec2i;

// The codes that start at bit `start` of `words`, and may end in `next`, moved to bit LOW.
fn codes(words: vec4u, next: vec4u, start: u32) -> vec4u {
    var moved = (words >> vec4u(max(start, LOW) - LOW)) << vec4u(LOW - min(start, LOW));
    if start + BITS > 32u { moved |= next << vec4u((32u - start + LOW) & 31u); }
    return moved & vec4u(((1u << BITS) - 1u) << LOW);
}

fn accumulate(totals: ptr<function, Totals>, first_row: i32, columns: vec4i, chunk: i32) {
    let at = (skipped.y + columns) * p.chunks + chunk;
    let stored = array(run2(at.x * WORDS, WORDS), run2(at.y * WORDS, WORDS), run2(at.z * WORDS, WORDS), run2(at.w * WORDS, WORDS));
    let grid = grid_at(vec4i(vec4u(at) / CHUNKS));
    var words: array<vec4u, WORDS + 1>;
    unroll word < WORDS {
        const quad = word / 4;
        const place = word % 4;
        words[word] = vec4u(stored[0][quad][place], stored[1][quad][place], stored[2][quad][place], stored[3][quad][place]);
    }
    var products = Totals();
    var sums = array<f32, ROWS>();
    unroll octet < OCTETS {
        var x: array<array<vec4f, 2>, ROWS>;
        unroll row < ROWS {
            x[row] = run1((((skipped.x + min(first_row + row, p.m - 1)) * p.chunks + chunk) * OCTETS + octet) * 8, 8);
            sums[row] += dot(x[row][0] + x[row][1], vec4f(1.0));
        }
        unroll term < 8 {
            const bit = (8 * octet + term) * BITS;
            let values = weights(codes(words[bit / 32], words[bit / 32 + 1], u32(bit % 32)));
            unroll row < ROWS { products[row] = fma(vec4f(x[row][term / 4][term % 4]), values, products[row]); }
        }
    }
    unroll row < ROWS { (*totals)[row] += rescaled(products[row], sums[row], grid); }
}
