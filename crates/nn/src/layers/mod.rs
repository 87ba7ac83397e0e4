//! The layers. Their parameters have the names and layouts of MLX's, and start as `float32`.

mod attention;
mod channel_norm;
mod conv;
mod dropout;
mod linear;
mod lora;
mod norm;
mod pool;
mod prelu;
mod recurrent;
mod upsample;

pub use attention::*;
pub use channel_norm::*;
pub use conv::*;
pub use dropout::*;
pub use linear::*;
pub use lora::*;
pub use norm::*;
pub use pool::*;
pub use prelu::*;
pub use recurrent::*;
use unipool::{Array, Dtype, Result, random};
pub use upsample::*;

/// Uniform weights whose sum over `inputs` terms has a spread that does not depend on that number.
fn initial(shape: &[usize], inputs: usize) -> Result<Array> {
    let bound = (inputs.max(1) as f64).sqrt().recip();
    random::uniform(-bound, bound, shape, Dtype::F32, None)
}

fn add_bias(x: Array, bias: Option<&Array>) -> Result<Array> {
    bias.map_or_else(|| Ok(x.clone()), |bias| x.add(bias))
}
