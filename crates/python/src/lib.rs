//! The Python module of unipool.
