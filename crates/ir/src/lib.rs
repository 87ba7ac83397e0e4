//! The vocabulary of unipool: dtypes, layouts, primitives and kernels.
