// For plain.wgsl: quantized weights on the right, decoded four of a stored line at a time. Those lines are
// the columns if RIGHT_ALONG_TERMS, and else the terms. More operands: the scales, and the biases or the
// scales again.

fn find_right_lines(first: i32) {
    unroll i < 4 { lines[i].x = min(first + i, p.n - select(4, 1, RIGHT_ALONG_TERMS != 0)); }
}

fn decoded(line: i32, first: i32, length: i32) -> vec4f {
    let bit = u32(first * BITS);
    let word = line * (length / 8 * BITS / 4) + i32(bit / 32u);
    let skipped = bit % 32u;
    var bits = load2(word) >> skipped;
    if (32 % BITS != 0) & (skipped + 4 * BITS > 32u) { bits |= load2(word + 1) << (32u - skipped); }
    let codes = (vec4u(bits) >> (vec4u(0, 1, 2, 3) * BITS)) & vec4u((1u << BITS) - 1u);
    let group = line * (length / GROUP) + first / GROUP;
    return dequantized(codes << vec4u(LOW), load3(group), load4(group));
}

fn right_block(first: i32, end: i32) -> Block {
    var block = Block();
    unroll i < 4 {
        if RIGHT_ALONG_TERMS != 0 {
            if first < end { block[i] = decoded(first_stored_line() + lines[i].x, first, p.k); }
        } else if first + i < end {
            block[i] = decoded(first_stored_line() + first + i, lines[0].x, p.n);
        }
    }
    return block;
}
