//! Trains a small GPT on the bytes of a file, and lets it write. Run again, it resumes from its checkpoint.
//!
//!     cargo run --release --example gpt -- README.md

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use unipool::fast::Mask;
use unipool::transforms::compile;
use unipool::{Array, Dtype, Error, ErrorKind, Result, io, ops, random, s};
use unipool_nn::{
    AdamW, Embedding, LayerNorm, Module, Optimizer, Parameters, TransformerLayer, clip_gradient_norm, losses,
    read_checkpoint, schedules,
};

const CONTEXT: usize = 64;
const FEATURES: usize = 128;
const BATCH: usize = 16;
const SAVE_EVERY: usize = 100;

/// Trains a small GPT on the bytes of a file.
#[derive(Parser)]
struct Options {
    /// What to learn from
    text: PathBuf,
    /// Where the model and the optimizer are kept between runs
    #[arg(long, default_value = "gpt.safetensors")]
    checkpoint: PathBuf,
    /// The steps of the whole training, over which the learning rate falls
    #[arg(long, default_value_t = 1000)]
    steps: usize,
    /// Stop at this step, to resume later
    #[arg(long)]
    pause_at: Option<usize>,
}

#[derive(Clone, Module)]
struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    layers: Vec<TransformerLayer>,
    norm: LayerNorm,
}

impl Gpt {
    fn new() -> Result<Self> {
        Ok(Self {
            tokens: Embedding::new(256, FEATURES)?,
            positions: Embedding::new(CONTEXT, FEATURES)?,
            layers: (0..2)
                .map(|_| TransformerLayer::new(FEATURES, 4, 4 * FEATURES))
                .collect::<Result<_>>()?,
            norm: LayerNorm::new(FEATURES, 1e-5)?,
        })
    }

    /// For `bytes [batch, positions]`, the scores of the byte after each.
    fn forward(&self, bytes: &Array) -> Result<Array> {
        let places = ops::arange(0, bytes.shape()[1], 1, Dtype::I32)?;
        let mut x = self.tokens.forward(bytes)?.add(self.positions.forward(&places)?)?;
        for layer in &self.layers {
            x = layer.forward(&x, Mask::Causal, None)?;
        }
        self.tokens.as_linear(&self.norm.forward(&x)?)
    }

    fn continue_text(&self, text: &mut Vec<u8>, length: usize) -> Result<()> {
        for _ in 0..length {
            let recent = Array::from_slice(&text[text.len() - CONTEXT..], &[1, CONTEXT])?;
            let logits = self.forward(&recent)?.index(s![0, -1])?.divide(0.7)?;
            text.push(random::categorical(&logits, -1, None, None)?.item::<u32>()? as u8);
        }
        Ok(())
    }
}

/// One file holds all, so that an interrupted run cannot leave parts from different steps.
fn save(path: &Path, (model, optimizer): &(Gpt, AdamW), steps: usize) -> Result<()> {
    let mut arrays = Vec::from_iter(model.parameters());
    arrays.extend(optimizer.state().iter().map(|(name, value)| (format!("optimizer.{name}"), value.clone())));
    arrays.push(("steps".into(), Array::constant(steps as u64)?));
    io::save_safetensors(path, &arrays, &Default::default())
}

/// Returns the number of steps taken so far.
fn resume(path: &Path, (model, optimizer): &mut (Gpt, AdamW)) -> Result<usize> {
    let (mut weights, mut state) = (Parameters::new(), Parameters::new());
    for (name, value) in read_checkpoint(path)? {
        match name.strip_prefix("optimizer.") {
            Some(name) => state.insert(name.into(), value),
            None => weights.insert(name, value),
        };
    }
    let steps =
        weights.remove("steps").ok_or_else(|| complaint(path, "it is not a checkpoint of this program"))?;
    model.load_parameters(&weights)?;
    optimizer.set_state(state);
    Ok(steps.item::<u64>()? as usize)
}

fn complaint(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Value, format!("{}: {cause}", path.display()))
}

fn run(options: &Options) -> Result<()> {
    let mut text = std::fs::read(&options.text).map_err(|cause| complaint(&options.text, cause))?;
    if text.len() <= CONTEXT {
        return Err(complaint(&options.text, format!("it needs more than {CONTEXT} bytes")));
    }
    let bytes = Array::from_slice(&text, &[text.len()])?;
    random::seed(0)?;
    let mut state = (Gpt::new()?, AdamW::new(3e-3));
    let mut done = 0;
    if options.checkpoint.exists() {
        done = resume(&options.checkpoint, &mut state)?;
        eprintln!("resuming at step {done}");
    }

    let train = compile(|((model, optimizer), rows): &((Gpt, AdamW), Array)| {
        let (mut model, mut optimizer) = (model.clone(), optimizer.clone());
        let (inputs, targets) = (rows.index(s![.., ..-1])?, rows.index(s![.., 1..])?);
        let (loss, mut gradients) =
            model.value_and_grad(|model| losses::cross_entropy(&model.forward(&inputs)?, &targets))?;
        clip_gradient_norm(&mut gradients, 1.0)?;
        optimizer.update(&mut model, &gradients)?;
        Ok((loss, (model, optimizer)))
    });
    let warm_up = options.steps / 10;
    let schedule = schedules::warm_up(warm_up, schedules::cosine(options.steps - warm_up, 0.1));
    let end = options.steps.min(options.pause_at.unwrap_or(usize::MAX));
    let style =
        ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}, {eta} left").map_err(Error::external)?;
    let bar = ProgressBar::new(options.steps as u64).with_style(style).with_position(done as u64);
    for step in done..end {
        // A key for each step gives a resumed run the same batches.
        let key = random::key(step as u64)?;
        let starts = random::randint(0, text.len() - CONTEXT, &[BATCH, 1], Dtype::I64, Some(&key))?;
        let rows = bytes.index(s![starts.add(ops::arange(0, CONTEXT + 1, 1, Dtype::I64)?)?])?;
        state.1.set_rate_factor(schedule(step))?;
        let loss;
        (loss, state) = train(&(state, rows))?;
        let report = format!("loss {:.4}", loss.item::<f32>()?);
        if (step + 1).is_multiple_of(SAVE_EVERY) || step + 1 == end {
            save(&options.checkpoint, &state, step + 1)?;
            bar.suspend(|| eprintln!("saved step {}: {report}", step + 1));
        }
        bar.set_message(report);
        bar.inc(1);
    }
    bar.finish_and_clear();

    text.truncate(CONTEXT);
    state.0.continue_text(&mut text, 200)?;
    writeln!(std::io::stdout(), "{}", String::from_utf8_lossy(&text)).map_err(Error::external)
}

fn main() -> std::process::ExitCode {
    u8::from(run(&Options::parse()).inspect_err(|error| eprintln!("error: {error}")).is_err()).into()
}
