//! The open device: its context, what it can do, and the kernels loaded on it.

use std::ffi::{CStr, CString};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use unipool_codegen::custom::{Instance, Parameter, Target};
use unipool_codegen::{KernelCache, Machine, Variant};
use unipool_ir::{InternedCode, Language, Result, error};
use unipool_runtime::{GpuInfo, Limits};

use crate::arguments::Packed;
use crate::compile::Compiler;
use crate::driver::{Driver, Handle};
use crate::graph::{self, Function};
use crate::heap::Heap;
use crate::library::functions;
use crate::memory::Allocation;
use crate::source::{self, LinearCode, Module};

functions! {
    /// Drivers have this from CUDA 12.4 on.
    struct Reflection in ["libcuda.so.1"], after [];
    fn cuFuncGetParamInfo(Handle, usize, *mut usize, *mut usize) -> i32;
}

const STATIC_SHARED: i32 = 1;
const MOST_DYNAMIC_SHARED: i32 = 8;
const SHARED_PER_BLOCK: i32 = 97;
const INTEGRATED: i32 = 18;
const MULTIPROCESSORS: i32 = 16;
const THREADS_PER_MULTIPROCESSOR: i32 = 39;

/// A user's kernel, and what its launch must pass.
type CustomKernel = (Function, Arc<[Parameter]>);

pub(crate) struct Device {
    pub driver: &'static Driver,
    pub info: GpuInfo,
    pub machine: Machine,
    /// Such as 90.
    pub capability: i32,
    pub multiprocessors: usize,
    /// The most bytes of shared memory that a block can have.
    pub shared_memory: usize,
    /// Events that are not in use.
    pub events: Mutex<Vec<Handle>>,
    /// The primary context, which other libraries in the process share.
    context: Handle,
    compiler: Compiler,
    generated: KernelCache<Variant, Function>,
    horizontal: KernelCache<(Variant, usize), Function>,
    linear: KernelCache<LinearCode, Function>,
    hand_written: KernelCache<(Module, &'static CStr), Function>,
    custom: KernelCache<(Instance, Target), CustomKernel>,
    precompiled: KernelCache<InternedCode, Handle>,
    modules: KernelCache<Module, Handle>,
}

/// The machine that runs `resident` threads at once.
pub(crate) fn machine(cores: usize, threads_each: usize) -> Machine {
    let address = |memory: &_| Allocation::of(memory).address as usize;
    Machine {
        resident: cores * threads_each,
        cores: Some(cores),
        threads: 1024,
        unroll: 4,
        window: None,
        alignment: 16,
        address,
    }
}

impl Device {
    /// The first visible device, which stays open for the life of the process.
    pub(crate) fn get() -> Result<&'static Self> {
        static DEVICE: OnceLock<Result<Device>> = OnceLock::new();
        DEVICE.get_or_init(Self::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        let (driver, capability) = (Driver::get()?, crate::driver::capability()?);
        let (mut device, mut memory, mut context, mut name) = (0, 0, 0, [0u8; 256]);
        // SAFETY: each call writes one value of its type, or a name of at most the given length.
        unsafe {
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
            working_set: None,
            largest_buffer: None,
            uuid: driver.uuid(device),
            pci_bus_id: driver.pci_bus_id(device),
            limits: Limits {
                operands: 24,
                instructions: 128,
                linear_rows: crate::routines::linear::tiling::most_rows(capability),
                summed_columns: unipool_codegen::SUMMED_COLUMNS,
                subpixel_channels: 0,
            },
        };
        let multiprocessors = attribute(MULTIPROCESSORS)? as usize;
        let machine = machine(multiprocessors, attribute(THREADS_PER_MULTIPROCESSOR)? as usize);
        let (events, generated, linear, hand_written, custom, precompiled, modules) = Default::default();
        Ok(Self {
            driver,
            info,
            machine,
            capability,
            multiprocessors,
            shared_memory: attribute(SHARED_PER_BLOCK)? as usize,
            events,
            context,
            compiler,
            generated,
            horizontal: KernelCache::default(),
            linear,
            hand_written,
            custom,
            precompiled,
            modules,
        })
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

    /// Its pool of memory, if it can have one. The context must be current.
    pub(crate) fn heap(&'static self) -> Option<&'static Heap> {
        static HEAP: OnceLock<Option<Heap>> = OnceLock::new();
        HEAP.get_or_init(|| Heap::new(self)).as_ref()
    }

    /// The generated kernel of `variant`.
    pub(crate) fn generated(&self, variant: &Variant) -> Result<Function> {
        self.generated.get(variant, || self.own(self.compiled(&source::generated(variant))?, c"fused"))
    }

    /// The kernel that runs up to `capacity` dispatches of `variant`.
    pub(crate) fn horizontal(&self, variant: &Variant, capacity: usize) -> Result<Function> {
        if capacity == 1 {
            return self.generated(variant);
        }
        let build = || self.own(self.compiled(&source::horizontal(variant, capacity))?, c"fused");
        self.horizontal.get(&(variant.clone(), capacity), build)
    }

    /// The one kernel of a product with generated programs.
    pub(crate) fn linear(&self, code: &LinearCode, name: &CStr, packed: &Packed) -> Result<Function> {
        self.linear.get(code, || self.taking(packed, &code.module, self.compiled(&code.text())?, name))
    }

    /// A kernel of a hand-written module.
    pub(crate) fn hand_written(
        &self,
        module: &Module,
        name: &'static CStr,
        packed: &Packed,
    ) -> Result<Function> {
        self.hand_written.get(&(module.clone(), name), || {
            self.taking(packed, module, self.modules.get(module, || self.compiled(&module.text()))?, name)
        })
    }

    /// A user's kernel from source, and what it is passed.
    pub(crate) fn custom(&self, instance: Instance, target: Target) -> Result<CustomKernel> {
        let key = (instance, target);
        self.custom.get(&key, || {
            let (code, program) = (key.0.source(), key.0.program(target));
            let module = self.load(&self.compiler.for_user(code, &program.text)?)?;
            let function = self.own(module, &CString::new(program.entry).unwrap_or_default())?;
            // CUDA source may read through the read-only cache, and such loads can overtake the wait of PDL.
            let pdl = function.pdl && code.language != Language::Cuda;
            Ok((Function { pdl, ..function }, program.parameters.into()))
        })
    }

    /// A user's kernel in `image`, which is that of `code`.
    pub(crate) fn precompiled(&self, code: InternedCode, image: &[u8]) -> Result<Handle> {
        self.precompiled.get(&code, || {
            // PTX is text, whose end must be marked.
            let module = self.load(&[image, &[0]].concat())?;
            self.function(module, &CString::new(code.name()).unwrap_or_default())
        })
    }

    /// The bytes of each parameter of a kernel, if the driver can tell.
    pub(crate) fn parameter_sizes(&self, function: Handle) -> Option<Vec<usize>> {
        let api = Reflection::get().ok()?;
        let size_of = |index| {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: it writes two sizes, or fails if there is no such parameter.
            (unsafe { (api.cuFuncGetParamInfo)(function, index, &mut offset, &mut size) } == 0)
                .then_some(size)
        };
        Some((0..).map_while(size_of).collect())
    }

    /// Lets a kernel have all the shared memory that a block can. The limit belongs to the kernel, not to a
    /// launch, so a lower one could refuse launches that are held back or on other streams.
    pub(crate) fn allow_shared_memory(&self, function: Handle) -> Result<()> {
        let mut fixed = 0;
        // SAFETY: it writes one integer, and modules are never unloaded.
        let status = unsafe { (self.driver.cuFuncGetAttribute)(&mut fixed, STATIC_SHARED, function) };
        self.driver.check(status, "describe a kernel")?;
        let rest = self.shared_memory as i32 - fixed;
        // SAFETY: modules are never unloaded.
        let status = unsafe { (self.driver.cuFuncSetAttribute)(function, MOST_DYNAMIC_SHARED, rest) };
        self.driver.check(status, "give a kernel shared memory")
    }

    fn compiled(&self, source: &str) -> Result<Handle> {
        self.load(&self.compiler.cached(source)?)
    }

    fn load(&self, image: &[u8]) -> Result<Handle> {
        let mut module = 0;
        // SAFETY: it is a whole image from NVRTC, or a user's, which is theirs to get right.
        let status = unsafe { (self.driver.cuModuleLoadData)(&mut module, image.as_ptr()) };
        self.driver.check(status, "load a kernel").map(|()| module)
    }

    /// A kernel of the `loaded` module, if it takes such arguments. The tests compare the fields, but only a launch
    /// shows which structure it passes, and how long the arrays in that are.
    fn taking(&self, packed: &Packed, module: &Module, loaded: Handle, name: &CStr) -> Result<Function> {
        let function = self.own(loaded, name)?;
        let fills = |sizes: Vec<usize>| sizes.into_iter().all(|size| packed.fills(size));
        if module.parameter(name) != Some(packed.of)
            || !self.parameter_sizes(function.handle).is_none_or(fills)
        {
            return Err(error!(
                Runtime,
                "[cuda] The kernel {name:?} was passed other arguments than it takes."
            ));
        }
        Ok(function)
    }

    /// A kernel whose entry point is ours, and calls `pdl_wait`.
    fn own(&self, module: Handle, name: &CStr) -> Result<Function> {
        let handle = self.function(module, name)?;
        self.allow_shared_memory(handle)?;
        // PTX for an older GPU has no such wait in it.
        Ok(Function { handle, pdl: graph::has_pdl(self.compiler.capability) })
    }

    fn function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        let mut function = 0;
        // SAFETY: modules are never unloaded.
        let status = unsafe { (self.driver.cuModuleGetFunction)(&mut function, module, name.as_ptr()) };
        self.driver.check(status, &format!("find the kernel {name:?}")).map(|()| function)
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
