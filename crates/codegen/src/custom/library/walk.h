// A pointer into an input that a loop advances and subscripts, as `pointers.rs` rewrites it.

namespace unipool {

template <class Pointer> struct Walk {
    // A recurrence has few threads, which would wait for memory at every step.
    static constexpr long STEPS_AHEAD = 6;
    const Pointer start;
    long offset = 0;
    mutable long latest = 0;

    template <class Index> auto& operator[](Index index) const { return latest = index, (start + offset)[index]; }

    void operator+=(long step) {
        offset += step;
        target::prefetch(start + (offset + latest + STEPS_AHEAD * step));
    }
};

}  // namespace unipool
