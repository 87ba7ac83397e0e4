//! SIMD and threaded CPU kernels of unipool.
