//! `unipool info`.

use std::fmt::Write;

use unipool::{Device, Result, cpu_info, default_device, gpu_info, inspect, pool};

/// The peak bandwidth that makers publish, in GB/s, from the slowest version to the fastest.
const PUBLISHED: [(&str, [f64; 2]); 15] = [
    ("Apple M1", [68.0; 2]),
    ("Apple M2, M3", [102.0; 2]),
    ("Apple M4", [120.0; 2]),
    ("Apple M4 Pro", [273.0; 2]),
    ("Apple M4 Max", [410.0, 546.0]),
    ("Apple M5", [153.0; 2]),
    ("Apple M5 Pro", [307.0; 2]),
    ("Apple M5 Max", [460.0, 614.0]),
    ("Apple M5 Ultra", [1228.8; 2]),
    ("Apple M6", [153.0, 170.0]),
    ("DDR3", [6.4, 17.0]),
    ("DDR4", [12.8, 25.6]),
    ("DDR5", [32.0, 70.0]),
    ("RTX 4090", [1008.0; 2]),
    ("RTX 5090", [1790.0; 2]),
];

/// The bytes in a size such as `4.5GB`. A bare number is in GB.
pub(crate) fn parse_size(text: &str) -> std::result::Result<f64, String> {
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit = match text[number.len()..].to_ascii_lowercase().as_str() {
        "mb" => Some(1e6),
        "gb" | "" => Some(1e9),
        "tb" => Some(1e12),
        "mib" => Some(2f64.powi(20)),
        "gib" => Some(2f64.powi(30)),
        "tib" => Some(2f64.powi(40)),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * unit);
    let expected = "expected the weights' size in MB, GB, TB, MiB, GiB or TiB, such as 4.5GB";
    bytes.filter(|bytes| bytes.is_finite() && *bytes >= 1.0).ok_or_else(|| expected.to_owned())
}

pub(crate) fn report(model_bytes: Option<f64>, verbose: bool) -> Result<String> {
    let gigabytes = |bytes: usize| format!("{:.1} GB", bytes as f64 / 1e9);
    let mut measured = Vec::new();
    let mut bandwidth = |name, device| {
        let rate = inspect::bandwidth(device)? / 1e9;
        measured.push((name, [rate; 2]));
        Result::Ok(format!("reads {rate:.1} GB/s"))
    };
    let (default, cpu) = (default_device()?, cpu_info());
    let reads = bandwidth("this CPU, measured", Device::Cpu)?;
    let cpu = format!("{} threads, {}, {}, {reads}", cpu.threads, cpu.simd, gigabytes(cpu.memory));
    let (gpu, memory) = match gpu_info() {
        Ok(gpu) => {
            let size = gpu.memory.map(|bytes| gigabytes(bytes) + ", ").unwrap_or_default();
            let memory = if gpu.unified { "unified" } else { "not unified: the GPU has its own" };
            let reads = bandwidth("this GPU, measured", Device::Gpu)?;
            (format!("{} through {}, {size}{reads}", gpu.name, gpu.api), memory)
        }
        Err(cause) if verbose => (format!("none. {cause}"), "the host's only"),
        Err(_) => ("none; --verbose says why".to_owned(), "the host's only"),
    };
    let mode = format!("{:?}", pool::default_storage_mode()).to_lowercase();
    let table = bandwidths(&[&measured[..], &PUBLISHED].concat(), model_bytes);
    Ok(format!(
        "cpu      {cpu}\ngpu      {gpu}\nmemory   {memory}\nstorage  {mode}\ndefault  {default}\n\n{table}"
    ))
}

/// A table of rates in GB/s, with the tokens a second that they allow a model of so many bytes.
fn bandwidths(rows: &[(&str, [f64; 2])], model_bytes: Option<f64>) -> String {
    let range = |rates: [f64; 2]| match rates.map(readable) {
        [low, high] if low == high => low,
        [low, high] => format!("{low} to {high}"),
    };
    let mut text = String::new();
    let mut line = |name: &str, rate: &str, tokens: Option<String>| {
        _ = writeln!(
            text,
            "{name:20}{rate:>14}{}",
            tokens.map(|tokens| format!("{tokens:>20}")).unwrap_or_default()
        );
    };
    line("bandwidth", "GB/s", model_bytes.map(|_| "tokens/s".to_owned()));
    for &(name, rates) in rows {
        line(name, &range(rates), model_bytes.map(|bytes| range(rates.map(|rate| rate * 1e9 / bytes))));
    }
    text += "\nThe rows that are not measured are published peaks; DDR's are for one module.\n";
    text + &match model_bytes {
        Some(bytes) => {
            format!("Each token reads all {} GB of weights, so no decode is faster.\n", readable(bytes / 1e9))
        }
        None => "With --model-size, each row also has the decode rate that it allows.\n".to_owned(),
    }
}

/// A positive number to a tenth, or to two digits if it is below one.
fn readable(number: f64) -> String {
    let decimals = if number < 1.0 { 1.0 - number.log10().floor() } else { 1.0 };
    format!("{number:.*}", decimals.min(12.0) as usize).trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_and_refuse_nonsense() {
        for (text, bytes) in
            [("4.5GB", 4.5e9), ("700 mb", 7e8), ("2", 2e9), ("1GiB", 2f64.powi(30)), ("1e3MB", 1e9)]
        {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "0", "-1GB", "8B", "inf", "NaN", "1e999", "GB", "4.5 GB each", "é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_decode_rate_is_bandwidth_over_size() {
        let table = bandwidths(&PUBLISHED, Some(4e9));
        let row =
            |name: &str| table.lines().find_map(|line| line.strip_prefix(name)).unwrap().split_whitespace();
        assert!(row("Apple M4 Max").eq("410 to 546 102.5 to 136.5".split(' ')));
        assert!(row("Apple M5 Ultra").eq(["1228.8", "307.2"]));
        assert_eq!([0.0123, 0.5, 120.0].map(readable), ["0.012", "0.5", "120"]);
    }
}
