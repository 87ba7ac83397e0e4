//! `unipool check`: each family of kernels on the GPU against the CPU.

mod cases;

use std::io::Write;

use unipool::{Array, Device, Dtype, Result, cpu_info, gpu_info, ops, pool, set_tf32};

use self::cases::{CASES, Case};

/// Writes the report line by line, so that it shows where a driver hangs or crashes. True if all agreed.
pub(crate) fn run(out: &mut impl Write) -> Result<bool> {
    let mut say = |line: String| _ = writeln!(out, "{line}");
    let (gpu, system) = (gpu_info()?, [std::env::consts::OS, std::env::consts::ARCH].join(" "));
    say(format!("unipool {} on {system}, {}", env!("CARGO_PKG_VERSION"), cpu_info().simd));
    say(format!("{} through {} ({})\n", gpu.name, gpu.api, gpu.architecture));
    set_tf32(false);
    let mut failed = Vec::new();
    for case in CASES {
        pool::reset_stats();
        let faults: Vec<String> = case.dtypes.iter().filter_map(|&dtype| fault(case, dtype)).collect();
        let verdict = match pool::stats().cpu_fallbacks {
            _ if !faults.is_empty() => format!("FAILED: {}", faults.join("; ")),
            0 => "agrees".to_owned(),
            count => format!("agrees, with {count} kernels left to the CPU"),
        };
        say(format!("{:24}{verdict}", case.family));
        failed.extend((!faults.is_empty()).then_some(case.family));
    }
    say(match &failed[..] {
        [] => format!("\nAll {} families agree.", CASES.len()),
        _ => format!("\nThese disagree: {}. Please report it, with this text.", failed.join(", ")),
    });
    Ok(failed.is_empty())
}

/// What is wrong with the GPU's results, if anything.
fn fault(case: &Case, dtype: Dtype) -> Option<String> {
    let worst = || -> Result<f32> {
        let inputs = Device::Cpu.run(|| case.inputs(dtype))?;
        unipool::eval(&inputs)?;
        let [got, want] = [Device::Gpu, Device::Cpu].map(|device| device.run(|| (case.run)(&inputs)));
        let (got, want) = (got?, want?);
        unipool::eval(&got)?;
        let errors = got.iter().zip(&want).map(|(got, want)| Device::Cpu.run(|| error(got, want)));
        errors.into_iter().try_fold(0.0, |worst: f32, error| Ok(worst.max(error?)))
    };
    match worst() {
        Ok(error) if error <= 1.0 => None,
        Ok(error) => Some(format!("{dtype} is off by {error:.1} times what rounding explains")),
        Err(cause) => Some(format!("{dtype}: {cause}")),
    }
}

/// The greatest difference, in units of what rounding may cause. Integers must be equal, and NaN is never right.
fn error(got: &Array, want: &Array) -> Result<f32> {
    let tolerance = match want.dtype() {
        Dtype::BF16 => 2f64.powi(-6),
        Dtype::F16 => 2f64.powi(-9),
        dtype if dtype.is_inexact() => 2f64.powi(-16),
        _ => return Ok(if ops::array_equal(got, want, false)?.item()? { 0.0 } else { f32::INFINITY }),
    };
    let greatest = |a: Array| ops::max(&ops::astype(ops::abs(a)?, Dtype::F32)?, .., false);
    let error = ops::divide(
        greatest(ops::subtract(got, want)?)?,
        ops::multiply(greatest(want.clone())?, tolerance)?,
    )?;
    Ok(Some(error.item::<f32>()?).filter(|error| !error.is_nan()).unwrap_or(f32::INFINITY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_element_is_a_fault() -> Result<()> {
        let of = |values: [f32; 3], dtype| ops::astype(Array::from_slice(&values, &[3])?, dtype);
        for dtype in [Dtype::F32, Dtype::BF16, Dtype::I32] {
            let want = of([1.0, -8.0, 2.0], dtype)?;
            assert!(error(&want, &want)? <= 1.0);
            assert!(error(&of([0.0, -8.0, 2.0], dtype)?, &want)? > 1.0);
            assert!(error(&of([f32::NAN, -8.0, 2.0], dtype)?, &want)? > 1.0);
        }
        Ok(())
    }
}
