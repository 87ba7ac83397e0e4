// WGMMA: Hopper's asynchronous products, by a warpgroup of four warps, with the right side in shared memory.

// A matrix in shared memory: swizzled by 128 bytes, with 1024 from one eight lines to the next. Longer lines
// of a transposed one go on in the next `panel`.
INLINE u64 matrix(u32 address, u32 panel = 1024) {
    return 1ull << 62 | 64ull << 32 | panel >> 4 << 16 | (address & 0x3ffff) >> 4;
}

#define SUMS_4(sums, n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_8(sums, n) SUMS_4(sums, n), SUMS_4(sums, n + 1)
#define SUMS_16(sums, n) SUMS_8(sums, n), SUMS_8(sums, n + 2)
#define SUMS_32(sums, n) SUMS_16(sums, n), SUMS_16(sums, n + 4)
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_24 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_40 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FIRST_48 FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_56 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FIRST_64 FIRST_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape ".f32." NAME_OF(T) "." NAME_OF(T)

// Keeps the compiler from moving the use of these registers past the start or the end of a product.
template <int N> INLINE void pin(f32 (&sums)[N][4]) {
#pragma unroll
    for (int n = 0; n < N; n++) asm volatile("" : SUMS_4(sums, n)::"memory");
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT> INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// Lets TMA and products, which are asynchronous, see what this thread has written to shared memory.
INLINE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts to add the product of registers with N lines of 16 terms, or if TRANSPOSED with 16 lines of N.
template <int N, bool TRANSPOSED> INLINE void start_product(f32 (*sums)[4], const u32 (&left)[4], u64 right) {
#define PRODUCT(shape, places, last, ...)                \
    asm volatile(WGMMA(shape) " {" places "}, " last ";" \
                 : __VA_ARGS__                           \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(+TRANSPOSED))
    if constexpr (N == 16) {
        PRODUCT("m64n16k16", FIRST_8, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13", SUMS_8(sums, 0));
    } else if constexpr (N == 32) {
        PRODUCT("m64n32k16", FIRST_16, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21", SUMS_16(sums, 0));
    } else if constexpr (N == 48) {
        PRODUCT("m64n48k16", FIRST_24, "{%24, %25, %26, %27}, %28, 1, 1, 1, %29", SUMS_16(sums, 0),
                SUMS_8(sums, 4));
    } else if constexpr (N == 64) {
        PRODUCT("m64n64k16", FIRST_32, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", SUMS_32(sums, 0));
    } else if constexpr (N == 80) {
        PRODUCT("m64n80k16", FIRST_40, "{%40, %41, %42, %43}, %44, 1, 1, 1, %45", SUMS_32(sums, 0),
                SUMS_8(sums, 8));
    } else if constexpr (N == 96) {
        PRODUCT("m64n96k16", FIRST_48, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53", SUMS_32(sums, 0),
                SUMS_16(sums, 8));
    } else if constexpr (N == 112) {
        PRODUCT("m64n112k16", FIRST_56, "{%56, %57, %58, %59}, %60, 1, 1, 1, %61", SUMS_32(sums, 0),
                SUMS_16(sums, 8), SUMS_8(sums, 12));
    } else {
        static_assert(N == 128);
        PRODUCT("m64n128k16", FIRST_64, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", SUMS_32(sums, 0),
                SUMS_32(sums, 8));
    }
#undef PRODUCT
}

// Starts the product of 64 lines of 16 terms with N, both in shared memory. It replaces the sums unless it
// `adds`.
template <int N> INLINE void start_product(f32 (*sums)[4], u64 left, u64 right, bool adds) {
#define PRODUCT(shape, places, flag, sides, ...)                                        \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " flag                         \
                 ", 0;\n" WGMMA(shape) " {" places "}, " sides ", adds, 1, 1, 0, 0;\n}" \
                 : __VA_ARGS__                                                          \
                 : "l"(left), "l"(right), "r"(+adds))
    if constexpr (N == 64) {
        PRODUCT("m64n64k16", FIRST_32, "%34", "%32, %33", SUMS_32(sums, 0));
    } else {
        static_assert(N == 128);
        PRODUCT("m64n128k16", FIRST_64, "%66", "%64, %65", SUMS_32(sums, 0), SUMS_32(sums, 8));
    }
#undef PRODUCT
}
