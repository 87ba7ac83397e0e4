//! `unipool info`.

use unipool::{Device, Result, cpu_info, default_device, gpu_info, inspect, pool};

pub(crate) fn report() -> Result<String> {
    let gigabytes = |bytes: usize| format!("{:.1} GB", bytes as f64 / 1e9);
    let bandwidth = |device| inspect::bandwidth(device).map(|rate| format!("reads {:.1} GB/s", rate / 1e9));
    let (default, cpu) = (default_device()?, cpu_info());
    let cpu = format!(
        "{} threads, {}, {}, {}",
        cpu.threads,
        cpu.simd,
        gigabytes(cpu.memory),
        bandwidth(Device::Cpu)?
    );
    let (gpu, memory) = match gpu_info() {
        Ok(gpu) => {
            let size = gpu.memory.map(|bytes| gigabytes(bytes) + ", ").unwrap_or_default();
            let memory = if gpu.unified { "unified" } else { "not unified: the GPU has its own" };
            (format!("{} through {}, {size}{}", gpu.name, gpu.api, bandwidth(Device::Gpu)?), memory)
        }
        Err(cause) => (format!("none. {cause}"), "the host's only"),
    };
    let mode = format!("{:?}", pool::default_storage_mode()).to_lowercase();
    Ok(format!("cpu      {cpu}\ngpu      {gpu}\nmemory   {memory}\nstorage  {mode}\ndefault  {default}\n"))
}
