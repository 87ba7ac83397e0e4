//! What the CUDA and WGSL kernel generators of unipool share.
