//! Tests of the Rust API. `UNIPOOL_GPU` chooses the GPU that they use beside the CPU.

mod files;
mod graphs;
mod methods;
mod pool;
mod streams;
mod support;
mod transforms;
