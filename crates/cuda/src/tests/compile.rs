//! Every kernel goes through NVRTC.

use std::env;

use unipool_codegen::samples;
use unipool_ir::{
    BinaryOp, CustomCode, CustomInput, CustomKernel, Dtype, Format, InternedCode, KernelSource, Language,
    Linear, Mode, Spec, TemplateValue,
};

use super::layers;
use crate::arguments::{self, Argument};
use crate::compile::Compiler;
use crate::routines::attention::hopper::Warpgroups;
use crate::routines::attention::tiles::Tiles;
use crate::routines::linear::grouped::Grouped;
use crate::routines::linear::tiling::{Hardware, Tiling, with_format};
use crate::routines::linear::{code, plain};
use crate::source::{self, File, Module};

fn compiler(capability: i32) -> Option<Compiler> {
    super::find_libraries();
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
    let variants = samples::variants(&crate::device::machine(132, 2048), |_, _| true).unwrap();
    compile_all(90, variants.iter().map(source::generated));
    compile_all(90, variants.iter().step_by(8).map(|variant| source::horizontal(variant, 23)));
}

#[test]
fn arguments_that_differ_from_the_kernels_are_refused() {
    let Some(compiler) = compiler(90) else { return };
    let compiles = |fields: &str| {
        let kernel = format!("struct A {{ {fields} }}; __global__ void kernel(const A p) {{}}");
        compiler
            .compile(&(kernel + &arguments::assertions(&[("kernel", arguments::Thin::TYPE)], &|_| false)))
            .is_ok()
    };
    assert!(compiles("float* data; long long strides[2];"));
    for fields in [
        "long long strides[2]; float* data;",
        "float* other; long long strides[2];",
        "float* data; int strides[2];",
        "float* data; long long strides[3];",
        "float* data; long long between, strides[2];",
        "float* data; long long strides[2], last;",
    ] {
        assert!(!compiles(fields), "{fields}");
    }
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
    let depthwise = |module: Module, width: usize, run: usize| {
        module.with("WIDTH", width).with("RUN", run).with("TAPS", 3).with("STEP", 1)
    };
    let mut modules = vec![
        narrow(File::Fft),
        narrow(File::SmallGemm).with("BY_COLUMNS", true),
        wide(File::SmallGemm).with("BY_COLUMNS", false),
        narrow(File::LowRank).of(Dtype::BF16).with("TILES", 1).with("BY_COLUMNS", true),
        wide(File::LowRank).of(Dtype::F16).with("TILES", 4).with("BY_COLUMNS", false),
        depthwise(narrow(File::Depthwise).of(Dtype::BF16), 8, 4).with("TRANSPOSED", true),
        depthwise(wide(File::Depthwise).of(Dtype::F64), 1, 1).with("TRANSPOSED", false),
        narrow(File::Linalg).of(Dtype::F32).with("COMPLEX", false),
        wide(File::Linalg).of(Dtype::F64).with("COMPLEX", false),
        narrow(File::LinalgComplex).of(Dtype::C64).with("COMPLEX", true),
        narrow(File::Jacobi).of(Dtype::F64).with("COMPLEX", false).with("REAL", "f64"),
        wide(File::Jacobi).of(Dtype::C64).with("COMPLEX", true).with("REAL", "f32"),
        narrow(File::GatheredLowRank)
            .of(Dtype::F32)
            .with("INDEX", "u32")
            .with("RANK", 1)
            .with("ROWS", 4)
            .with("PACKS_LONG", true)
            .with("PACK", 4),
        wide(File::GatheredLowRank)
            .of(Dtype::BF16)
            .with("INDEX", "i64")
            .with("RANK", 2)
            .with("ROWS", 1)
            .with("PACKS_LONG", false)
            .with("PACK", 4),
        narrow(File::SegmentedLowRank)
            .of(Dtype::F32)
            .with("SEGMENTS", 1)
            .with("THIN", 1)
            .with("PACKS_LONG", true)
            .with("PACK", 4),
        narrow(File::MatmulTensor).of(Dtype::F32).with("TENSOR", 1).with("SEGMENTS", 1),
        wide(File::MatmulTensor).of(Dtype::F16).with("TENSOR", 1).with("INDEX", "u32").with("RANK", 2),
        indexed(narrow(File::Gather), "i32", 1).with("T", "uint4"),
        indexed(wide(File::Gather), "u64", 3).with("T", "u8"),
        indexed(wide(File::Scatter), "i64", 2).with("T", "uint2"),
        narrow(File::Scan).of(Dtype::F16).combining(BinaryOp::LogAddExp).with("STEPS", 2),
        wide(File::Matmul).of(Dtype::BF16).with("SEGMENTS", 1),
        narrow(File::Matmul).of(Dtype::F32).with("INDEX", "u32").with("RANK", 2),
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
            modules.push(narrow(File::Matmul).of(dtype).with("BATCH_RANK", 2));
            modules.push(
                narrow(File::Matmul)
                    .of(dtype)
                    .with("INDEX", "i64")
                    .with("RANK", 1)
                    .with("WIDTH", 16 / dtype.size()),
            );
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
        let lists = if dtype.is_float() { wide(File::ScatterWide) } else { narrow(File::ScatterWide) };
        for module in [narrow(File::Scatter), lists.with("PACK", 2).with("EACH", 4).with("FEW", 16)] {
            let module = indexed(module, "u32", 1).of(dtype).combining(op);
            modules.push(module.with("TOTAL", total).with("IS_SUM", op == BinaryOp::Add));
        }
    }
    compile_all(90, modules.iter().map(Module::text));
}

#[test]
fn attention_kernels_compile() {
    let module = crate::routines::attention::module;
    let pair = Warpgroups { consumers: 2, blocks: 1 };
    let mut modules = vec![
        module(File::AttentionRows, Dtype::BF16, [128, 256], Some(Dtype::Bool), 1.0)
            .with("PACK", 4)
            .with("HEADS", 4)
            .with("ABREAST", 2),
        module(File::AttentionRows, Dtype::F32, [7, 33], None, 1.0)
            .with("PACK", 1)
            .with("HEADS", 1)
            .with("ABREAST", 1),
        pair.module(module(File::AttentionHopper, Dtype::BF16, [200, 256], None, 1.0)),
        module(File::AttentionHopperTf32, Dtype::F32, [80, 48], Some(Dtype::U32), 1.0),
        Module::new(File::AttentionMask, []),
        module(File::AttentionGroups, Dtype::BF16, [576, 512], None, 1.0).with("TEAM", 4),
    ];
    for (bits, group) in [(8usize, 64usize), (2, 32)] {
        let plain = module(File::AttentionGroups, Dtype::BF16, [128, 64], None, 1.0);
        modules.push(plain.with("TEAM", 1).with("BITS", bits).with("GROUP", group));
    }
    for (dtype, features, mask, exact) in [
        (Dtype::BF16, [128, 128], None, false),
        (Dtype::F16, [256, 144], Some(Dtype::F16), false),
        (Dtype::F32, [64, 48], Some(Dtype::Bool), false),
        (Dtype::F32, [80, 16], None, true),
    ] {
        let packed = mask.map(|mask| if mask == Dtype::Bool { Dtype::U32 } else { mask });
        let [forward, backward] =
            [Tiles::forward, Tiles::backward].map(|tiles| tiles(hardware(86), dtype, features).unwrap());
        modules.push(forward.module(module(File::AttentionTiles, dtype, features, packed, -1.0), exact));
        modules.push(backward.module(module(File::AttentionGradient, dtype, features, mask, 1.0), exact));
    }
    for file in [File::AttentionGroups, File::AttentionHopper, File::AttentionGradientHopper] {
        modules.push(pair.module(module(file, Dtype::BF16, [128, 128], None, 1.0)).with("TEAM", 1));
        modules.push(pair.module(module(file, Dtype::F16, [80, 16], Some(Dtype::F16), 1.0)).with("TEAM", 1));
    }
    for (file, blocks) in [(File::AttentionHopper, 2), (File::AttentionGradientHopper, 3)] {
        let alone = Warpgroups { consumers: 1, blocks };
        modules.push(alone.module(module(file, Dtype::BF16, [64, 64], None, 1.0)));
    }
    compile_all(90, modules.iter().map(Module::text));
}

fn hardware(capability: i32) -> Hardware {
    let kibibytes = match capability {
        ..80 => 64,
        90 => 227,
        _ => 99,
    };
    Hardware { capability, multiprocessors: 132, warps: 132 * 64, shared_memory: kibibytes << 10 }
}

/// The source of a product for a GPU of this capability, gathered or not.
fn product(capability: i32, linear: &Linear, gathered: bool) -> String {
    let module = Tiling::new(hardware(capability), linear, gathered.then_some(1))
        .unwrap()
        .module
        .with("SKEWED", linear.depth != 2048);
    let module = if gathered { module.with("INDEX", "u32").with("RANK", 2) } else { module };
    code(linear, module, 0b0101_0101).text()
}

#[test]
fn products_with_weights_compile() {
    let mut sources = Vec::new();
    for (number, format) in layers::formats().enumerate() {
        let odd = number % 2 == 1;
        let half = if odd { Dtype::F16 } else { Dtype::BF16 };
        let depth = if odd { 1152 } else { 2048 };
        for (dtype, rows) in [(half, 1), (half, if odd { 20 } else { 3 }), (Dtype::F32, 1)] {
            let gathered = number % 3 == 1;
            sources.push(product(90, &plain(dtype, format, [rows, depth, 4096]), gathered));
        }
        if format.is_some() {
            let rows = [48, 80, 112, 144][number % 4];
            sources.push(product(90, &plain(half, format, [rows, depth, 4096]), false));
            sources.push(with_format(File::Dequantize, &plain(half, format, [1; 3]), true).text());
        }
    }
    compile_all(90, sources);
}

#[test]
fn grouped_products_compile() {
    for (number, format) in layers::formats().enumerate() {
        let half = [Dtype::BF16, Dtype::F16][number % 2];
        for (capability, dtype) in
            [([90, 90, 86][number % 3], half), [(90, Dtype::F32), (75, half)][number % 2]]
        {
            let (each, across) = (plain(dtype, format, [1; 3]), number % 4 >= 2);
            let all = Grouped { each, products: 8 << (number % 4), sources: 1, matrices: 1, across };
            let few = Grouped { products: 1, each: all.each.clone(), ..all }.skinny(hardware(capability));
            let blocks = few.into_iter().chain([all.block(hardware(capability))]);
            compile_all(
                capability,
                blocks.map(|block| block.module.with("INDEX", "u32").with("RANK", 2).text()),
            );
        }
    }
}

#[test]
fn prologues_and_epilogues_compile() {
    let format = Format::new(Mode::Affine, None, None).ok();
    for (capability, dtype, format, rows) in
        [(90, Dtype::BF16, format, 1), (80, Dtype::F16, None, 5), (75, Dtype::F16, format, 1)]
    {
        let shape = layers::Shape { dtype, format, rows, depth: 2048 };
        let layers = [
            shape.attention_input([32, 8], 64, 7.0),
            shape.gated(8192),
            shape.residual(2048),
            shape.mixed(77),
        ];
        compile_all(capability, layers.iter().map(|linear| product(capability, linear, false)));
    }
}

#[test]
fn the_program_around_a_users_cuda_source_compiles() {
    let source = KernelSource {
        name: "mine".into(),
        language: Language::Cuda,
        inputs: vec!["x".into()],
        outputs: vec!["y".into()],
        header: String::new(),
        source: "y[0] = T(x[elem_to_loc(WARP_SIZE, x_shape.data(), x_strides, x_ndim)]);".into(),
    };
    let kernel = CustomKernel {
        code: InternedCode::new(CustomCode::Source(source)),
        template: vec![("T".into(), TemplateValue::Type(Dtype::F32))],
        inputs: vec![CustomInput::Array(Spec::new(&[64], Dtype::BF16))],
        outputs: vec![Spec::new(&[], Dtype::F16)],
        grid: [1; 3],
        group: [1; 3],
        shared_memory: 0,
        initial: None,
        contiguous: false,
    };
    if compiler(90).is_some() {
        crate::compile_custom(&kernel, 90).unwrap();
    }
}
