// Metal's atomics, all of which are relaxed.

namespace unipool {
namespace metal {

template <class T> struct atomic {
    typedef T value_type;
    T value;
};
typedef atomic<bool> atomic_bool;
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<ulong> atomic_ulong;
typedef atomic<float> atomic_float;

enum memory_order { memory_order_relaxed, memory_order_seq_cst };
enum thread_scope { thread_scope_thread, thread_scope_simdgroup, thread_scope_threadgroup, thread_scope_device };

inline void atomic_thread_fence(mem_flags, memory_order, thread_scope = thread_scope_device) { target::fence(); }

template <class T> inline T atomic_load_explicit(const volatile atomic<T>* object, memory_order) {
    return as_type<T>(*reinterpret_cast<const volatile make_unsigned_t<T>*>(object));
}

template <class T> inline void atomic_store_explicit(
    volatile atomic<T>* object, typename atomic<T>::value_type value, memory_order) {
    *reinterpret_cast<volatile make_unsigned_t<T>*>(object) = as_type<make_unsigned_t<T>>(value);
}

template <class T> inline bool atomic_compare_exchange_weak_explicit(
    volatile atomic<T>* object, T* expected, typename atomic<T>::value_type desired, memory_order, memory_order) {
    static_assert(sizeof(T) >= 4, "atomic updates need a type of 32 or 64 bits");
    typedef make_unsigned_t<T> Bits;
    const Bits wanted = as_type<Bits>(*expected);
    const Bits found = target::compare_and_swap((Bits*)object, wanted, as_type<Bits>(desired));
    *expected = as_type<T>(found);
    return found == wanted;
}

// What the processor has no instruction for is a loop of compare-and-swap.
#define UNIPOOL_ATOMIC(name, Operation, updated) \
    template <class T> \
    inline T name(volatile atomic<T>* object, typename atomic<T>::value_type operand, memory_order order) { \
        if constexpr (target::Operation::has<T>) { \
            return target::Operation::apply((T*)object, operand); \
        } else { \
            T old = atomic_load_explicit(object, order); \
            while (!atomic_compare_exchange_weak_explicit(object, &old, updated, order, order)) {} \
            return old; \
        } \
    }
UNIPOOL_ATOMIC(atomic_exchange_explicit, Exchange, operand)
UNIPOOL_ATOMIC(atomic_fetch_add_explicit, Add, old + operand)
UNIPOOL_ATOMIC(atomic_fetch_sub_explicit, Subtract, old - operand)
UNIPOOL_ATOMIC(atomic_fetch_and_explicit, And, old & operand)
UNIPOOL_ATOMIC(atomic_fetch_or_explicit, Or, old | operand)
UNIPOOL_ATOMIC(atomic_fetch_xor_explicit, Xor, old ^ operand)
UNIPOOL_ATOMIC(atomic_fetch_min_explicit, Min, min(old, operand))
UNIPOOL_ATOMIC(atomic_fetch_max_explicit, Max, max(old, operand))
UNIPOOL_ATOMIC(atomic_min_explicit, Min, min(old, operand))
UNIPOOL_ATOMIC(atomic_max_explicit, Max, max(old, operand))

}  // namespace metal
}  // namespace unipool
