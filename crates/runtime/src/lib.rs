//! The memory pool, streams and back-end interface of unipool.
