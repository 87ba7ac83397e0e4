//! Modes, statistics, freezing, and rates that change.

use std::cell::Cell;

use unipool::transforms::compile;
use unipool::{Array, Result, pool};
use unipool_nn::*;

use crate::{alone, assert_close, floats, normal, two_steps};

#[test]
fn statistics_follow_training_plain_or_compiled_and_stay_in_evaluation() -> Result<()> {
    let (_alone, x) = (alone(), floats(&[1.0, 5.0], &[2, 1]));
    let fresh = Sequential::new().layer(BatchNorm::new(1, 0.0)?).layer(Dropout::new(0.5));
    let step = |net: &Sequential| {
        let net = net.clone();
        let (_, gradients) = net.value_and_grad(|net| net.forward(&x)?.sum(.., false))?;
        assert!(gradients.keys().eq(["layers.0.bias", "layers.0.weight"]));
        Ok(net)
    };
    let compiled = compile(step);
    for mut net in [step(&step(&fresh)?)?, compiled(&compiled(&fresh)?)?] {
        net.set_training(false);
        let (mean, variance) = (0.19 * 3.0, 0.81 + 0.19 * 8.0f64);
        for _ in 0..2 {
            assert_close(&net.forward(&x)?, &((&x - mean) / variance.sqrt()), 1e-6);
        }
        assert_close(&compiled(&net)?.parameters()["layers.0.running_mean"], &floats(&[0.57], &[1]), 1e-6);
    }
    assert_eq!(fresh.parameters()["layers.0.running_mean"].item::<f32>()?, 0.0);
    Ok(())
}

#[test]
fn statistics_keep_no_earlier_step_alive() -> Result<()> {
    let _alone = alone();
    let net = Sequential::new().layer(Linear::new(64, 64)?).layer(BatchNorm::new(64, 1e-5)?);
    let memory_after = |steps| -> Result<usize> {
        for _ in 0..steps {
            let x = normal(&[256, 64]);
            net.value_and_grad(|net| net.forward(&x)?.square()?.mean(.., false))?.0.eval()?;
            net.eval()?;
        }
        Ok(pool::active_memory())
    };
    assert!(memory_after(3)? + 4 * 256 * 64 * 4 > memory_after(30)?);
    Ok(())
}

#[test]
fn a_compiled_function_tells_layers_and_frozen_parts_apart() -> Result<()> {
    let (_alone, x) = (alone(), floats(&[-1.0], &[1]));
    let run = compile(|net: &Sequential| net.forward(&x));
    assert_eq!(run(&Sequential::new().function(relu))?.item::<f32>()?, 0.0);
    assert_eq!(run(&Sequential::new().function(Array::abs))?.item::<f32>()?, 1.0);

    let gradients =
        compile(|net: &Sequential| Ok(net.value_and_grad(|net| net.forward(&x)?.sum(.., false))?.1));
    for (frozen, trained) in [("bias", "layers.0.weight"), ("weight", "layers.0.bias")] {
        let net = Sequential::new().layer(Frozen::new(Linear::new(1, 1)?, |path| path == frozen));
        assert!(gradients(&net)?.keys().eq([trained]));
    }
    Ok(())
}

#[test]
fn compiled_dropout_draws_anew_at_each_call() -> Result<()> {
    let _alone = alone();
    let x = normal(&[256]);
    let dropped = compile(|x: &Array| dropout(x, 0.5));
    assert_ne!(dropped(&x)?.to_vec::<f32>()?, dropped(&x)?.to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_schedule_traces_nothing_again() -> Result<()> {
    let (_alone, traces) = (alone(), Cell::new(0));
    let step = compile(|(weights, optimizer): &(Vec<Array>, Sgd)| {
        traces.set(traces.get() + 1);
        let (mut weights, mut optimizer) = (weights.clone(), optimizer.clone());
        optimizer.update(&mut weights, &[("0".into(), floats(&[1.0], &[]))].into())?;
        Ok((weights, optimizer))
    });
    let halving = schedules::join(schedules::linear(2, 0.5), 3, schedules::exponential(2, 0.5));
    let schedule = schedules::warm_up(2, halving);
    let (mut state, mut expected) = ((vec![floats(&[0.0], &[])], Sgd::new(2.0)), 0.0);
    for (number, factor) in [0.5, 1.0, 1.0, 0.75, 0.5, 1.0, 1.0, 0.5].into_iter().enumerate() {
        state.1.set_rate_factor(schedule(number))?;
        state = step(&state)?;
        expected -= 2.0 * factor;
        assert_eq!(state.0[0].item::<f32>()?, expected);
    }
    assert_eq!(traces.get(), 1);
    Ok(())
}

#[test]
fn adafactor_keeps_rows_and_columns() -> Result<()> {
    let _alone = alone();
    // The squares have rank one, so their factors are exact and the first direction is the gradient's sign.
    let gradients = [("0".into(), floats(&[1.0, -2.0, 3.0, 2.0, 4.0, -6.0], &[2, 3]))].into();
    let (mut weights, mut optimizer) = (vec![floats(&[2.0; 6], &[2, 3])], Adafactor::new(0.01));
    optimizer.momentum = 0.5;
    optimizer.update(&mut weights, &gradients)?;
    assert_close(&weights[0], &floats(&[1.99, 2.01, 1.99, 1.99, 1.99, 2.01], &[2, 3]), 1e-6);
    assert_close(&optimizer.state()["0.exp_avg_sq_col"], &floats(&[2.5, 10.0, 22.5], &[3]), 1e-5);
    assert_eq!(optimizer.state()["0.exp_avg_sq_row"].shape(), [2]);

    let second = -2.0 / (0.25 + (4.0 - 0.25) * 2f32.powf(-0.8)).sqrt();
    let mut plain = Adafactor::new(0.8);
    (plain.scale_parameter, plain.clip_threshold) = (false, 2.0);
    assert_close(&floats(&two_steps(plain)?, &[2]), &floats(&[0.2, 0.2 - second / 2f32.sqrt()], &[2]), 1e-6);
    Ok(())
}

#[test]
fn the_other_optimizers_follow_their_formulas() -> Result<()> {
    let _alone = alone();
    let mut nesterov = Sgd::new(0.1);
    (nesterov.momentum, nesterov.nesterov) = (0.5, true);
    let delta = (1e-6f32 / 0.025_001).sqrt() * 0.5;
    let next_delta = ((0.1 * delta * delta + 1e-6) / 0.422_501).sqrt() * -2.0;
    let second_muon = 0.95 * (0.95 * 0.0255 + 0.05 * -1.990_05) + 0.05 * -1.990_05;
    for (got, [first, second]) in [
        (two_steps(nesterov)?, [0.75, -2.875]),
        (two_steps(RmsProp::new(0.1))?, [10.0, -2.0 / 0.042_475f32.sqrt()]),
        (two_steps(Adagrad::new(0.1))?, [1.0, -2.0 / 4.25f32.sqrt()]),
        (two_steps(AdaDelta::new(0.1))?, [delta, next_delta]),
        (two_steps(Adamax::new(0.1))?, [0.1, -0.155 / 2.0]),
        (two_steps(Lion::new(0.1))?, [1.0, -1.0]),
        (two_steps(Muon::new(0.1))?, [0.95 * 0.0255 + 0.0255, second_muon]),
    ] {
        assert_close(
            &floats(&got, &[2]),
            &floats(&[1.0 - 0.1 * first, 1.0 - 0.1 * (first + second)], &[2]),
            1e-6,
        );
    }
    Ok(())
}
