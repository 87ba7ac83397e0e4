//! Sentence embeddings from a BERT model. Prints a line of JSON for each sentence, and how alike they are.
//!
//!     cargo run --release --example embed -- "A cat sleeps." "The kitten naps." "Stocks fell."

#[path = "common/hub.rs"]
mod hub;
#[path = "common/tokenizer.rs"]
mod tokenizer;

use std::io::Write;
use std::path::Path;

use clap::Parser;
use kitoken::Kitoken;
use serde::Deserialize;
use unipool::fast::Mask;
use unipool::{Array, Dtype, ops, s};
use unipool_nn::{Embedding, LayerNorm, Linear, Module, gelu, join_heads, read_checkpoint, split_heads};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Embeds sentences as the mean of a BERT model's last layer, scaled to length one.
#[derive(Parser)]
struct Options {
    /// The texts
    #[arg(required = true)]
    sentences: Vec<String>,
    /// A model on the Hugging Face hub, or a folder
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// Longer texts are cut to this many tokens, with a warning
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(2..))]
    max_tokens: u16,
}

#[derive(Deserialize)]
struct Config {
    model_type: String,
    hidden_act: String,
    vocab_size: usize,
    type_vocab_size: usize,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    layer_norm_eps: f64,
}

/// A projection that is added to the input of its block, and normalised.
#[derive(Clone, Module)]
struct Output {
    dense: Linear,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
}

impl Output {
    fn forward(&self, x: &Array, residual: &Array) -> unipool::Result<Array> {
        self.norm.forward(&self.dense.forward(x)?.add(residual)?)
    }
}

#[derive(Clone, Module)]
struct Layer {
    #[module(rename = "attention.self.query")]
    query: Linear,
    #[module(rename = "attention.self.key")]
    key: Linear,
    #[module(rename = "attention.self.value")]
    value: Linear,
    #[module(rename = "attention.output")]
    attended: Output,
    #[module(rename = "intermediate.dense")]
    intermediate: Linear,
    output: Output,
    heads: usize,
}

impl Layer {
    fn forward(&self, x: &Array, mask: Mask) -> unipool::Result<Array> {
        let project = |layer: &Linear| split_heads(&layer.forward(x)?, self.heads);
        let (q, k, v) = (project(&self.query)?, project(&self.key)?, project(&self.value)?);
        let options = unipool::fast::AttentionOptions { mask, ..Default::default() };
        let scale = (q.shape()[3] as f64).sqrt().recip();
        let mixed = unipool::fast::scaled_dot_product_attention(&q, &k, &v, scale, options)?;
        let x = self.attended.forward(&join_heads(&mixed)?, x)?;
        self.output.forward(&gelu(&self.intermediate.forward(&x)?)?, &x)
    }
}

#[derive(Clone, Module)]
struct Bert {
    #[module(rename = "embeddings.word_embeddings")]
    words: Embedding,
    #[module(rename = "embeddings.position_embeddings")]
    positions: Embedding,
    #[module(rename = "embeddings.token_type_embeddings")]
    types: Embedding,
    #[module(rename = "embeddings.LayerNorm")]
    norm: LayerNorm,
    #[module(rename = "encoder.layer")]
    layers: Vec<Layer>,
}

impl Bert {
    fn load(config: &Config, folder: &Path) -> unipool::Result<Self> {
        let features = config.hidden_size;
        let norm = LayerNorm::new(features, config.layer_norm_eps)?;
        let square = Linear::new(features, features)?;
        let layer = Layer {
            query: square.clone(),
            key: square.clone(),
            value: square.clone(),
            attended: Output { dense: square, norm: norm.clone() },
            intermediate: Linear::new(features, config.intermediate_size)?,
            output: Output { dense: Linear::new(config.intermediate_size, features)?, norm: norm.clone() },
            heads: config.num_attention_heads,
        };
        let mut model = Self {
            words: Embedding::new(config.vocab_size, features)?,
            positions: Embedding::new(config.max_position_embeddings, features)?,
            types: Embedding::new(config.type_vocab_size, features)?,
            norm,
            layers: vec![layer; config.num_hidden_layers],
        };
        let mut weights = read_checkpoint(folder)?;
        weights.retain(|name, _| !name.starts_with("pooler.") && name != "embeddings.position_ids");
        model.load_parameters(&weights).map(|()| model)
    }

    /// A unit vector for each row of `tokens [batch, positions]`, of which only the `present` ones count.
    fn embed(&self, tokens: &Array, present: &Array) -> unipool::Result<Array> {
        let places = self.positions.forward(&ops::arange(0, tokens.shape()[1], 1, Dtype::I32)?)?;
        let first_type = self.types.forward(&Array::constant(0)?)?;
        let mut x = self.norm.forward(&self.words.forward(tokens)?.add(places)?.add(first_type)?)?;
        let mask = present.expand_dims([1, 2])?;
        for layer in &self.layers {
            x = layer.forward(&x, Mask::Array(&mask))?;
        }
        let sums = x.astype(Dtype::F32)?.multiply(present.expand_dims(-1)?)?.sum(1, false)?;
        sums.multiply(sums.square()?.sum(-1, true)?.rsqrt()?)
    }
}

/// The tokens of each sentence between `[CLS]` and `[SEP]`, padded, and which are not padding.
fn tokenize(tokenizer: &Kitoken, sentences: &[String], limit: usize) -> Result<(Array, Array)> {
    let encode = |text: &str| {
        tokenizer.encode(text, true).map_err(|cause| format!("cannot encode {text:?}: {cause:?}"))
    };
    let mut rows = Vec::new();
    for (number, sentence) in (1..).zip(sentences) {
        let mut tokens = encode(sentence)?;
        if tokens.len() + 2 > limit {
            eprintln!("warning: sentence {number} is cut to {limit} tokens");
            tokens.truncate(limit.saturating_sub(2));
        }
        rows.push([encode("[CLS]")?, tokens, encode("[SEP]")?].concat());
    }
    let shape = [rows.len(), rows.iter().map(Vec::len).max().unwrap_or(0)];
    let places = || rows.iter().flat_map(|row| (0..shape[1]).map(|place| row.get(place).copied()));
    let tokens = Array::from_slice(&Vec::from_iter(places().map(Option::unwrap_or_default)), &shape)?;
    Ok((tokens, Array::from_slice(&Vec::from_iter(places().map(|token| token.is_some())), &shape)?))
}

fn run(options: &Options) -> Result<()> {
    let folder = hub::locate(&options.model)?;
    let config = std::fs::read(folder.join("config.json"))
        .map_err(|cause| format!("cannot read config.json: {cause}"))?;
    let config: Config = serde_json::from_slice(&config).map_err(|cause| format!("config.json: {cause}"))?;
    if config.model_type != "bert" || config.hidden_act != "gelu" {
        return Err(
            format!("it runs bert with gelu, not {} with {}", config.model_type, config.hidden_act).into()
        );
    }
    let tokenizer = tokenizer::read(&folder)?;
    let limit = config.max_position_embeddings.min(options.max_tokens.into());
    let (tokens, present) = tokenize(&tokenizer, &options.sentences, limit)?;
    let vectors = Bert::load(&config, &folder)?.embed(&tokens, &present)?;
    let likeness = vectors.matmul(&vectors.index(s![0])?)?.to_vec::<f32>()?;
    for (row, sentence) in options.sentences.iter().enumerate() {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&vectors.index(s![row])?.to_vec::<f32>()?)?)?;
        eprintln!("{:6.3} like the first: {sentence}", likeness[row]);
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    u8::from(run(&Options::parse()).inspect_err(|error| eprintln!("error: {error}")).is_err()).into()
}
