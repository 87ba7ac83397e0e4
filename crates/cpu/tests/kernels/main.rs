//! The CPU kernels against plain loops. `UNIPOOL_SIMD` and `UNIPOOL_THREADS` pick what is tested.

mod functions;
mod fused;
mod harness;
mod matmul;
mod threads;
