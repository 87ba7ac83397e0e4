//! The GGUF format of ggml: typed metadata, a table of tensors and their aligned data.

mod blocks;
mod read;
mod write;

pub use read::load_gguf;
use unipool_ir::Dtype;
pub use write::save_gguf;

use crate::Array;

const MAGIC: [u8; 4] = *b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;

const STRING: u32 = 8;
const LIST: u32 = 9;
/// The codes of numbers in metadata.
const VALUE_TYPES: [(u32, Dtype); 11] = {
    use Dtype::*;
    [
        (0, U8),
        (1, I8),
        (2, U16),
        (3, I16),
        (4, U32),
        (5, I32),
        (6, F32),
        (7, Bool),
        (10, U64),
        (11, I64),
        (12, F64),
    ]
};
/// The codes of tensors that are not quantized.
const TENSOR_TYPES: [(u32, Dtype); 8] = {
    use Dtype::*;
    [(0, F32), (1, F16), (24, I8), (25, I16), (26, I32), (27, I64), (28, F64), (30, BF16)]
};

fn dtype_of(table: &[(u32, Dtype)], code: u32) -> Option<Dtype> {
    table.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
}

fn code_of(table: &[(u32, Dtype)], dtype: Dtype) -> Option<u32> {
    table.iter().find(|entry| entry.1 == dtype).map(|entry| entry.0)
}

/// The names of the scales and biases that go with packed weights.
fn companions(name: &str) -> [String; 2] {
    ["scales", "biases"].map(|part| format!("{}.{part}", name.strip_suffix(".weight").unwrap_or(name)))
}

/// A value in the metadata of a GGUF file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum GgufValue {
    /// A number, or a vector of them.
    Array(Array),
    /// Text.
    String(String),
    /// A list of texts.
    Strings(Vec<String>),
}
