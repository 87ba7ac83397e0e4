//! The GGUF format of ggml: typed metadata, a table of tensors and their aligned data.

mod blocks;
mod codebooks;
mod expanded;
mod read;
mod shards;
mod write;

pub use read::load_gguf_shard;
pub use shards::load_gguf;
use unipool_ir::Dtype;
pub use write::save_gguf;

use crate::Array;

const MAGIC: [u8; 4] = *b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;

const STRING: u32 = 8;
const LIST: u32 = 9;
/// How deep lists may lie within lists.
const MAX_NESTING: usize = 32;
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

/// The names of all types of tensors, in the order of their codes.
const TYPE_NAMES: &str = "\
    F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 \
    IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4 Q1_0";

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
    /// A list of vectors and lists.
    List(Vec<GgufValue>),
}
