//! The Metal and Vulkan back end of unipool.
