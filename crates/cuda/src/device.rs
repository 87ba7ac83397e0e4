//! The open device: its context, what it can do, and the kernels loaded on it.

use std::ffi::CStr;
use std::sync::OnceLock;

use parking_lot::Mutex;
use unipool_codegen::{KernelCache, Machine, Variant};
use unipool_ir::Result;
use unipool_runtime::{GpuInfo, Limits};

use crate::compile::Compiler;
use crate::driver::{Driver, Handle};
use crate::memory::Allocation;
use crate::source::{self, Module};

const INTEGRATED: i32 = 18;
const MULTIPROCESSORS: i32 = 16;
const THREADS_PER_MULTIPROCESSOR: i32 = 39;
const CAPABILITY: [i32; 2] = [75, 76];

pub(crate) struct Device {
    pub driver: &'static Driver,
    pub info: GpuInfo,
    pub machine: Machine,
    /// Such as 90.
    pub capability: i32,
    /// Events that are not in use.
    pub events: Mutex<Vec<Handle>>,
    /// The primary context, which other libraries in the process share.
    context: Handle,
    compiler: Compiler,
    generated: KernelCache<Variant, Handle>,
    modules: KernelCache<Module, Handle>,
}

/// The machine that runs `resident` threads at once.
pub(crate) fn machine(resident: usize) -> Machine {
    let address = |memory: &_| Allocation::of(memory).address as usize;
    Machine { resident, threads: 1024, unroll: 4, window: None, alignment: 16, address }
}

impl Device {
    /// The first visible device, which stays open for the life of the process.
    pub(crate) fn get() -> Result<&'static Self> {
        static DEVICE: OnceLock<Result<Device>> = OnceLock::new();
        DEVICE.get_or_init(Self::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        let driver = Driver::get()?;
        let (mut device, mut memory, mut context, mut name) = (0, 0, 0, [0u8; 256]);
        // SAFETY: each call writes one value of its type, or a name of at most the given length.
        unsafe {
            driver.check((driver.cuInit)(0), "start the driver")?;
            driver.check((driver.cuDeviceGet)(&mut device, 0), "find a device")?;
            driver
                .check((driver.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device), "name the device")?;
            driver.check((driver.cuDeviceTotalMem_v2)(&mut memory, device), "size the device")?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            let status = unsafe { (driver.cuDeviceGetAttribute)(&mut value, which, device) };
            driver.check(status, "describe the device").map(|()| value)
        };
        let capability = 10 * attribute(CAPABILITY[0])? + attribute(CAPABILITY[1])?;
        let compiler = Compiler::new(capability)?;
        // SAFETY: it writes one handle.
        let status = unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut context, device) };
        driver.check(status, "open the device")?;
        let info = GpuInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            api: "cuda",
            architecture: format!("sm_{capability}"),
            unified: attribute(INTEGRATED)? != 0,
            memory: Some(memory),
            limits: Limits { operands: 24, instructions: 128 },
        };
        let machine =
            machine((attribute(MULTIPROCESSORS)? * attribute(THREADS_PER_MULTIPROCESSOR)?) as usize);
        let (events, generated, modules) = Default::default();
        Ok(Self { driver, info, machine, capability, events, context, compiler, generated, modules })
    }

    /// Makes the context current on this thread, as nearly every call into CUDA needs.
    pub(crate) fn enter(&self) -> Entered {
        let mut before = 0;
        // SAFETY: the context is never released. If these fail, so does the call that follows.
        unsafe {
            (self.driver.cuCtxGetCurrent)(&mut before);
            if before != self.context {
                (self.driver.cuCtxSetCurrent)(self.context);
            }
        }
        Entered { driver: self.driver, restore: (before != 0 && before != self.context).then_some(before) }
    }

    /// The generated kernel of `variant`.
    pub(crate) fn generated(&self, variant: &Variant) -> Result<Handle> {
        self.generated.get(variant, || self.function(self.load(&source::generated(variant))?, c"fused"))
    }

    /// A kernel of a hand-written module.
    pub(crate) fn hand_written(&self, module: &Module, name: &CStr) -> Result<Handle> {
        self.function(self.modules.get(module, || self.load(&module.text()))?, name)
    }

    fn load(&self, source: &str) -> Result<Handle> {
        let (code, mut module) = (self.compiler.cached(source)?, 0);
        // SAFETY: the code is a whole image from NVRTC.
        let status = unsafe { (self.driver.cuModuleLoadData)(&mut module, code.as_ptr()) };
        self.driver.check(status, "load a kernel").map(|()| module)
    }

    fn function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        let mut function = 0;
        // SAFETY: modules are never unloaded.
        let status = unsafe { (self.driver.cuModuleGetFunction)(&mut function, module, name.as_ptr()) };
        self.driver.check(status, "find a kernel").map(|()| function)
    }
}

/// Gives the thread back the context of another device, if it had one.
pub(crate) struct Entered {
    driver: &'static Driver,
    restore: Option<Handle>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(context) = self.restore {
            // SAFETY: it was current on this thread a moment ago.
            unsafe { (self.driver.cuCtxSetCurrent)(context) };
        }
    }
}
