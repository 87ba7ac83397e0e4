// Threefry-2x32 with 20 rounds: each thread makes one pair of words.

struct Arguments {
    const u32* keys;
    u32* out;
    Divisor pairs;
    i64 words, count;
};

extern "C" __global__ void random_bits(const Arguments p) {
    pdl_sync();
    I row = I(blockIdx.x) * blockDim.x + threadIdx.x;
    if (row >= I(p.count)) return;
    const I pair = p.pairs.split(row), second = pair + I(p.pairs.value);
    const u32 a = p.keys[2 * row], b = p.keys[2 * row + 1], schedule[3] = {a, b, a ^ b ^ 0x1bd11bda};
    const u32 rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    u32 x = u32(pair) + a, y = (second < I(p.words) ? u32(second) : 0) + b;
#pragma unroll
    for (int block = 0; block < 5; block++) {
#pragma unroll
        for (int round = 0; round < 4; round++) {
            x += y;
            y = __funnelshift_l(y, y, rotations[block % 2][round]) ^ x;
        }
        x += schedule[(block + 1) % 3];
        y += schedule[(block + 2) % 3] + block + 1;
    }
    p.out[row * I(p.words) + pair] = x;
    if (second < I(p.words)) p.out[row * I(p.words) + second] = y;
}
