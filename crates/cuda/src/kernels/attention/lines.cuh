// Reads lines of keys and values: as they are stored, or quantized to BITS each in groups of GROUP.

// Eight features of a line, or zeros beyond its LENGTH.
template <int LENGTH> INLINE Pack<u32, 4> eight(const T* line, int feature) {
    return feature < LENGTH ? load_pack<4>((const u32*)(line + feature)) : Pack<u32, 4>{};
}

// The keys (side 0) or the values of one head.
#ifdef BITS
template <int LENGTH> struct Cache {
    const u32* words;
    const T *scales, *biases;
    i64 step, scale_step, bias_step;

    INLINE Cache(const Arguments& p, const Lines<T>& lines, int side, int batch, int head)
        : words((const u32*)lines.data + batch * lines.strides[0] + head * lines.strides[1]),
          scales(p.factors[side][0].at(batch, head, 0)), biases(p.factors[side][1].at(batch, head, 0)),
          step(lines.strides[2]), scale_step(p.factors[side][0].strides[2]), bias_step(p.factors[side][1].strides[2]) {}

    // A `run` is a constant and has at most 64 features, so neighbouring runs share the loads of their factors.
    INLINE Pack<u32, 4> eight_of(int line, int run, int within) const {
        const int feature = run + within, group = GROUP >= 64 ? run / GROUP : feature / GROUP;
        if (feature >= LENGTH) return {};
        const f32 scale = decode(scales[line * scale_step + group]), bias = decode(biases[line * bias_step + group]);
        const u32* from = words + line * step + feature * BITS / 32;
        Pack<u32, 2> codes;
        if constexpr (BITS == 8) codes = load_pack<2>(from);
        else codes.items[0] = *from >> (feature * BITS % 32), codes.items[1] = codes.items[0] >> (4 * BITS);
        const auto value = [&](int place) {
            // Under the exponent of 2^23 a code is 2^23 + code, with no conversion to pay for.
            const u32 word = codes.items[place / 4];
            const u32 raised = BITS == 8 ? __byte_perm(word, 0x4b000000, 0x7440 + place % 4) : ((word >> (place % 4 * BITS)) & ((1u << BITS) - 1)) | 0x4b000000;
            return fmaf(__uint_as_float(raised) - 0x1p23f, scale, bias);
        };
        Pack<u32, 4> pairs;
#pragma unroll
        for (int n = 0; n < 4; n++) pairs.items[n] = pair(value(2 * n), value(2 * n + 1));
        return pairs;
    }

    INLINE void prefetch_lines(int first, int count) const {
        if (step == LENGTH * BITS / 32) prefetch(words + first * step, count * step);
        if (scale_step == LENGTH / GROUP) prefetch(scales + first * scale_step, count * scale_step);
        if (bias_step == LENGTH / GROUP) prefetch(biases + first * bias_step, count * bias_step);
    }
};
#else
template <int LENGTH> struct Cache {
    const T* data;
    i64 step;

    INLINE Cache(const Arguments&, const Lines<T>& lines, int, int batch, int head) : data(lines.at(batch, head, 0)), step(lines.strides[2]) {}

    INLINE Pack<u32, 4> eight_of(int line, int run, int within) const { return eight<LENGTH>(data + line * step, run + within); }

    INLINE void prefetch_lines(int first, int count) const {
        if (step == LENGTH) prefetch(data + first * step, count * step);
    }
};
#endif
