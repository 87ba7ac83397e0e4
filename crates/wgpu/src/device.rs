//! The open device: how it is chosen, what it can do, and the submissions that it has been handed.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use unipool_codegen::{Machine, WORKGROUP};
use unipool_ir::{Dtype, Error, Result, error};
use unipool_runtime::{GpuInfo, Limits, host_memory_size};
use wgpu_hal::{self as hal, Device as _, DeviceError, ExposedAdapter, Instance as _};
use wgpu_types::{DeviceType, Features, InstanceFlags};

use crate::memory::Allocation;
use crate::native::{self, Api, Watch, raw};
use crate::pipeline::Pipelines;
use crate::profile::Profile;
use crate::submissions::{Submission, Submissions};
use crate::wired::Wired;

/// Metal has 31 places for buffers, of which the arguments and the buffers' sizes take two.
pub(crate) const MAX_BINDINGS: usize = 28;

/// It stays open for the life of the process.
pub(crate) struct Device {
    pub raw: raw::Device,
    pub queue: raw::Queue,
    pub info: GpuInfo,
    pub limits: wgpu_types::Limits,
    pub profile: Profile,
    pub machine: Machine,
    /// The threads of its widest workgroup, a power of two.
    pub most_threads: usize,
    pub pipelines: Pipelines,
    /// Shared memory for the reports of index checks, not in use.
    pub reports: Mutex<Vec<Allocation>>,
    /// Present on macOS 15 and later.
    pub wired: Option<Mutex<Wired<native::Residency>>>,
    /// Present if it only poses as the device of its profile. It then notes shaders, and runs none.
    #[cfg(test)]
    pub posed: Option<Mutex<Vec<crate::pipeline::Source>>>,
    features: Features,
    /// Counts the submissions that have ended.
    fence: raw::Fence,
    /// The last value of the fence that was seen.
    finished: AtomicU64,
    /// The number of submissions. Its lock is also the queue's.
    submitted: Mutex<u64>,
    in_flight: Mutex<Submissions<Watch>>,
    lost: OnceLock<Error>,
}

impl Device {
    pub(crate) fn open(allow_software: bool) -> Result<&'static Self> {
        Ok(Self::open_as(allow_software, |profile| profile)?)
    }

    /// Opens it with a profile that `reduce` may take from.
    pub(crate) fn open_as(allow_software: bool, reduce: fn(Profile) -> Profile) -> Result<&'static mut Self> {
        let adapter = choose_adapter(allow_software)?;
        let (about, limits) = (&adapter.info, adapter.capabilities.limits.clone());
        let profile = reduce(Profile::of(&adapter));
        let features =
            profile.features() | adapter.features & (Features::SHADER_INT64 | Features::SHADER_F64);
        let refused = |cause| error!(Runtime, "[wgpu] Could not open {}: {cause}.", about.name);
        let hal::OpenDevice { device: raw, queue } =
            native::open(&adapter.adapter, features, &limits, &profile).map_err(refused)?;
        // SAFETY: the device is open.
        let fence = unsafe { raw.create_fence() }.map_err(refused)?;
        let unified = about.device_type != DeviceType::DiscreteGpu;
        let typical = if unified { 1 << 15 } else { 1 << 16 };
        let machine = Machine {
            resident: if profile.software {
                1 << 10
            } else {
                native::threads(&adapter.adapter).unwrap_or(typical)
            },
            cores: None,
            threads: WORKGROUP,
            unroll: if profile.software { 1 } else { 4 },
            window: Some(profile.page),
            alignment: limits.min_storage_buffer_offset_alignment.max(16) as usize,
            address: |memory| Allocation::of(memory).start,
        };
        let working_set = native::working_set(&raw);
        let driver = || Some(about.driver.clone()).filter(|driver| !driver.is_empty());
        let info = GpuInfo {
            name: about.name.clone(),
            api: native::API,
            architecture: native::architecture(&raw)
                .or_else(driver)
                .unwrap_or_else(|| native::API.to_owned()),
            unified,
            memory: native::memory(&raw).or(if unified { Some(host_memory_size()) } else { working_set }),
            working_set,
            largest_buffer: working_set.map(|_| limits.max_buffer_size as usize),
            uuid: None,
            pci_bus_id: None,
            // Split reductions bind their totals too.
            limits: Limits {
                operands: bindings(&limits) / 2,
                instructions: 96,
                linear_rows: crate::routines::FEW,
                summed_columns: 0,
                subpixel_channels: usize::MAX,
            },
        };
        let most_threads = 1 << threads(&limits).min(native::MAX_THREADS).ilog2();
        let wired = native::Residency::new(&raw, &queue).map(|set| Mutex::new(Wired::new(set)));
        let (pipelines, reports, finished, submitted, in_flight, lost) = Default::default();
        Ok(Box::leak(Box::new(Self {
            raw,
            queue,
            info,
            limits,
            profile,
            machine,
            most_threads,
            pipelines,
            reports,
            wired,
            #[cfg(test)]
            posed: None,
            features,
            fence,
            finished,
            submitted,
            in_flight,
            lost,
        })))
    }

    /// The most bindings of one shader.
    pub(crate) fn bindings(&self) -> usize {
        bindings(&self.limits)
    }

    /// The bytes of the largest buffer, in whole pages of the host.
    pub(crate) fn largest_buffer(&self) -> usize {
        self.limits.max_buffer_size as usize >> 16 << 16
    }

    /// Whether shaders can compute with `dtype`.
    pub(crate) fn has(&self, dtype: Dtype) -> bool {
        match dtype {
            Dtype::I64 | Dtype::U64 => self.features.contains(Features::SHADER_INT64),
            Dtype::F64 => self.features.contains(Features::SHADER_INT64 | Features::SHADER_F64),
            _ => true,
        }
    }

    /// The error for a call that failed to do `what`.
    pub(crate) fn failure(&self, cause: DeviceError, what: impl Display) -> Error {
        match cause {
            DeviceError::OutOfMemory => error!(Memory, "[wgpu] Out of GPU memory: cannot {what}."),
            DeviceError::Lost => self.lose(format_args!("the driver said so when asked to {what}")),
            DeviceError::Unexpected => error!(Runtime, "[wgpu] The driver failed to {what}."),
        }
    }

    /// Gives the device up for good. The first cause is the one that is reported.
    pub(crate) fn lose(&self, cause: impl Display) -> Error {
        let name = &self.info.name;
        let lost =
            || error!(Runtime, "[wgpu] The device is lost ({name}): {cause}. The CPU can still be used.");
        self.lost.get_or_init(lost).clone()
    }

    pub(crate) fn ensure_not_lost(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |lost| Err(lost.clone()))
    }

    /// Starts the commands, and numbers the submission.
    ///
    /// # Safety
    /// The commands and all that they use must live until the submission has ended.
    pub(crate) unsafe fn submit(
        &self,
        commands: &raw::CommandBuffer,
        submission: Submission<Watch>,
    ) -> Result<u64> {
        self.ensure_not_lost()?;
        if let Some(wired) = &self.wired {
            wired.lock().before_submission();
        }
        let mut submitted = self.submitted.lock();
        let number = *submitted + 1;
        // SAFETY: the lock keeps other submissions out and the numbers rising; the rest is the caller's.
        let outcome =
            unsafe { native::submit(&self.queue, commands, &submission.watch, (&self.fence, number)) };
        // Later work would read results that were never written.
        outcome.map_err(|cause| self.lose(format_args!("it refused work ({cause})")))?;
        *submitted = number;
        self.in_flight.lock().push(number, submission);
        Ok(number)
    }

    /// Whether a submission is known to have ended.
    pub(crate) fn has_ended(&self, submission: u64) -> bool {
        self.finished.load(Acquire) >= submission
    }

    /// Whether a submission has ended, waiting up to `timeout` for that.
    pub(crate) fn wait(&self, submission: u64, timeout: Option<Duration>) -> Result<bool> {
        if self.has_ended(submission) {
            return Ok(true);
        }
        self.ensure_not_lost()?;
        let began = Instant::now();
        // SAFETY: the fence is this device's, and a submission that signals this value has been made.
        let reached = unsafe {
            match timeout {
                Some(Duration::ZERO) => {
                    self.raw.get_fence_value(&self.fence).map(|value| value >= submission)
                }
                _ => self.raw.wait(&self.fence, submission, timeout),
            }
        };
        if !reached.map_err(|cause| self.lose(format_args!("it did not finish its work ({cause})")))? {
            return Ok(false);
        }
        // The fence may have been passed by a later submission, and Metal has no wait for one with a timeout.
        let settle = || self.in_flight.lock().settle(submission).map_err(|cause| self.lose(cause));
        while !settle()? {
            if timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        self.finished.fetch_max(submission, Release);
        Ok(true)
    }
}

fn bindings(limits: &wgpu_types::Limits) -> usize {
    MAX_BINDINGS.min(limits.max_storage_buffers_per_shader_stage as usize)
}

fn threads(limits: &wgpu_types::Limits) -> usize {
    limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize
}

fn choose_adapter(allow_software: bool) -> Result<ExposedAdapter<Api>> {
    const NONE: &str = "[wgpu] Found no Metal or Vulkan device";
    let descriptor = hal::InstanceDescriptor {
        name: "unipool",
        flags: InstanceFlags::DISCARD_HAL_LABELS.with_env(),
        memory_budget_thresholds: Default::default(),
        backend_options: Default::default(),
        telemetry: None,
        display: None,
    };
    let instance = native::instance(&descriptor).map_err(|cause| error!(Runtime, "{NONE}: {cause}."))?;
    // SAFETY: no surface is passed, and adapters keep what they need of their instance.
    let adapters = unsafe { instance.enumerate_adapters(None) };
    let rank = |adapter: &ExposedAdapter<Api>| match adapter.info.device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    };
    let best = adapters.into_iter().min_by_key(rank).ok_or_else(|| error!(Runtime, "{NONE}."))?;
    let (name, limits) = (&best.info.name, &best.capabilities.limits);
    if best.info.device_type == DeviceType::Cpu && !allow_software {
        return Err(error!(
            Runtime,
            "[wgpu] Found no Metal or Vulkan hardware, only the software device {name}; UNIPOOL_GPU=wgpu admits it."
        ));
    }
    if threads(limits) < WORKGROUP || limits.max_compute_workgroup_storage_size < 32 << 10 {
        return Err(error!(Runtime, "[wgpu] {name} lacks workgroups of {WORKGROUP} threads and 32 KiB."));
    }
    Ok(best)
}
