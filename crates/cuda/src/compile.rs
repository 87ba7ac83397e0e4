//! Compiles CUDA C++ with NVRTC, which needs no GPU, and keeps the results on disk.

use std::ffi::{CString, c_char};
use std::ptr::null;

use unipool_codegen::custom::compile_error;
use unipool_codegen::{DiskCache, cache_dir};
use unipool_ir::{KernelSource, Language, MathMode, Result, error};
use unipool_runtime::count_compilation;

use crate::driver::{Handle, for_this_machine, needs_cuda_12};
use crate::library::{functions, include_folders};

functions! {
    struct Nvrtc in for_this_machine(&["libnvrtc.so.13", "libnvrtc.so.12"]), after ["libnvrtc-builtins.so"];
    fn nvrtcVersion(*mut i32, *mut i32) -> i32;
    fn nvrtcGetNumSupportedArchs(*mut i32) -> i32;
    fn nvrtcGetSupportedArchs(*mut i32) -> i32;
    fn nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char) -> i32;
    fn nvrtcDestroyProgram(*mut Handle) -> i32;
    fn nvrtcCompileProgram(Handle, i32, *const *const c_char) -> i32;
    fn nvrtcGetProgramLogSize(Handle, *mut usize) -> i32;
    fn nvrtcGetProgramLog(Handle, *mut u8) -> i32;
    fn nvrtcGetCUBINSize(Handle, *mut usize) -> i32;
    fn nvrtcGetCUBIN(Handle, *mut u8) -> i32;
    fn nvrtcGetPTXSize(Handle, *mut usize) -> i32;
    fn nvrtcGetPTX(Handle, *mut u8) -> i32;
}

/// Products and sums stay apart, so that fusing them changes no bit.
const OPTIONS: [&str; 4] = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space", "-w"];

pub(crate) struct Compiler {
    nvrtc: &'static Nvrtc,
    version: [i32; 2],
    /// What the code is for: the GPU's own capability, or the nearest below it that NVRTC knows.
    pub capability: i32,
    /// `sm_90` for machine code, or `compute_90` for the driver to finish on a newer GPU.
    target: String,
    disk: DiskCache,
}

impl Compiler {
    /// A compiler for GPUs of this compute capability, such as 90.
    pub(crate) fn new(capability: i32) -> Result<Self> {
        let extra = if needs_cuda_12() { "cuda12" } else { "cuda" };
        let nvrtc = Nvrtc::get()
            .map_err(|cause| error!(Runtime, "{cause} `pip install \"unipool[{extra}]\"` brings it."))?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: each call writes integers, the last as many as the one before it said.
        let known = unsafe {
            (nvrtc.nvrtcVersion)(&mut major, &mut minor);
            (nvrtc.nvrtcGetNumSupportedArchs)(&mut count);
            let mut known = vec![0; count as usize];
            (nvrtc.nvrtcGetSupportedArchs)(known.as_mut_ptr());
            known
        };
        let nearest = known.into_iter().filter(|&known| known <= capability).max();
        let nearest = nearest
            .ok_or_else(|| error!(Runtime, "[cuda] NVRTC {major}.{minor} is too new for sm_{capability}."))?;
        let target = match nearest {
            _ if nearest != capability => format!("compute_{nearest}"),
            // With the instructions that only Hopper has.
            90 => "sm_90a".to_owned(),
            _ => format!("sm_{nearest}"),
        };
        Ok(Self {
            nvrtc,
            version: [major, minor],
            capability: nearest,
            target,
            disk: DiskCache::new(cache_dir().map(|root| root.join("cuda"))),
        })
    }

    /// The image of `source`, from the disk if it is there.
    pub(crate) fn cached(&self, source: &str) -> Result<Vec<u8>> {
        // It is counted either way, so that the count does not depend on earlier runs.
        count_compilation();
        self.disk.get(&self.key(source, &OPTIONS), || self.compile(source))
    }

    /// The image of `program`, which holds a user's `code`.
    pub(crate) fn for_user(&self, code: &KernelSource, program: &str) -> Result<Vec<u8>> {
        count_compilation();
        let mut options = vec!["--std=c++17".to_owned(), "--device-as-default-execution-space".to_owned()];
        match code.language {
            Language::Cuda => {
                options.extend(include_folders().iter().map(|folder| format!("-I{}", folder.display())))
            }
            Language::Metal { math_mode, .. } => {
                options.extend(["-w".to_owned(), format!("--fmad={}", math_mode != MathMode::Safe)]);
            }
        }
        let options: Vec<&str> = options.iter().map(String::as_str).collect();
        let compile = || self.compile_with(program, &options).map_err(|log| compile_error(code, &log));
        // An included file may change, and the key would not.
        if code.language == Language::Cuda && program.contains("#include") {
            return compile();
        }
        self.disk.get(&self.key(program, &options), compile)
    }

    fn key(&self, source: &str, options: &[&str]) -> String {
        format!("{:?} {} {options:?}\n{source}", self.version, self.target)
    }

    pub(crate) fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.compile_with(source, &OPTIONS).map_err(|log| error!(Runtime, "[cuda] NVRTC failed: {log}"))
    }

    /// The image, or NVRTC's log.
    fn compile_with(&self, source: &str, options: &[&str]) -> std::result::Result<Vec<u8>, String> {
        let nvrtc = self.nvrtc;
        let text = |text: &str| CString::new(text).expect("kernels and options are plain text");
        let options: Vec<_> =
            options.iter().copied().chain([&*format!("-arch={}", self.target)]).map(text).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = 0;
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asks for, and
        // the program is destroyed last.
        unsafe {
            (nvrtc.nvrtcCreateProgram)(
                &mut program,
                text(source).as_ptr(),
                c"kernel.cu".as_ptr(),
                0,
                null(),
                null(),
            );
            let status = (nvrtc.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr());
            let (measure, fetch) = match status {
                0 if self.target.starts_with("sm") => (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
                0 => (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
                _ => (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
            };
            let mut size = 0;
            measure(program, &mut size);
            let mut bytes = vec![0; size];
            let fetched = fetch(program, bytes.as_mut_ptr());
            (nvrtc.nvrtcDestroyProgram)(&mut program);
            if status != 0 || fetched != 0 {
                let log = String::from_utf8_lossy(&bytes);
                return Err(format!("{}(status {status})", log.trim_end_matches('\0')));
            }
            Ok(bytes)
        }
    }
}
