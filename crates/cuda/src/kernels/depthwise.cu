// A convolution in which each channel has one filter to itself, or with TRANSPOSED its gradient by
// the input. A thread takes WIDTH channels of one pixel. The weight is `[..window, channels]`.

struct Arguments {
    const T *image, *weight;
    T* out;
    Divisor packs;
    i64 count;
    // The lengths of the axis in the image that is read and in the one that is written.
    struct { Divisor written, stride; i64 read, window, dilation, padding; } axes[3];

    // Where on `axis` of the image a tap meets this pixel of the result; negative if nowhere.
    INLINE I source(int axis, I pixel, I tap) const {
        const I shift = tap * I(axes[axis].dilation) - I(axes[axis].padding);
        I at = TRANSPOSED ? pixel - shift : pixel * I(axes[axis].stride.value) + shift;
        return at < 0 || (TRANSPOSED && axes[axis].stride.split(at) != 0) || at >= I(axes[axis].read) ? -1 : at;
    }
};

extern "C" __global__ void depthwise(const Arguments p) {
    pdl_sync();
    const I place = I(blockIdx.x) * 256 + threadIdx.x, packs = p.packs.value;
    if (place >= I(p.count)) return;
    I image = place;
    const I pack = p.packs.split(image);
    const I x = p.axes[2].written.split(image), y = p.axes[1].written.split(image), z = p.axes[0].written.split(image);
    Value<T> sums[WIDTH] = {};
    for (I i = 0; i < I(p.axes[0].window); i++) {
        const I plane = p.source(0, z, i);
        for (I j = 0; plane >= 0 && j < I(p.axes[1].window); j++) {
            const I row = p.source(1, y, j), width = p.axes[2].window;
            if (row < 0) continue;
            const I line = ((image * I(p.axes[0].read) + plane) * I(p.axes[1].read) + row) * I(p.axes[2].read);
#pragma unroll 3
            for (I k = 0; k < width; k++) {
                const I column = p.source(2, x, k), tap = (i * I(p.axes[1].window) + j) * width + k;
                const auto a = load_pack<WIDTH>(p.image + ((line + max(column, I(0))) * packs + pack) * WIDTH);
                const auto b = load_pack<WIDTH>(p.weight + (tap * packs + pack) * WIDTH);
#pragma unroll
                for (int c = 0; c < WIDTH; c++) {
                    if (column >= 0) sums[c] = multiply_add(decode(a.items[c]), decode(b.items[c]), sums[c]);
                }
            }
        }
    }
    Pack<T, WIDTH> result;
#pragma unroll
    for (int c = 0; c < WIDTH; c++) result.items[c] = encode<T>(sums[c]);
    store_pack(p.out + place * WIDTH, result);
}
