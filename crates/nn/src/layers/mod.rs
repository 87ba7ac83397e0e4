//! The layers. Their parameters have the names and layouts of MLX's, and start as `float32`.

mod attention;
mod conv;
mod linear;
mod norm;

pub use attention::{MultiHeadAttention, Rotary, TransformerLayer, join_heads, split_heads};
pub use conv::{Conv2d, avg_pool2d, max_pool2d};
pub use linear::{Embedding, Linear, Weight};
pub use norm::{LayerNorm, RmsNorm};
use unipool::{Array, Dtype, Result, ops, random};

/// Uniform weights whose sum over `inputs` terms has a spread that does not depend on that number.
fn initial(shape: &[usize], inputs: usize) -> Result<Array> {
    let bound = (inputs.max(1) as f64).sqrt().recip();
    random::uniform(-bound, bound, shape, Dtype::F32, None)
}

fn add_bias(x: Array, bias: Option<&Array>) -> Result<Array> {
    bias.map_or_else(|| Ok(x.clone()), |bias| ops::add(&x, bias))
}
