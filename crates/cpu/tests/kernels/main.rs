//! The CPU kernels against plain loops. `UNIPOOL_SIMD` and `UNIPOOL_THREADS` pick what is tested.

mod attention;
mod conv;
mod functions;
mod fused;
mod harness;
mod index;
mod linear;
mod matmul;
mod ordering;
mod quantized;
mod threads;
