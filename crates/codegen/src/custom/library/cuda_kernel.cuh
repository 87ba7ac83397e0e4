// What users' kernels can count on with no file included. The integers are those of NVIDIA's own headers.

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
struct alignas(8) complex64_t { float real, imag; };

#define WARP_SIZE 32

#ifndef INFINITY
#define INFINITY __uint_as_float(0x7f800000)
#define NAN __uint_as_float(0x7fc00000)
#endif

template <class Number> struct PerAxis {
    Number items[10];
    __device__ const Number* data() const { return items; }
    __device__ operator const Number*() const { return items; }
};
typedef PerAxis<int32_t> Shape;
typedef PerAxis<int64_t> Strides;

__device__ inline int64_t elem_to_loc(int64_t place, const int32_t* shape, const int64_t* strides, int ndim) {
    int64_t location = 0;
    for (int axis = ndim - 1; axis >= 0; place /= shape[axis--]) location += place % shape[axis] * strides[axis];
    return location;
}

// A 16-bit float that computes as a `float`.
#define UNIPOOL_NARROW_FLOAT(Name, widen, narrow, ptx) \
    struct Name { \
        uint16_t bits; \
        Name() = default; \
        __device__ Name(float x) { asm("cvt.rn." ptx ".f32 %0, %1;" : "=h"(bits) : "f"(x)); } \
        __device__ operator float() const { \
            float x = __uint_as_float(uint32_t(bits) << 16); \
            if (ptx[0] == 'f') asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); \
            return x; \
        } \
        __device__ Name& operator+=(float x) { return *this = *this + x; } \
        __device__ Name& operator-=(float x) { return *this = *this - x; } \
        __device__ Name& operator*=(float x) { return *this = *this * x; } \
        __device__ Name& operator/=(float x) { return *this = *this / x; } \
    }; \
    __device__ inline float widen(Name x) { return x; } \
    __device__ inline Name narrow(float x) { return x; }

#define UNIPOOL_COOPERATIVE_GROUPS \
    namespace cooperative_groups { \
    struct thread_block { \
        __device__ static unsigned thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; } \
        __device__ static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; } \
        __device__ static unsigned size() { return num_threads(); } \
        __device__ static dim3 group_index() { return blockIdx; } \
        __device__ static dim3 thread_index() { return threadIdx; } \
        __device__ static dim3 dim_threads() { return blockDim; } \
        __device__ static void sync() { __syncthreads(); } \
    }; \
    struct grid_group { \
        __device__ static uint64_t block_rank() { return (uint64_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; } \
        __device__ static uint64_t num_blocks() { return uint64_t(gridDim.x) * gridDim.y * gridDim.z; } \
        __device__ static uint64_t thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); } \
        __device__ static uint64_t num_threads() { return num_blocks() * thread_block::size(); } \
        __device__ static uint64_t size() { return num_threads(); } \
        __device__ static dim3 block_index() { return blockIdx; } \
    }; \
    __device__ inline thread_block this_thread_block() { return {}; } \
    __device__ inline grid_group this_grid() { return {}; } \
    }

