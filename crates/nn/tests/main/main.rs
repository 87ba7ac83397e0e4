//! Modules, checkpoints, the cache and the optimizers. `tests/test_rust_models.py` compares the examples with MLX.

mod layers;
mod training;

use std::sync::{Mutex, MutexGuard, PoisonError};

use unipool::fast::Mask;
use unipool::quantized::{Format, Mode};
use unipool::transforms::compile;
use unipool::{Array, Device, Dtype, Result, ops, pool, random};
use unipool_nn::*;

/// Keeps other tests off the process-wide counters.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    unipool::set_default_device(Device::Cpu).unwrap();
    random::seed(1).unwrap();
    turn
}

fn normal(shape: &[usize]) -> Array {
    random::normal(shape, Dtype::F32, None).unwrap()
}

fn floats(values: &[f32], shape: &[usize]) -> Array {
    Array::from_slice(values, shape).unwrap()
}

#[track_caller]
fn assert_close(got: &Array, want: &Array, tolerance: f32) {
    assert_eq!(got.shape(), want.shape());
    let error = ops::max(&ops::abs(got - want).unwrap(), .., false).unwrap().item::<f32>().unwrap();
    assert!(error <= tolerance, "{got} is not {want}");
}

#[derive(Clone, Module)]
struct Model<Head> {
    embedding: Embedding,
    layers: Vec<TransformerLayer>,
    head: Head,
    #[module(skip)]
    activation: fn(&Array) -> Result<Array>,
}

impl Model<Linear> {
    fn new(layers: usize, tokens: usize) -> Result<Self> {
        let layer = |_| {
            let rotary = Some(Rotary::new(16, 100.0));
            let attention = MultiHeadAttention { rotary, ..MultiHeadAttention::grouped(64, 4, 2)? };
            Ok(TransformerLayer { attention, ..TransformerLayer::new(64, 4, 128)? })
        };
        let layers = (0..layers).map(layer).collect::<Result<_>>()?;
        Ok(Self {
            embedding: Embedding::new(10, 64)?,
            layers,
            head: Linear::new(64, tokens)?,
            activation: silu,
        })
    }

    fn forward(&self, tokens: &Array, caches: &mut [KvCache]) -> Result<Array> {
        let (mut x, mut caches) = (self.embedding.forward(tokens)?, caches.iter_mut());
        for layer in &self.layers {
            x = layer.forward(&x, Mask::Causal, caches.next())?;
        }
        self.head.forward(&(self.activation)(&x)?)
    }
}

fn tokens(count: usize) -> Array {
    random::randint(0, 10, &[2, count], Dtype::I32, None).unwrap()
}

#[test]
fn checkpoints_come_back_plain_and_quantized() -> Result<()> {
    let (_alone, folder, input) = (alone(), tempfile::tempdir().unwrap(), tokens(5));
    for (name, format) in
        [("a.npz", None), ("model.safetensors", Some(Format::new(Mode::Affine, None, Some(8))?))]
    {
        let (mut saved, mut loaded) = (Model::new(2, 10)?, Model::new(2, 10)?);
        let plain = saved.forward(&input, &mut [])?;
        saved.quantize(|_| format)?;
        loaded.quantize(|_| format)?;
        saved.save(folder.path().join(name))?;
        loaded.load(folder.path().join(name))?;
        assert_eq!(loaded.parameters().contains_key("layers.1.attention.key_proj.scales"), format.is_some());
        assert_eq!(loaded.trainable_parameters().contains_key("head.weight"), format.is_none());
        assert_close(&loaded.forward(&input, &mut [])?, &saved.forward(&input, &mut [])?, 0.0);
        assert_close(&loaded.forward(&input, &mut [])?, &plain, 0.02);
    }
    Ok(())
}

#[test]
fn a_checkpoint_that_does_not_fit_is_refused_with_its_names() -> Result<()> {
    let (_alone, mut model) = (alone(), Model::new(1, 10)?);
    let (before, mut weights) = (model.parameters(), Model::new(1, 11)?.parameters());
    weights.remove("layers.0.ln1.bias");
    weights.insert("stray".into(), normal(&[1]));
    weights.insert("layers.0.ln2.bias".into(), ops::zeros(&[64], Dtype::U8)?);
    let message = model.load_parameters(&weights).unwrap_err().to_string();
    for part in [
        "Missing: layers.0.ln1.bias.",
        "Extra: stray.",
        "head.weight is (11,64), not (10,64)",
        "ln2.bias is uint8",
    ] {
        assert!(message.contains(part), "{message}");
    }
    assert!(model.parameters().iter().all(|(name, value)| value.id() == before[name].id()));
    let too_wide = Format::new(Mode::Affine, Some(128), None)?;
    assert!(model.quantize(|_| Some(too_wide)).unwrap_err().to_string().contains("\"embedding\""));
    Ok(())
}

#[test]
fn decoding_with_a_cache_matches_the_whole_sequence() -> Result<()> {
    let (_alone, model, input) = (alone(), Model::new(2, 10)?, tokens(260));
    let (mut caches, mut pieces) = (vec![KvCache::default(); 2], Vec::new());
    for piece in ops::split_at(&input, &[254, 255, 256, 257], 1)? {
        pieces.push(model.forward(&piece, &mut caches)?);
    }
    assert_close(&ops::concatenate(&pieces, 1)?, &model.forward(&input, &mut [])?, 1e-5);
    assert!(caches[0].append(&normal(&[1, 2, 1, 16]), &normal(&[1, 2, 1, 16])).is_err());
    assert_eq!(caches[0].len(), 260);
    Ok(())
}

#[test]
fn the_cache_is_updated_in_place() -> Result<()> {
    let (_alone, mut cache, new) = (alone(), KvCache::default(), normal(&[1, 8, 1, 128]));
    cache.append(&new, &new)?;
    unipool::eval(cache.arrays())?;
    pool::reset_stats();
    pool::reset_peak_memory();
    let before = pool::active_memory();
    for length in 2..20 {
        let (keys, values) = cache.append(&new, &new)?;
        assert_eq!(keys.shape(), [1, 8, length, 128]);
        unipool::eval([&keys, &values])?;
    }
    assert_eq!(pool::stats().copied_bytes, 0);
    assert!(pool::peak_memory() < before + cache.arrays().next().unwrap().nbytes() / 2);
    Ok(())
}

/// The values after each of two steps from one, with the gradients 0.5 and -2.
fn two_steps(mut optimizer: impl Optimizer + Clone) -> Result<[f32; 2]> {
    let (mut model, mut resumed) = (vec![floats(&[1.0], &[])], optimizer.clone());
    optimizer.update(&mut model, &[("0".into(), floats(&[0.5], &[]))].into())?;
    let first = model[0].item()?;
    resumed.set_state(optimizer.state().clone());
    assert!(resumed.update(&mut model, &[("0".into(), normal(&[2]))].into()).is_err());
    resumed.update(&mut model, &[("0".into(), floats(&[-2.0], &[]))].into())?;
    Ok([first, model[0].item()?])
}

#[test]
fn optimizers_follow_their_formulas() -> Result<()> {
    let (_alone, mut sgd) = (alone(), Sgd::new(0.1));
    (sgd.momentum, sgd.weight_decay) = (0.9, 0.5);
    assert_close(
        &floats(&two_steps(sgd)?, &[2]),
        &floats(&[0.9, 0.9 - 0.1 * (0.9 - 2.0 + 0.45)], &[2]),
        1e-6,
    );
    let (mean, square) = ((0.045 - 0.2) / 0.19, (0.999f32 * 0.25 + 4.0) / 1.999);
    let adam = [0.899, 0.899 * 0.999 - 0.1 * mean / square.sqrt()];
    assert_close(&floats(&two_steps(AdamW::new(0.1))?, &[2]), &floats(&adam, &[2]), 1e-6);
    let mut gradients =
        Parameters::from([("a".into(), floats(&[3.0], &[1])), ("b".into(), floats(&[4.0], &[1]))]);
    assert_eq!(clip_gradient_norm(&mut gradients, 2.5)?.item::<f32>()?, 5.0);
    assert_eq!(gradients["b"].item::<f32>()?, 2.0);
    Ok(())
}

#[test]
fn a_compiled_step_trains_a_transformer_and_notices_new_settings() -> Result<()> {
    let (_alone, input) = (alone(), tokens(12));
    let step = compile(|(model, optimizer): &(Model<Linear>, AdamW)| {
        let (mut model, mut optimizer) = (model.clone(), optimizer.clone());
        let (loss, gradients) =
            model.value_and_grad(|model| losses::cross_entropy(&model.forward(&input, &mut [])?, &input))?;
        optimizer.update(&mut model, &gradients)?;
        Ok((loss, (model, optimizer)))
    });
    let (first, mut state) = step(&(Model::new(1, 10)?, AdamW::new(0.01)))?;
    for _ in 0..20 {
        state = step(&state)?.1;
    }
    let last = step(&state)?.0.item::<f32>()?;
    assert!(last < first.item::<f32>()? / 10.0);
    state.0.activation = relu;
    assert_ne!(step(&state)?.0.item::<f32>()?, last);
    Ok(())
}

#[test]
fn losses_pooling_and_activations_have_their_values() -> Result<()> {
    let (_alone, x, y) = (alone(), floats(&[0.0, 2.0], &[2]), floats(&[1.0, 0.0], &[2]));
    let scalar = |value: f32| floats(&[value], &[]);
    assert_close(&losses::mean_squared_error(&x, &y)?, &scalar(2.5), 0.0);
    assert_close(&losses::mean_absolute_error(&x, &y)?, &scalar(1.5), 0.0);
    assert_close(
        &losses::binary_cross_entropy(&x, &y)?,
        &scalar((2f32.ln() + 2f32.exp().ln_1p()) / 2.0),
        1e-6,
    );
    assert!(losses::mean_squared_error(&x, &floats(&[1.0, 0.0], &[2, 1])).is_err());
    assert_close(&gelu(&x)?, &floats(&[0.0, 1.954_499_7], &[2]), 1e-6);
    assert_close(&log_softmax(&x, 0)?, &(&x - 2f32.exp().ln_1p()), 1e-6);
    assert_close(&log_softmax(&floats(&[1e8; 2], &[2]), 0)?, &floats(&[-(2f32.ln()); 2], &[2]), 1e-6);
    let image = ops::reshape(&ops::arange(0, 15, 1, Dtype::F32)?, &[1, 3, 5, 1])?;
    assert_close(&max_pool2d(&image, [2, 2])?, &floats(&[6.0, 8.0], &[1, 1, 2, 1]), 0.0);
    assert_close(&avg_pool2d(&image, [2, 2])?, &floats(&[3.0, 5.0], &[1, 1, 2, 1]), 0.0);
    let dropped = dropout(&ops::ones(&[10_000], Dtype::F32)?, 0.75)?;
    assert_close(&ops::max(&dropped, .., false)?, &scalar(4.0), 0.0);
    assert_close(&ops::mean(&dropped, .., false)?, &scalar(1.0), 0.1);
    Ok(())
}
