// What Metal's library needs of an NVIDIA GPU. A threadgroup is a block of one axis, and a SIMD group is a warp.

#define UNIPOOL_LIBM(name) ::name##f
#define UNIPOOL_THREADGROUP __shared__ __attribute__((aligned(16)))
// A SIMD function takes the lanes that are active. This gathers those that the scheduler has let drift apart.
#define UNIPOOL_CONVERGE(place) __syncwarp();
#if __CUDA_ARCH__ >= 700
#define UNIPOOL_GRID_CONSTANT __grid_constant__
#else
#define UNIPOOL_GRID_CONSTANT
#endif

namespace unipool {
namespace target {

// Programmatic dependent launch (PDL): lets the next kernel start, and waits for those before.
inline void pdl_sync() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <int FRACTION_BITS> constexpr bool can_round = FRACTION_BITS == 10 || __CUDA_ARCH__ >= 800;

template <int FRACTION_BITS> inline ushort round(float value) {
    ushort bits = 0;
    if constexpr (FRACTION_BITS == 10) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    else if constexpr (can_round<FRACTION_BITS>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

inline float widen_half(ushort bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

inline float fmin(float a, float b) { return ::fminf(a, b); }
inline float fmax(float a, float b) { return ::fmaxf(a, b); }
inline float fast_exp(float x) { return __expf(x); }
inline float fast_log(float x) { return __logf(x); }
inline int popcount(ulong bits) { return __popcll(bits); }
inline int leading_zeros(ulong bits) { return __clzll(bits); }
inline ulong reverse_bits(ulong bits) { return __brevll(bits); }
inline ulong high_product(ulong a, ulong b) { return __umul64hi(a, b); }

// It may name any address. Where a multiprocessor has many threads they hide each other's waits, and this only costs.
inline void prefetch(const void* from) {
    constexpr uint MANY = 640;
    uint multiprocessors;
    asm("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
    if (gridDim.x <= MANY * multiprocessors / blockDim.x) asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

inline void fence() { __threadfence(); }
inline uint compare_and_swap(uint* at, uint old, uint desired) { return atomicCAS(at, old, desired); }
inline ulong compare_and_swap(ulong* at, ulong old, ulong desired) {
    return atomicCAS((unsigned long long*)at, (unsigned long long)old, (unsigned long long)desired);
}

#define UNIPOOL_INSTRUCTION(Name, call, ...) \
    struct Name { \
        template <class T> static constexpr bool has = is_any_of_v<T, __VA_ARGS__>; \
        template <class T> static T apply(T* at, T operand) { return call; } \
    };
UNIPOOL_INSTRUCTION(Exchange, atomicExch(at, operand), int, uint, float)
UNIPOOL_INSTRUCTION(Add, atomicAdd(at, operand), int, uint, float)
UNIPOOL_INSTRUCTION(Subtract, atomicAdd(at, T(-operand)), int, uint, float)
UNIPOOL_INSTRUCTION(And, atomicAnd(at, operand), int, uint)
UNIPOOL_INSTRUCTION(Or, atomicOr(at, operand), int, uint)
UNIPOOL_INSTRUCTION(Xor, atomicXor(at, operand), int, uint)
UNIPOOL_INSTRUCTION(Min, atomicMin(at, operand), int, uint)
UNIPOOL_INSTRUCTION(Max, atomicMax(at, operand), int, uint)

// Where in the source a SIMD function is called, which a warp need not be told.
struct Site {};

inline uint lane() { return threadIdx.x % 32; }
inline void threadgroup_barrier() { __syncthreads(); }
inline void simdgroup_barrier(Site) { __syncwarp(__activemask()); }

template <class T> inline T shuffle(uint lanes, T value, uint from) {
    uint words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof(T));
    for (uint& word : words) word = __shfl_sync(lanes, word, from);
    memcpy(&value, words, sizeof(T));
    return value;
}

// One value from each active lane. All of those lanes must read it in step.
template <class T> struct Lanes {
    const T own;
    const uint active = __activemask();

    Lanes(T value, Site) : own(value) {}

    template <class Pick> auto at(uint from, Pick pick) const { return shuffle(active, pick(own), from); }

    uint ballot() const { return __ballot_sync(active, own); }

    // Only if all 32 are active.
    template <class Combine> T butterfly(Combine combine) const {
        T value = own;
#pragma unroll
        for (uint distance = 1; distance < 32; distance *= 2) {
            value = combine(value, shuffle(~0u, value, lane() ^ distance));
        }
        return value;
    }
};

}  // namespace target
}  // namespace unipool
