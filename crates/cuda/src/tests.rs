//! Checks that the kernels compile, which needs NVRTC but no GPU.
//!
//! NVRTC is looked for on the system's library path and in the Python environments `VIRTUAL_ENV` and
//! `.venv`. Without it the tests pass with a note, unless `UNIPOOL_TEST_STRICT=1`.

use std::path::PathBuf;
use std::{env, fs};

use unipool_codegen::samples;
use unipool_ir::{BinaryOp, Dtype, Format, Mode};

use crate::compile::Compiler;
use crate::routines::thin;
use crate::source::{self, File, Module};

fn compiler(capability: i32) -> Option<Compiler> {
    let children =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let environments =
        env::var_os("VIRTUAL_ENV").map(PathBuf::from).into_iter().chain(["../../.venv".into()]);
    let packages = environments
        .flat_map(|root| children(root.join("lib")))
        .flat_map(|python| children(python.join("site-packages/nvidia")));
    crate::add_library_dirs(packages.map(|package| package.join("lib")));
    let strict = env::var("UNIPOOL_TEST_STRICT").is_ok_and(|value| value == "1");
    Compiler::new(capability)
        .inspect_err(|cause| {
            assert!(!strict, "{cause}");
            eprintln!("skipped: {cause}");
        })
        .ok()
}

fn compile_all(capability: i32, sources: impl IntoIterator<Item = String>) {
    let Some(compiler) = compiler(capability) else { return };
    for source in sources {
        if let Err(cause) = compiler.compile(&source) {
            panic!("{cause}");
        }
    }
}

#[test]
fn generated_kernels_compile() {
    let variants = samples::variants(&crate::device::machine(132 * 2048), |_, _| true).unwrap();
    compile_all(90, variants.iter().map(source::generated));
}

#[test]
fn the_prelude_compiles_for_older_gpus() {
    let sources = [Dtype::F16, Dtype::BF16]
        .map(|dtype| Module::new(File::Scan, []).of(dtype).combining(BinaryOp::Add).with("STEPS", 2).text());
    compile_all(75, sources);
}

#[test]
fn hand_written_kernels_compile() {
    let (narrow, wide) = (|file| Module::new(file, []), |file| Module::new(file, [usize::MAX]));
    let indexed = |module: Module, index, count: usize| {
        module
            .with("INDEX", index)
            .with("INDICES", count)
            .with("POSITION_RANK", count)
            .with("SLICE_RANK", count)
    };
    let mut modules = vec![
        narrow(File::Random),
        wide(File::Random),
        narrow(File::Fft),
        narrow(File::Depthwise).of(Dtype::BF16).with("WIDTH", 8).with("TRANSPOSED", true),
        wide(File::Depthwise).of(Dtype::F64).with("WIDTH", 1).with("TRANSPOSED", false),
        narrow(File::MatmulTensor).of(Dtype::F32).with("TENSOR", 1).with("SEGMENTS", 1),
        wide(File::MatmulTensor).of(Dtype::F16).with("TENSOR", 1).with("INDEX", "u32"),
        indexed(narrow(File::Gather), "i32", 1).with("T", "uint4"),
        indexed(wide(File::Gather), "u64", 3).with("T", "u8"),
        indexed(wide(File::Scatter), "i64", 2).with("T", "uint2"),
        narrow(File::Scan).of(Dtype::F16).combining(BinaryOp::LogAddExp).with("STEPS", 2),
        wide(File::Matmul).of(Dtype::BF16).with("SEGMENTS", 1),
        narrow(File::Matmul).of(Dtype::F32).with("INDEX", "u32"),
        narrow(File::Conv).of(Dtype::F32).with("ROLE", 0),
        wide(File::Conv).of(Dtype::F16).with("ROLE", 1),
        narrow(File::Conv).of(Dtype::F64).with("ROLE", 2),
    ];
    for dtype in [Dtype::Bool, Dtype::I8, Dtype::U64, Dtype::BF16, Dtype::F64, Dtype::C64] {
        modules.push(narrow(File::Scan).of(dtype).combining(BinaryOp::Maximum).with("STEPS", 8));
        modules.push(narrow(File::Search).of(dtype));
        modules.push(
            narrow(File::Sort)
                .of(dtype)
                .with("THREADS", if dtype.size() == 8 { 256 } else { 512 })
                .with("EACH", 8),
        );
        if dtype.size() < 8 {
            modules.push(narrow(File::Sort).of(dtype).with("THREADS", 512).with("EACH", 16).with("BARE", 1));
        }
        if dtype != Dtype::Bool {
            modules.push(narrow(File::Matmul).of(dtype).with("RANK", 2));
            modules
                .push(narrow(File::Matmul).of(dtype).with("INDEX", "i64").with("WIDTH", 16 / dtype.size()));
        }
    }
    for (dtype, total, op) in [
        (Dtype::Bool, "i32", BinaryOp::Maximum),
        (Dtype::U8, "i32", BinaryOp::Add),
        (Dtype::I64, "i64", BinaryOp::Add),
        (Dtype::U64, "u64", BinaryOp::Multiply),
        (Dtype::BF16, "f64", BinaryOp::Add),
        (Dtype::F16, "f32", BinaryOp::Minimum),
        (Dtype::C64, "c128", BinaryOp::Add),
        (Dtype::C64, "c64", BinaryOp::Multiply),
    ] {
        let module = indexed(narrow(File::Scatter), "u32", 1).of(dtype).combining(op);
        modules.push(module.with("TOTAL", total).with("IS_SUM", op == BinaryOp::Add));
    }
    compile_all(90, modules.iter().map(Module::text));
}

#[test]
fn attention_kernels_compile() {
    let module = crate::routines::attention::module;
    let mut modules = vec![
        module(File::AttentionRows, Dtype::BF16, [128, 256], Some(Dtype::Bool), 1.0).with("PACK", 4),
        module(File::AttentionRows, Dtype::F32, [7, 33], None, 1.0).with("PACK", 1),
        module(File::AttentionTiles, Dtype::BF16, [256, 256], None, -1.0),
    ];
    for file in [File::AttentionGroups, File::AttentionTiles, File::AttentionHopper, File::AttentionGradient]
    {
        modules.push(module(file, Dtype::BF16, [128, 128], None, 1.0));
        modules.push(module(file, Dtype::F16, [80, 16], Some(Dtype::F16), 1.0));
    }
    compile_all(90, modules.iter().map(Module::text));
}

#[test]
fn products_with_weights_compile() {
    let affine = [1, 3, 4, 6, 8].map(|bits| (Mode::Affine, Some(bits)));
    let formats = affine.into_iter().chain([Mode::Mxfp4, Mode::Mxfp8, Mode::Nvfp4].map(|mode| (mode, None)));
    let mut modules = vec![thin::module(Dtype::F16, None, [2, 2]), thin::module(Dtype::BF16, None, [1, 1])];
    for (mode, bits) in formats {
        let (format, odd) = (Some(Format::new(mode, None, bits).unwrap()), bits == Some(3));
        modules.push(
            thin::with_format(Module::new(File::Quantized, []).of(Dtype::F32), format, !odd)
                .with("COLUMNS", 4),
        );
        modules.push(match odd {
            true => thin::module(Dtype::F16, format, [2, 4]).with("INDEX", "u32"),
            false => thin::module(Dtype::BF16, format, [1, 1]),
        });
    }
    compile_all(90, modules.iter().map(Module::text));
    compile_all(80, modules[1..6].iter().map(Module::text));
}
