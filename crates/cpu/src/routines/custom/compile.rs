//! Compiles a kernel to a shared library, keeps that on disk, and loads it.

use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, io};

use libloading::Library;
use unipool_codegen::custom::{FIBER_STACK, Instance, Parameter, Target, compile_error};
use unipool_codegen::{DiskCache, KernelCache, cache_dir};
use unipool_ir::{Error, KernelSource, Language, MathMode, Result, error};
use unipool_runtime::count_compilation;

use crate::simd::{Level, level};

/// The most bytes of a function's variables. Stacks have no guard pages, so the compiler checks this.
const LARGEST_FRAME: usize = FIBER_STACK / 4 * 3;
const SOURCE: &str = "kernel.cpp";
const LIBRARY: &str = "kernel.so";

/// Kernels cast between pointers at will, and Metal's integers wrap.
const OPTIONS: &str = "-std=c++17 -O3 -shared -fPIC -pipe -fvisibility=hidden -fno-exceptions -fno-rtti \
    -fno-strict-aliasing -fwrapv -fsigned-char -fno-math-errno -fno-trapping-math -fno-stack-protector \
    -Wfatal-errors -Wno-narrowing -Wno-attributes -Wno-psabi -Wno-return-type";

type Entry = unsafe extern "C" fn(parameters: *const u64, first_group: u32, end_group: u32, stacks: *mut u8);

/// A kernel that is loaded for good.
pub(super) struct Compiled {
    pub entry: Entry,
    pub parameters: Vec<Parameter>,
    pub has_fibers: bool,
}

pub(super) fn compiled(instance: &Instance) -> Result<&'static Compiled> {
    static LOADED: LazyLock<KernelCache<Instance, &Compiled>> = LazyLock::new(KernelCache::default);
    LOADED.get(instance, || {
        // It is counted even if it is on disk, so that the count does not depend on earlier runs.
        count_compilation();
        let (code, program) = (instance.source(), instance.program(Target::Host));
        let (options, folder) = (options(code), tempfile::tempdir().map_err(|cause| no_room(&cause))?);
        let key = format!("{} {} {options:?}\n{}", env::consts::OS, env::consts::ARCH, program.text);
        let disk = DiskCache::new(cache_dir().map(|root| root.join("cpu")));
        let image = disk.get(&key, || compile(code, &program.text, &options, folder.path()))?;
        let entry = load(&image, &program.entry, folder.path())?;
        let (parameters, has_fibers) = (program.parameters, program.has_fibers);
        Ok(&*Box::leak(Box::new(Compiled { entry, parameters, has_fibers })))
    })
}

fn no_room(cause: &dyn std::fmt::Display) -> Error {
    let folder = env::temp_dir();
    error!(
        Runtime,
        "[metal_kernel] Kernels are built in and loaded from {folder:?}, which TMPDIR can change: {cause}"
    )
}

fn options(code: &KernelSource) -> Vec<String> {
    let is_exact = matches!(code.language, Language::Metal { math_mode: MathMode::Safe, .. });
    let contraction = if is_exact { "-ffp-contract=off" } else { "-ffp-contract=fast" };
    // Not `-march=native`, which would make the key of the cache say nothing of the code.
    let processor = match level() {
        Level::Baseline if cfg!(target_arch = "x86_64") => "-fcf-protection=none",
        Level::Baseline => "",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 | Level::Avx512 => "-fcf-protection=none -mavx2 -mfma -mf16c -mbmi2 -mpopcnt",
    };
    let options = format!("{OPTIONS} {contraction} {processor} -Wframe-larger-than={LARGEST_FRAME}");
    options.split_whitespace().map(str::to_owned).collect()
}

fn compile(code: &KernelSource, program: &str, options: &[String], folder: &Path) -> Result<Vec<u8>> {
    fs::write(folder.join(SOURCE), program).map_err(|cause| no_room(&cause))?;
    let chosen = env::var("CXX").ok().filter(|command| !command.trim().is_empty());
    let commands = chosen.as_deref().map_or(vec!["c++", "g++", "clang++"], |command| vec![command]);
    let run = |command: &&str| {
        let mut words = command.split_whitespace();
        let mut compiler = Command::new(words.next().unwrap_or_default());
        compiler
            .args(words)
            .args(options)
            .args([SOURCE, "-o", LIBRARY])
            .current_dir(folder)
            .env("LC_ALL", "C")
            .output()
    };
    let is_missing =
        |outcome: &io::Result<_>| outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound);
    let outcome = commands.iter().map(run).find(|outcome| !is_missing(outcome));
    let output = outcome.unwrap_or_else(|| Err(ErrorKind::NotFound.into())).map_err(|cause| {
        error!(
            Runtime,
            "[metal_kernel] {} needs a C++ compiler to run on the CPU, and {} could not be started ({cause}). Install \
             GCC 11 or Clang 9 or later, with `apt install g++`, `dnf install gcc-c++` or `xcode-select --install`, \
             or name one in CXX.",
            code.name,
            commands.join(", ")
        )
    })?;
    let log = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(compile_error(code, &log));
    }
    if log.contains("-Wframe-larger-than") {
        return Err(error!(
            Runtime,
            "[metal_kernel] A thread of {} has over {LARGEST_FRAME} bytes of variables.", code.name
        ));
    }
    fs::read(folder.join(LIBRARY)).map_err(|cause| no_room(&cause))
}

fn load(image: &[u8], entry: &str, folder: &Path) -> Result<Entry> {
    let path = folder.join(LIBRARY);
    fs::write(&path, image).map_err(|cause| no_room(&cause))?;
    let failed = |cause: libloading::Error| no_room(std::error::Error::source(&cause).unwrap_or(&cause));
    // SAFETY: it is the user's kernel, which they have asked to run, with the entry point of `Target::Host`. The
    // library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(Library::new(&path).map_err(failed)?));
        Ok(*library.get(entry).map_err(failed)?)
    }
}
