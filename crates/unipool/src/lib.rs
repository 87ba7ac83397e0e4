//! Lazy arrays in one memory pool that CPU and GPU share.
