// Quantized weights for gemv.wgsl and linear.wgsl, read as they are stored. A chunk is OCTETS times eight
// codes of BITS bits, which fill WORDS words, and GROUP codes share a scale. The shader that follows says
// what codes mean: `weights` of those whose lowest bit is bit LOW, and `rescaled`.

alias Totals = array<vec4f, ROWS>;

// One of each of four columns.
struct Chunks {
    words: array<array<vec4u, (WORDS + 3) / 4>, 4>,
    scales: vec4<Scale>,
    biases: vec4<Scale>,
}

// The codes that start at bit `start` of `words`, and may end in `next`, moved to bit LOW.
fn codes(words: vec4u, next: vec4u, start: u32) -> vec4u {
    var moved = (words >> vec4u(max(start, LOW) - LOW)) << vec4u(LOW - min(start, LOW));
    if start + BITS > 32u { moved |= next << vec4u((32u - start + LOW) & 31u); }
    return moved & vec4u(((1u << BITS) - 1u) << LOW);
}

fn accumulate(totals: ptr<function, Totals>, first_row: i32, chunks: Chunks, chunk: i32) {
    let stored = chunks.words;
    var words: array<vec4u, WORDS + 1>;
    unroll word < WORDS {
        const quad = word / 4;
        const place = word % 4;
        words[word] = vec4u(stored[0][quad][place], stored[1][quad][place], stored[2][quad][place],
            stored[3][quad][place]);
    }
    var products = Totals();
    var sums = array<f32, ROWS>();
    unroll octet < OCTETS {
        var x: array<array<vec4f, 2>, ROWS>;
        unroll row < ROWS {
            x[row] = features(first_row, row, (chunk * OCTETS + octet) * 8);
            sums[row] += dot(x[row][0] + x[row][1], vec4f(1.0));
        }
        unroll term < 8 {
            const bit = (8 * octet + term) * BITS;
            let values = weights(codes(words[bit / 32], words[bit / 32 + 1], u32(bit % 32)));
            unroll row < ROWS {
                products[row] = fma(vec4f(x[row][term / 4][term % 4]), values, products[row]);
            }
        }
    }
    unroll row < ROWS { (*totals)[row] += rescaled(products[row], sums[row], chunks.scales, chunks.biases); }
}
