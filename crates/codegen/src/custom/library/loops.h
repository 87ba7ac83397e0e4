// Runs a threadgroup whose threads never wait for each other, one after another.

namespace unipool {
namespace target {

template <class Body> inline void run_threadgroup(const detail::Threadgroup& group, char*, Body body) {
    for (uint z = 0, first = 0; z < group.size.z; ++z) {
        for (uint y = 0; y < group.size.y; ++y, first += group.size.x) {
            for (uint x = 0; x < group.size.x; ++x) body(detail::Thread{group, first + x, {x, y, z}});
        }
    }
}

}  // namespace target
}  // namespace unipool
