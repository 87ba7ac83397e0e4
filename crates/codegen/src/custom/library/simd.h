// Barriers, and the functions of SIMD groups and quad groups. Only the lanes that make a call take part in it.

namespace unipool {
namespace detail {

using target::Lanes;
using target::Site;

// An inactive lane reads as zero.
template <class T> inline T read(const Lanes<T>& lanes, uint from) {
    const T value = lanes.at(from, [](const T& own) { return own; });
    return lanes.active >> from % 32 & 1 ? value : T{};
}

template <class T> inline T shuffle(T value, uint from, Site site) { return read(Lanes<T>(value, site), from); }

// The lanes of this one's group of `WIDTH`, as bits.
template <uint WIDTH> inline uint peers() { return ~0u >> (32 - WIDTH) << (target::lane() & -WIDTH); }

// Lane `index` of this one's group of `WIDTH`; or this one, if there is no such lane.
template <uint WIDTH> inline uint peer(uint index) {
    return index < WIDTH ? (target::lane() & -WIDTH) + index : target::lane();
}

// Combines the values of the active lanes among `wanted`, in order.
template <class T, class Combine> inline T fold(const Lanes<T>& lanes, uint wanted, T none, Combine combine) {
    T total = none;
    bool is_first = true;
    uint rest = lanes.active;
    do {
        const uint from = ctz(rest);
        const T value = read(lanes, from);
        if (wanted >> from & 1) total = is_first ? value : combine(total, value), is_first = false;
    } while ((rest &= rest - 1) != 0);
    return total;
}

template <uint WIDTH, class T, class Combine> inline T reduce(T value, Site site, Combine combine) {
    const Lanes<T> lanes(value, site);
    return WIDTH == 32 && lanes.active == ~0u ? lanes.butterfly(combine) : fold(lanes, peers<WIDTH>(), value, combine);
}

template <uint WIDTH> inline uint ballot(bool vote, Site site) {
    return (Lanes<bool>(vote, site).ballot() & peers<WIDTH>()) >> (target::lane() & -WIDTH);
}

template <uint WIDTH, class T> inline T first(T value, Site site) {
    const Lanes<T> lanes(value, site);
    return read(lanes, ctz(lanes.active & peers<WIDTH>()));
}

// Lane `index` of the group's `value`s, each stretch of `period` lanes continued at both ends by its `filling`s.
template <class T> inline T shuffle_and_fill(T value, T filling, int shift, uint period, Site site) {
    const uint index = target::lane() % period + shift, from = target::lane() / period * period + index % period;
    const T inside = shuffle(value, from, site), outside = shuffle(filling, from, site);
    return index < period ? inside : outside;
}

}  // namespace detail

namespace metal {

inline void threadgroup_barrier(mem_flags) { target::threadgroup_barrier(); }
inline void simdgroup_barrier(mem_flags, detail::Site site = {}) { target::simdgroup_barrier(site); }

template <uint WIDTH> struct vote {
    typedef conditional_t<WIDTH == 4, ushort, ulong> vote_t;
    vote_t bits;

    explicit constexpr vote(vote_t bits = 0) : bits(bits) {}
    explicit constexpr operator vote_t() const { return bits; }
    constexpr bool all() const { return popcount(bits) >= WIDTH; }
    constexpr bool any() const { return bits != 0; }
};
typedef vote<32> simd_vote;
typedef vote<4> quad_vote;

#define UNIPOOL_COMBINE(formula) [](T a, T b) { return T(formula); }
#define UNIPOOL_REDUCTION(simd, quad, formula) \
    template <class T> inline T simd(T value, detail::Site site = {}) { \
        return detail::reduce<32>(value, site, UNIPOOL_COMBINE(formula)); \
    } \
    template <class T> inline T quad(T value, detail::Site site = {}) { \
        return detail::reduce<4>(value, site, UNIPOOL_COMBINE(formula)); \
    }
UNIPOOL_REDUCTION(simd_sum, quad_sum, a + b)
UNIPOOL_REDUCTION(simd_product, quad_product, a * b)
UNIPOOL_REDUCTION(simd_min, quad_min, min(a, b))
UNIPOOL_REDUCTION(simd_max, quad_max, max(a, b))
UNIPOOL_REDUCTION(simd_and, quad_and, a & b)
UNIPOOL_REDUCTION(simd_or, quad_or, a | b)
UNIPOOL_REDUCTION(simd_xor, quad_xor, a ^ b)

// Defines a function for both widths. `own` is the lane's index in its group.
#define UNIPOOL_BOTH(simd, quad, Result, parameters, ...) \
    Result simd parameters { UNIPOOL_AT_WIDTH(32, __VA_ARGS__) } \
    Result quad parameters { UNIPOOL_AT_WIDTH(4, __VA_ARGS__) }
#define UNIPOOL_AT_WIDTH(width, ...) \
    constexpr uint WIDTH = width; \
    const uint own = target::lane() % WIDTH; \
    return __VA_ARGS__;

#define UNIPOOL_SCAN(simd, quad, inclusive, none, formula) \
    UNIPOOL_BOTH(simd, quad, template <class T> inline T, (T value, detail::Site site = {}), \
        detail::fold(detail::Lanes<T>(value, site), detail::peers<WIDTH>() & ((1u + inclusive << target::lane()) - 1), \
                     T(none), UNIPOOL_COMBINE(formula)))
UNIPOOL_SCAN(simd_prefix_inclusive_sum, quad_prefix_inclusive_sum, true, 0, a + b)
UNIPOOL_SCAN(simd_prefix_exclusive_sum, quad_prefix_exclusive_sum, false, 0, a + b)
UNIPOOL_SCAN(simd_prefix_inclusive_product, quad_prefix_inclusive_product, true, 1, a * b)
UNIPOOL_SCAN(simd_prefix_exclusive_product, quad_prefix_exclusive_product, false, 1, a * b)

#define UNIPOOL_SHUFFLE(simd, quad, index) \
    UNIPOOL_BOTH(simd, quad, template <class T> inline T, (T value, ushort given, detail::Site site = {}), \
        detail::shuffle(value, detail::peer<WIDTH>(index), site))
UNIPOOL_SHUFFLE(simd_broadcast, quad_broadcast, given % WIDTH)
UNIPOOL_SHUFFLE(simd_shuffle, quad_shuffle, given % WIDTH)
UNIPOOL_SHUFFLE(simd_shuffle_xor, quad_shuffle_xor, own ^ given)
UNIPOOL_SHUFFLE(simd_shuffle_down, quad_shuffle_down, own + given)
UNIPOOL_SHUFFLE(simd_shuffle_up, quad_shuffle_up, own - given)
UNIPOOL_SHUFFLE(simd_shuffle_rotate_down, quad_shuffle_rotate_down, (own + given) % WIDTH)
UNIPOOL_SHUFFLE(simd_shuffle_rotate_up, quad_shuffle_rotate_up, (own - given) % WIDTH)

#define UNIPOOL_FILL(simd, quad, sign) \
    UNIPOOL_BOTH(simd, quad, template <class T> inline T, \
        (T value, T filling, ushort delta, ushort period = 32, detail::Site site = {}), \
        detail::shuffle_and_fill(value, filling, sign delta, min(uint(period), WIDTH), site))
UNIPOOL_FILL(simd_shuffle_and_fill_down, quad_shuffle_and_fill_down, +)
UNIPOOL_FILL(simd_shuffle_and_fill_up, quad_shuffle_and_fill_up, -)

UNIPOOL_BOTH(simd_broadcast_first, quad_broadcast_first, template <class T> inline T,
    (T value, detail::Site site = {}), detail::first<WIDTH>(value, site))
UNIPOOL_BOTH(simd_is_first, quad_is_first, inline bool, (detail::Site site = {}),
    detail::first<WIDTH>(own, site) == own)
UNIPOOL_BOTH(simd_any, quad_any, inline bool, (bool truth, detail::Site site = {}),
    detail::ballot<WIDTH>(truth, site) != 0)
UNIPOOL_BOTH(simd_all, quad_all, inline bool, (bool truth, detail::Site site = {}),
    detail::ballot<WIDTH>(!truth, site) == 0)
UNIPOOL_BOTH(simd_ballot, quad_ballot, inline auto, (bool truth, detail::Site site = {}),
    vote<WIDTH>(detail::ballot<WIDTH>(truth, site)))
UNIPOOL_BOTH(simd_active_threads_mask, quad_active_threads_mask, inline auto, (detail::Site site = {}),
    vote<WIDTH>(detail::ballot<WIDTH>(true, site)))

}  // namespace metal
}  // namespace unipool
