//! Layers against values worked out by hand. Those whose formulas Python calls are compared with MLX there.

use unipool::quantized::{Format, Mode};
use unipool::{Dtype, Result, ops, s};
use unipool_nn::*;

use crate::{alone, assert_close, floats, normal};

#[test]
fn convolutions_and_pools_of_each_rank() -> Result<()> {
    let _alone = alone();
    let (x, weight) = (floats(&[1.0, 2.0, 3.0], &[1, 3, 1]), floats(&[1.0, 10.0], &[1, 2, 1]));
    let plain = Conv1d { weight: weight.clone(), padding: [1], ..Conv1d::new(1, 1, [2])? };
    assert_close(&plain.forward(&x)?, &floats(&[10.0, 21.0, 32.0, 3.0], &[1, 4, 1]), 0.0);
    let up = ConvTranspose1d { weight, stride: [2], output_padding: [1], ..ConvTranspose1d::new(1, 1, [2])? };
    assert_close(&up.forward(&x)?, &floats(&[1.0, 10.0, 2.0, 20.0, 3.0, 30.0, 0.0], &[1, 7, 1]), 0.0);
    let pool = Pool { stride: [1], ..Pool::average([2]) };
    assert_close(&pool.forward(&x)?, &floats(&[1.5, 2.5], &[1, 2, 1]), 0.0);
    let adaptive = Sequential::new().layer(AdaptivePool::max([2])).layer(AdaptivePool::average([1]));
    assert_close(&adaptive.forward(&x)?, &floats(&[2.5], &[1, 1, 1]), 0.0);

    let volumes = Sequential::new()
        .layer(Conv3d { groups: 2, ..Conv3d::new(2, 6, [1, 2, 3])? })
        .layer(Pool::max([2, 2, 2]))
        .layer(ConvTranspose3d { stride: [1, 2, 3], ..ConvTranspose3d::new(6, 5, [2, 2, 2])? })
        .layer(Upsample::new(&[1.0, 0.5, 2.0], Interpolation::Linear));
    assert_eq!(volumes.forward(&normal(&[2, 4, 5, 6, 4]))?.shape(), [2, 3, 2, 10, 5]);
    assert!(volumes.forward(&x).is_err());
    Ok(())
}

#[test]
fn norms_standardize_their_own_axes() -> Result<()> {
    let _alone = alone();
    let x = normal(&[2, 3, 5, 6]) * 3.0 + 1.0;
    let runs = GroupNorm::new(2, 6, 1e-5)?;
    let interleaved = GroupNorm { interleaved: true, ..runs.clone() };
    for (y, group) in [
        (runs.forward(&x)?, s![1, ..., 3..]),
        (interleaved.forward(&x)?, s![1, ..., 1..;2]),
        (InstanceNorm::new(1e-5).forward(&x)?, s![1, ..., 4]),
        (BatchNorm::new(6, 1e-5)?.forward(&x)?, s![..., 4]),
    ] {
        let part = x.index(group)?;
        let expected = (&part - part.mean(.., false)?) / (part.var(.., false, 0.0)? + 1e-5).sqrt()?;
        assert_close(&y.index(group)?, &expected, 1e-5);
    }
    assert!(GroupNorm::new(4, 6, 1e-5)?.forward(&x).is_err());
    assert!(BatchNorm::new(1, 1e-5)?.forward(&x).is_err());
    assert!(BatchNorm::new(6, 1e-5)?.forward(&normal(&[1, 6])).is_err());
    Ok(())
}

#[test]
fn recurrent_layers_continue_from_a_state() -> Result<()> {
    let (_alone, x) = (alone(), normal(&[2, 5, 3]));
    let (rnn, gru, lstm) = (Rnn::new(3, 4)?, Gru::new(3, 4)?, Lstm::new(3, 4)?);
    assert!(rnn.parameters().keys().eq(["Whh", "Wxh", "bias"]));
    assert!(gru.parameters().keys().eq(["Wh", "Wx", "b", "bhn"]));
    assert!(lstm.parameters().keys().eq(["Wh", "Wx", "bias"]));
    let states = rnn.forward(&x, None)?;
    let before = states.index(s![.., 1])?;
    let sum = x.index(s![.., 2])?.inner(&rnn.input_weight)? + before.inner(&rnn.state_weight)?;
    assert_close(&states.index(s![.., 2])?, &(sum + rnn.bias.clone().unwrap()).tanh()?, 1e-6);
    assert_close(&rnn.forward(&x.index(s![.., 2..])?, Some(&before))?, &states.index(s![.., 2..])?, 1e-6);
    Ok(())
}

#[test]
fn slopes_and_dropped_channels() -> Result<()> {
    let _alone = alone();
    assert_close(&Prelu::new(2)?.forward(&floats(&[-4.0, 3.0], &[2]))?, &floats(&[-1.0, 3.0], &[2]), 0.0);
    let dropped = ChannelDropout::new(0.5, 2).forward(&ops::ones(&[8, 3, 3, 8], Dtype::F32)?)?;
    assert_close(&dropped.min([1, 2], false)?, &dropped.max([1, 2], false)?, 0.0);
    assert_eq!([dropped.min(.., false)?.item::<f32>()?, dropped.max(.., false)?.item()?], [0.0, 2.0]);
    assert!(ChannelDropout::new(0.5, 2).forward(&normal(&[3, 3])).is_err());
    Ok(())
}

#[test]
fn an_adapter_trains_alone_and_fuses() -> Result<()> {
    let (_alone, x) = (alone(), normal(&[16, 64]));
    for (format, tolerance) in [(None, 1e-5), (Some(Format::new(Mode::Affine, None, Some(8))?), 0.03)] {
        let mut base = Linear::new(64, 8)?;
        base.quantize(|_| format)?;
        let (mut layer, mut optimizer) = (LoraLinear::new(base.clone(), 2, 2.0)?, AdamW::new(0.01));
        assert_close(&layer.forward(&x)?, &base.forward(&x)?, 0.0);
        let zeros = ops::zeros(&[16, 8], Dtype::F32)?;
        let loss = |layer: &LoraLinear| losses::mean_squared_error(&layer.forward(&x)?, &zeros);
        let first = loss(&layer)?.item::<f32>()?;
        for _ in 0..20 {
            let (_, gradients) = layer.value_and_grad(loss)?;
            assert!(gradients.keys().eq(["lora_a", "lora_b"]));
            optimizer.update(&mut layer, &gradients)?;
        }
        assert!(loss(&layer)?.item::<f32>()? < 0.8 * first);
        assert_close(&layer.fuse()?.forward(&x)?, &layer.forward(&x)?, tolerance);
    }
    Ok(())
}
