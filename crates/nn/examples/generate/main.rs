//! Streams text from a Llama-family model, and says how near that comes to the speed of the memory.
//!
//!     cargo run --release --example generate -- "Why is the sky blue?"

mod config;
#[path = "../common/hub.rs"]
mod hub;
mod llama;
mod text;
#[path = "../common/tokenizer.rs"]
mod tokenizer;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use unipool::{Array, Device, Dtype, inspect, random};
use unipool_nn::{KvCache, Module};

use crate::config::Config;
use crate::llama::Llama;
use crate::text::Tokenizer;

/// A token is thousands of small allocations that another thread frees, which glibc is slow at.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The most tokens of a prompt that are computed together, which bounds the memory for activations.
const PROMPT_STEP: usize = 2048;

/// Streams text from a Llama-family model.
#[derive(Parser)]
struct Options {
    /// What to ask the model
    prompt: String,
    /// A model on the Hugging Face hub, or a folder; plain, or quantized by mlx-lm
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The most tokens to generate
    #[arg(long, default_value_t = 256)]
    max_tokens: usize,
    /// Zero takes the likeliest token each time
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// Continue the prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,
    /// Compute in float32, whatever the checkpoint holds
    #[arg(long)]
    float32: bool,
    /// Use the CPU, even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Print the numbers of the prompt's tokens and of the new ones, instead of text
    #[arg(long)]
    ids: bool,
    /// For timing: generate this many times, and carry on past the end of the answer
    #[arg(long)]
    runs: Option<usize>,
}

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: &Options) -> Result<()> {
    if !(0.0..f64::INFINITY).contains(&options.temperature) {
        return Err(format!("the temperature must be zero or more, not {}", options.temperature).into());
    }
    let device = if options.cpu || !Device::Gpu.is_available() { Device::Cpu } else { Device::Gpu };
    unipool::set_default_device(device)?;
    let folder = hub::locate(&options.model)?;
    let (config, tokenizer) = (Config::read(&folder)?, Tokenizer::read(&folder)?);
    let prompt = tokenizer.encode(&options.prompt, !options.raw)?;
    let mut model = Llama::load(&config, &folder)?;
    if options.float32 {
        model.set_dtype(Dtype::F32)?;
    }
    model.eval()?;
    options.seed.map(random::seed).transpose()?;
    for _ in 0..options.runs.unwrap_or(1) {
        generate(&model, &tokenizer, &prompt, options)?.report(device)?;
    }
    Ok(())
}

fn generate(model: &Llama, tokenizer: &Tokenizer, prompt: &[u32], options: &Options) -> Result<Speed> {
    let (mut caches, mut out) = (model.new_caches(), std::io::stdout().lock());
    let next = |tokens: &Array, caches: &mut [KvCache]| -> Result<Array> {
        let logits = model.next_logits(tokens, caches)?;
        let token = if options.temperature == 0.0 {
            logits.argmax(Some(-1), false)?
        } else {
            random::categorical(&(logits.astype(Dtype::F32)? / options.temperature), -1, None, None)?
        };
        unipool::async_eval([&token])?;
        Ok(token)
    };
    if options.ids {
        writeln!(out, "{prompt:?}")?;
    }

    let start = Instant::now();
    let mut pieces = prompt.chunks(PROMPT_STEP).map(|piece| Array::from_slice(piece, &[1, piece.len()]));
    let last = pieces.next_back().ok_or("the prompt is empty")??;
    for piece in pieces {
        model.next_logits(&piece?, &mut caches)?;
        unipool::eval(caches.iter().flat_map(KvCache::arrays))?;
    }
    let mut token = next(&last, &mut caches)?;
    token.eval()?;
    let prompt_seconds = start.elapsed().as_secs_f64();

    let (start, mut answer, mut shown, mut steps) = (Instant::now(), Vec::new(), 0, 0);
    while answer.len() < options.max_tokens {
        // The following token is recorded while this one is computed.
        let is_last = answer.len() + 1 == options.max_tokens;
        let following = if is_last { token.clone() } else { next(&token, &mut caches)? };
        let id = std::mem::replace(&mut token, following).item::<u32>()?;
        steps = answer.len();
        if options.runs.is_none() && tokenizer.ends_answer(id) {
            break;
        }
        answer.push(id);
        if !options.ids {
            let text = tokenizer.decode(&answer)?;
            out.write_all(text.get(shown..).unwrap_or_default())?;
            out.flush()?;
            shown = text.len();
        }
    }
    let decode_seconds = start.elapsed().as_secs_f64();
    token.eval()?;
    if options.ids { writeln!(out, "{answer:?}") } else { writeln!(out) }?;
    let bytes = model.bytes_per_token(&caches, prompt.len() + steps / 2);
    Ok(Speed { prompt: (prompt.len(), prompt_seconds), decode: (steps, decode_seconds), bytes })
}

/// Tokens and the seconds that they took, and what one decoded token reads.
struct Speed {
    prompt: (usize, f64),
    decode: (usize, f64),
    bytes: usize,
}

impl Speed {
    fn report(&self, device: Device) -> Result<()> {
        let [prompt, decode] = [self.prompt, self.decode].map(|(tokens, seconds)| tokens as f64 / seconds);
        eprintln!("prompt: {} tokens, {prompt:.1} tokens/s", self.prompt.0);
        if self.decode.0 > 0 {
            let (used, limit) = (decode * self.bytes as f64, inspect::bandwidth(device)?);
            eprintln!(
                "decode: {} tokens, {decode:.1} tokens/s, {:.1} GB/s, {:.0}% of the {}'s memory bandwidth",
                self.decode.0,
                used / 1e9,
                100.0 * used / limit,
                if device == Device::Cpu { "CPU" } else { "GPU" },
            );
        }
        Ok(())
    }
}
