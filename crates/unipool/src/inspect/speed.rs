//! Measures how fast this machine's processors are, once, and keeps the figures on disk.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use unipool_ir::{Dtype, Result, ensure};

use crate::io::Output;
use crate::{Array, Device, ops};

/// What a processor gets through in a second, and what its smallest steps take in seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Rates {
    /// Bytes read.
    pub(crate) bandwidth: f64,
    /// Elementwise operations on data that is at hand.
    pub(crate) elementwise: f64,
    /// Floating-point operations in a large product of `float32`, and of `bfloat16`.
    pub(crate) matmul: [f64; 2],
    /// One more kernel in a busy stream.
    pub(crate) launch: f64,
    /// From nothing to one result that the CPU has read.
    pub(crate) round_trip: f64,
    /// Bytes brought from the host that are read for the first time.
    pub(crate) transfer: f64,
}

impl Rates {
    fn is_plausible(&self) -> bool {
        let all = [
            self.bandwidth,
            self.elementwise,
            self.matmul[0],
            self.matmul[1],
            self.launch,
            self.round_trip,
            self.transfer,
        ];
        all.iter().all(|rate| rate.is_finite() && *rate > 0.0)
    }
}

static RATES: [OnceLock<Rates>; 2] = [const { OnceLock::new() }; 2];

/// The rates of a processor, if they have been asked for in this process.
pub(crate) fn known_rates(device: Device) -> Option<Rates> {
    RATES[device as usize].get().copied()
}

/// The rates of the CPU or the GPU. This may evaluate.
pub(crate) fn rates(device: Device) -> Result<Rates> {
    if let Some(rates) = known_rates(device) {
        return Ok(rates);
    }
    let path = cache_path(device)?;
    let cached =
        path.as_ref().and_then(|path| serde_json::from_slice::<Rates>(&std::fs::read(path).ok()?).ok());
    let rates = match cached.filter(Rates::is_plausible) {
        Some(rates) => rates,
        None => device.run(measure).inspect(|rates| {
            // The cache is only a convenience.
            path.iter().flat_map(|path| path.parent()).for_each(|folder| _ = std::fs::create_dir_all(folder));
            path.iter().for_each(|path| {
                _ = Output::from(path).write(|writer| Ok(serde_json::to_writer(writer, rates)?))
            });
        })?,
    };
    Ok(*RATES[device as usize].get_or_init(|| rates))
}

fn cache_path(device: Device) -> Result<Option<PathBuf>> {
    let processor = match device {
        Device::Gpu => crate::gpu_info().map(|gpu| format!("{} {}", gpu.api, gpu.name))?,
        _ => format!("cpu {} {}", unipool_cpu::simd_name(), unipool_cpu::threads()),
    };
    let name = format!("rates {} {processor}", env!("CARGO_PKG_VERSION"))
        .replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    Ok(unipool_codegen::cache_dir().map(|folder| folder.join(name + ".json")))
}

/// The least time that `work` takes, after a run that may compile.
fn seconds(mut work: impl FnMut() -> Result<Duration>) -> Result<f64> {
    work()?;
    let (start, mut least) = (Instant::now(), work()?);
    for _ in 0..20 {
        if start.elapsed() < Duration::from_millis(40) {
            least = least.min(work()?);
        }
    }
    Ok(least.as_secs_f64().max(1e-9))
}

fn timed(result: Result<Array>) -> Result<Duration> {
    let (result, start) = (result?, Instant::now());
    result.eval().map(|()| start.elapsed())
}

fn ones(shape: &[usize], dtype: Dtype) -> Result<Array> {
    ops::ones(shape, dtype).and_then(|ones| ones.eval().map(|()| ones))
}

/// The rate of work whose size `run` is given, at the first of `sizes` that takes long enough to time.
fn rate(sizes: &[usize], long_enough: f64, run: impl Fn(usize) -> Result<(f64, f64)>) -> Result<f64> {
    let mut rate = 0.0;
    for &size in sizes {
        let (work, time) = run(size)?;
        rate = work / time;
        if time >= long_enough {
            break;
        }
    }
    Ok(rate)
}

fn read_bandwidth() -> Result<f64> {
    // Even the smaller is beyond the caches of a CPU.
    rate(&[1 << 26, 1 << 28], 1e-3, |size| {
        let x = ones(&[size], Dtype::F32)?;
        Ok((x.nbytes() as f64, seconds(|| timed(ops::sum(&x, .., false)))?))
    })
}

fn measure() -> Result<Rates> {
    const CHAIN: usize = 32;
    let matmul = |dtype| {
        rate(&[256, 1024, 4096], 1e-3, |side| {
            let x = ones(&[side, side], dtype)?;
            Ok((2.0 * side.pow(3) as f64, seconds(|| timed(ops::matmul(&x, &x)))?))
        })
    };
    let elementwise = rate(&[1 << 18, 1 << 24], 5e-4, |size| {
        let x = ones(&[size], Dtype::F32)?;
        Ok((
            (CHAIN * size) as f64,
            seconds(|| timed((0..CHAIN).try_fold(x.clone(), |y, _| ops::multiply(y, &x))))?,
        ))
    })?;
    let tiny = ones(&[16], Dtype::F32)?;
    // A chain of scans, since elementwise kernels would be fused, even if they were independent.
    let kernels = |count: usize| {
        seconds(|| {
            let last =
                (0..count).try_fold(tiny.clone(), |x, _| ops::cummax(&x, Some(0), Default::default()))?;
            let start = Instant::now();
            last.read().map(|_| start.elapsed())
        })
    };
    let (round_trip, launch) = (kernels(1)?, kernels(256)? / 256.0);
    let (bandwidth, fresh) = (read_bandwidth()?, vec![0u8; 1 << 25]);
    let first_read =
        seconds(|| timed(ops::sum(&Array::from_bytes(&fresh, &[fresh.len() / 4], Dtype::F32)?, .., false)))?;
    let transfer = fresh.len() as f64 / (first_read - fresh.len() as f64 / bandwidth).max(1e-6);
    Ok(Rates {
        bandwidth,
        elementwise,
        matmul: [matmul(Dtype::F32)?, matmul(Dtype::BF16)?],
        launch,
        round_trip,
        transfer,
    })
}

/// Measures the bytes a second at which the CPU or the GPU reads a large array.
pub fn bandwidth(device: Device) -> Result<f64> {
    ensure!(device != Device::Auto, "[bandwidth] Only the CPU and the GPU have one.");
    device.run(read_bandwidth)
}
