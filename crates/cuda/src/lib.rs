//! The NVIDIA back end of unipool.
