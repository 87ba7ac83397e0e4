//! Arrays in files: npy, npz, safetensors and GGUF.
//!
//! Loading reads and checks the header; an array's bytes go straight into the pool, on all cores, when it
//! is evaluated. Saving writes a temporary file and renames it, so a failure leaves the old file whole.
//!
//! ```
//! use unipool::{Array, io};
//!
//! let folder = tempfile::tempdir().unwrap();
//! let path = folder.path().join("x.npy");
//! io::save_npy(&path, &Array::from_slice(&[1u8, 2, 3], &[3])?)?;
//! assert_eq!(io::load_npy(&path)?.to_vec::<u8>()?, [1, 2, 3]);
//! # Ok::<(), unipool::Error>(())
//! ```

mod gguf;
mod input;
mod npy;
mod npz;
mod output;
mod safetensors;

pub use gguf::{GgufValue, load_gguf, load_gguf_shard, save_gguf};
pub use input::Input;
pub(crate) use input::{MAX_HEADER, Reader};
pub use npy::{load_npy, save_npy};
pub use npz::{load_npz, load_npz_numbers, save_npz};
pub use output::Output;
pub(crate) use output::write_elements;

pub use self::safetensors::{load_safetensors, save_safetensors};

/// Names with values, in the order of the file.
pub type Named<T> = Vec<(String, T)>;

#[cfg(target_endian = "big")]
compile_error!("the file formats and GPU back ends assume a little-endian host");
