//! Random graphs: neither streams, fusion, compiling nor threads may change a result.

use unipool::transforms::compile;
use unipool::{Array, Device, Dtype, Result, Stream, default_stream, eval, new_stream, ops};

use crate::support::{Dice, alone, devices, on_each_device, values};

const SIDE: usize = 12;

#[derive(Clone, Copy)]
struct Recipe<'a> {
    seed: u64,
    /// Whether to use operations whose rounding may differ between kernels or processors.
    reductions: bool,
    /// Evaluating each step at once leaves nothing to fuse.
    eager: bool,
    streams: &'a [Stream],
}

fn inputs(seed: u64) -> Result<Vec<Array>> {
    let mut dice = Dice(!seed);
    let mut input = |shape: &[usize]| {
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| dice.below(2001) as f32 / 1000.0 - 1.0).collect();
        Array::from_slice(&values, shape)
    };
    [&[SIDE, SIDE][..], &[SIDE, SIDE], &[SIDE], &[SIDE, 1], &[]].into_iter().map(&mut input).collect()
}

fn step(dice: &mut Dice, [a, b, c]: [&Array; 3], reductions: bool) -> Result<Array> {
    let (matrix, axis, keepdims) =
        (ops::broadcast_to(a, &[SIDE, SIDE])?, dice.below(2) as isize, dice.below(2) == 0);
    match dice.below(if reductions { 19 } else { 14 }) {
        0 => ops::multiply(ops::add(a, b)?, 0.5),
        1 => ops::tanh(ops::subtract(a, b)?),
        2 => ops::multiply(a, b),
        3 => ops::maximum(a, b),
        4 => ops::sin(ops::add(ops::multiply(a, b)?, c)?),
        5 => ops::negative(a),
        6 => ops::transpose(a, ..),
        7 => ops::flip(a, ..),
        8 => Ok(matrix),
        9 => ops::max(&matrix, axis, keepdims),
        10 => ops::assign(&matrix, &[(dice.below(SIDE) as isize).into()], ops::min(b, .., false)?),
        11 => ops::multiply(a, ops::divide(ops::arange(0, SIDE, 1, Dtype::F32)?, 16)?),
        12 if !reductions => ops::astype(a, dice.pick(&[Dtype::BF16, Dtype::F16, Dtype::F32])),
        13 if !reductions => ops::select(ops::less(a, b)?, c, 0.25),
        12..=14 => ops::mean(&matrix, axis, keepdims),
        15 => ops::mean(a, .., keepdims),
        16 => ops::softmax(&matrix, axis),
        17 => ops::multiply(ops::subtract(&matrix, ops::mean(&matrix, -1, true)?)?, 0.5),
        _ => ops::divide(ops::matmul(&matrix, &ops::broadcast_to(b, &[SIDE, SIDE])?)?, SIDE),
    }
}

/// A few of the graph's values; nothing else of it stays held.
fn build(recipe: Recipe, inputs: &[Array]) -> Result<Vec<Array>> {
    let (mut dice, mut stream_dice, mut made) = (Dice(recipe.seed), Dice(recipe.seed + 1), inputs.to_vec());
    for _ in 0..5 + dice.below(40) {
        let [a, b, c] = [3, 8, 64].map(|reach| &made[made.len() - 1 - dice.below(made.len().min(reach))]);
        let next = stream_dice.pick(recipe.streams).run(|| step(&mut dice, [a, b, c], recipe.reductions))?;
        if recipe.eager {
            next.eval()?;
        }
        made.push(next);
    }
    Ok(vec![made[made.len() - 1].clone(), made[made.len() - 2].clone(), dice.pick(&made), dice.pick(&made)])
}

fn run(recipe: Recipe) -> Result<Vec<Vec<f32>>> {
    let results = build(recipe, &inputs(recipe.seed)?)?;
    eval(&results)?;
    Ok(results.iter().map(values).collect())
}

#[track_caller]
fn assert_close(got: &[Vec<f32>], want: &[Vec<f32>], tolerance: f32, seed: u64) {
    assert_eq!(got.iter().map(Vec::len).collect::<Vec<_>>(), want.iter().map(Vec::len).collect::<Vec<_>>());
    for (got, want) in got.iter().flatten().zip(want.iter().flatten()) {
        assert!((got - want).abs() <= tolerance, "seed {seed}: {got} is not {want}");
    }
}

/// Every GPU kernel must be compiled, so the GPU gets fewer graphs.
fn seeds() -> Result<std::ops::Range<u64>> {
    Ok(0..if unipool::default_device()? == Device::Cpu { 400 } else { 20 })
}

/// All values lie within ±1, so this is about a hundred roundings of `float32`.
const TOLERANCE: f32 = 1e-5;

#[test]
fn fusion_changes_no_bit_of_elementwise_results() -> Result<()> {
    on_each_device(|| {
        // Shader compilers may reassociate, which can move a result by one step of `bfloat16`.
        let is_exact = unipool::default_device()? == Device::Cpu || unipool::gpu_info()?.api == "cuda";
        for seed in seeds()? {
            let recipe = Recipe { seed, reductions: false, eager: false, streams: &[Stream::current()?] };
            let tolerance = if is_exact { 0.0 } else { 2f32.powi(-7) };
            assert_close(&run(recipe)?, &run(Recipe { eager: true, ..recipe })?, tolerance, seed);
        }
        Ok(())
    })
}

#[test]
fn fused_and_compiled_reductions_agree_with_unfused_ones() -> Result<()> {
    unipool::set_tf32(false);
    on_each_device(|| {
        for seed in seeds()? {
            let recipe = Recipe { seed, reductions: true, eager: false, streams: &[Stream::current()?] };
            let unfused = run(Recipe { eager: true, ..recipe })?;
            assert_close(&run(recipe)?, &unfused, TOLERANCE, seed);
            let compiled = compile(|inputs: &Vec<Array>| build(recipe, inputs))(&inputs(seed)?)?;
            assert_close(&compiled.iter().map(values).collect::<Vec<_>>(), &unfused, TOLERANCE, seed);
        }
        Ok(())
    })
}

fn mixed_streams() -> Result<Vec<Stream>> {
    unipool::set_tf32(false);
    devices().into_iter().flat_map(|device| [default_stream(device), new_stream(device)]).collect()
}

#[test]
fn random_streams_agree_with_one_stream() -> Result<()> {
    let _alone = alone();
    let streams = mixed_streams()?;
    for seed in 0..80 {
        let recipe = Recipe { seed, reductions: true, eager: false, streams: &streams };
        assert_close(&run(recipe)?, &run(Recipe { streams: &streams[..1], ..recipe })?, TOLERANCE, seed);
    }
    Ok(())
}

#[test]
fn eight_threads_evaluate_shared_graphs() -> Result<()> {
    let _alone = alone();
    let streams = mixed_streams()?;
    for seed in 0..30 {
        let recipe = Recipe { seed, reductions: true, eager: false, streams: &streams };
        let (want, shared) =
            (run(Recipe { streams: &streams[..1], ..recipe })?, build(recipe, &inputs(seed)?)?);
        std::thread::scope(|scope| {
            for thread in 0..8 {
                let (want, shared) = (&want[thread % 4..][..1], &shared[thread % 4]);
                scope.spawn(move || {
                    assert_close(
                        &[values(&Device::Cpu.run(|| ops::add(shared, 0)).unwrap())],
                        want,
                        TOLERANCE,
                        seed,
                    )
                });
            }
        });
    }
    Ok(())
}

#[test]
fn a_million_node_chain_evaluates_and_drops() -> Result<()> {
    let _alone = alone();
    Device::Cpu.run(|| {
        let chain = || (0..1_000_000).try_fold(Array::from_slice(&[7], &[])?, |x, _| ops::negative(x));
        drop(chain()?);
        assert_eq!(chain()?.item::<i32>()?, 7);
        Ok(())
    })
}
