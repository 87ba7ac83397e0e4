// Where a thread lies. As in Metal, the grid is exact: the threadgroups at its far edges are smaller, and number
// their threads by their own size.

namespace unipool {
namespace detail {

struct Geometry {
    packed_uint3 threads, threads_per_group, groups;
};

constexpr uint volume(uint3 size) { return size.x * size.y * size.z; }

inline uint3 unflatten(uint index, uint3 size) {
    if (size.y * size.z == 1) return {index, 0, 0};
    const uint row = index / size.x, layer = row / size.y;
    return {index - row * size.x, row - layer * size.y, layer};
}

struct Threadgroup {
    Geometry grid;
    uint3 position, origin, size;

    Threadgroup(const Geometry& grid, uint index)
        : grid(grid),
          position(unflatten(index, grid.groups)),
          origin(position * grid.threads_per_group),
          size(min(grid.threads_per_group, grid.threads - origin)) {}
};

// It has a function for each attribute that a kernel may name.
struct Thread {
    const Threadgroup& group;
    uint index;
    uint3 position;

    uint3 thread_position_in_grid() const { return group.origin + position; }
    uint3 thread_position_in_threadgroup() const { return position; }
    uint3 threadgroup_position_in_grid() const { return group.position; }
    uint3 threads_per_grid() const { return group.grid.threads; }
    uint3 threads_per_threadgroup() const { return group.size; }
    uint3 threadgroups_per_grid() const { return group.grid.groups; }
    uint3 dispatch_threads_per_threadgroup() const { return group.grid.threads_per_group; }
    uint thread_index_in_threadgroup() const { return index; }
    uint thread_index_in_simdgroup() const { return index % 32; }
    uint thread_index_in_quadgroup() const { return index % 4; }
    uint simdgroup_index_in_threadgroup() const { return index / 32; }
    uint quadgroup_index_in_threadgroup() const { return index / 4; }
    uint simdgroups_per_threadgroup() const { return (volume(group.size) + 31) / 32; }
    uint quadgroups_per_threadgroup() const { return (volume(group.size) + 3) / 4; }
    uint dispatch_simdgroups_per_threadgroup() const { return (volume(group.grid.threads_per_group) + 31) / 32; }
    uint dispatch_quadgroups_per_threadgroup() const { return (volume(group.grid.threads_per_group) + 3) / 4; }
    uint threads_per_simdgroup() const { return 32; }
    uint thread_execution_width() const { return 32; }
};

// Runs thread `index` of a threadgroup, if it has so many.
template <class Body> inline void run_thread(const Threadgroup& group, uint index, Body body) {
    if (index < volume(group.size)) body(Thread{group, index, unflatten(index, group.size)});
}

}  // namespace detail
}  // namespace unipool
