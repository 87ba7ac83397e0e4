//! The SPIR-V of a shader with cooperative matrices: naga's, amended with what WGSL cannot say.
//!
//! The shader has matrices of 8 by 8 `float32`, which get the device's shape and the dtype of the factors. If that is
//! `bfloat16`, so is the shader's `f16`. Matrices also bring Vulkan's memory model, under which a barrier orders only
//! the accesses that ask for it, and naga's do not. And naga lays out all types, which only those of buffers may be.

use naga::back::spv;
use naga::proc::BoundsCheckPolicies;
use naga::valid::ModuleInfo;
use rustc_hash::{FxHashMap, FxHashSet};
use spirv::{
    Capability, CooperativeMatrixUse, Decoration, FPEncoding, MemoryAccess, MemorySemantics, Op, StorageClass,
};
use unipool_ir::Dtype;

use crate::matrices::Matrices;

const HEADER_WORDS: usize = 5;
/// The word of the header that is greater than all ids.
const BOUND: usize = 3;

pub(crate) fn write(
    module: &naga::Module,
    info: &ModuleInfo,
    matrices: Matrices,
) -> Result<Vec<u32>, spv::Error> {
    let options = spv::Options {
        // From this version on, all subgroups of a workgroup are full.
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        fake_missing_bindings: true,
        // The device checks buffers, and the indices of workgroup memory depend on no argument.
        bounds_check_policies: BoundsCheckPolicies::default(),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        use_storage_input_output_16: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    let words = spv::write_vec(module, info, &options, None)?;
    let mut amended = Amended::new(&words, matrices);
    instructions(&words).for_each(|(op, operands)| amended.add(op, operands));
    Ok([amended.preamble, amended.declarations, amended.functions].concat())
}

/// Those of a module, each with its operands.
pub(crate) fn instructions(module: &[u32]) -> impl Iterator<Item = (Op, &[u32])> {
    let mut rest = &module[HEADER_WORDS..];
    std::iter::from_fn(move || {
        let instruction = rest.split_off(..*rest.first()? as usize >> 16)?;
        Some((Op::from_u32(instruction[0] & 0xffff).expect("naga's opcodes are known"), &instruction[1..]))
    })
}

fn laid_out(module: &[u32]) -> FxHashSet<u32> {
    let outside = [StorageClass::StorageBuffer, StorageClass::Uniform, StorageClass::PushConstant];
    let mut types = FxHashSet::default();
    // A type is declared after its parts.
    for instruction in instructions(module).collect::<Vec<_>>().into_iter().rev() {
        match instruction {
            (Op::TypePointer, &[_, class, kind]) if outside.map(|class| class as u32).contains(&class) => {
                types.insert(kind);
            }
            (Op::TypeStruct | Op::TypeArray, [id, parts @ ..]) if types.contains(id) => types.extend(parts),
            _ => {}
        }
    }
    types
}

fn emit(words: &mut Vec<u32>, op: Op, operands: &[u32]) {
    words.push((operands.len() as u32 + 1) << 16 | op as u32);
    words.extend(operands);
}

/// A module in three parts, so that constants can be declared while its functions are written.
struct Amended {
    matrices: Matrices,
    preamble: Vec<u32>,
    declarations: Vec<u32>,
    functions: Vec<u32>,
    /// The ids of the types `u32` and `f16`.
    unsigned: u32,
    half: Option<u32>,
    /// The values of the `u32` constants so far, by id.
    constants: FxHashMap<u32, u32>,
    /// The ids of pointers to workgroup memory, and of their types.
    shared: FxHashSet<u32>,
    /// The ids of the types that buffers and immediate data are made of.
    laid_out: FxHashSet<u32>,
}

impl Amended {
    /// Starts with the two types that others come to depend on.
    fn new(module: &[u32], matrices: Matrices) -> Self {
        let id_of = |wanted: Op, kind: &[u32]| {
            let mut all = instructions(module);
            all.find(|&(op, operands)| op == wanted && operands[1..] == *kind)
                .map(|(_, operands)| operands[0])
        };
        let unsigned = id_of(Op::TypeInt, &[32, 0]).expect("every shader has `u32`");
        let half = id_of(Op::TypeFloat, &[16]);
        let (mut preamble, mut declarations) = (module[..HEADER_WORDS].to_vec(), Vec::new());
        emit(&mut declarations, Op::TypeInt, &[unsigned, 32, 0]);
        emit(&mut preamble, Op::Capability, &[Capability::VulkanMemoryModelDeviceScope as u32]);
        match half {
            Some(id) if matrices.dtype == Dtype::BF16 => {
                emit(&mut preamble, Op::Capability, &[Capability::BFloat16TypeKHR as u32]);
                emit(&mut preamble, Op::Capability, &[Capability::BFloat16CooperativeMatrixKHR as u32]);
                emit(&mut declarations, Op::TypeFloat, &[id, 16, FPEncoding::BFloat16KHR as u32]);
            }
            Some(id) => emit(&mut declarations, Op::TypeFloat, &[id, 16]),
            None => {}
        }
        let (functions, constants, shared) = Default::default();
        Self {
            matrices,
            preamble,
            declarations,
            functions,
            unsigned,
            half,
            constants,
            shared,
            laid_out: laid_out(module),
        }
    }

    /// The id of a `u32` constant.
    fn constant(&mut self, value: u32) -> u32 {
        if let Some((&id, _)) = self.constants.iter().find(|(_, known)| **known == value) {
            return id;
        }
        let id = self.preamble[BOUND];
        self.preamble[BOUND] += 1;
        emit(&mut self.declarations, Op::Constant, &[self.unsigned, id, value]);
        self.constants.insert(id, value);
        id
    }

    fn add(&mut self, op: Op, given: &[u32]) {
        const WORKGROUP: u32 = StorageClass::Workgroup as u32;
        const ORDERED: u32 = MemoryAccess::NON_PRIVATE_POINTER.bits();
        const LAYOUTS: [u32; 2] = [Decoration::ArrayStride as u32, Decoration::Offset as u32];
        let mut operands = given.to_vec();
        match (op, given) {
            (Op::ExtInstImport, _) if self.matrices.dtype == Dtype::BF16 => {
                let name = b"SPV_KHR_bfloat16\0\0\0\0".as_chunks().0.iter().copied().map(u32::from_le_bytes);
                emit(&mut self.preamble, Op::Extension, &name.collect::<Vec<_>>());
            }
            (Op::Decorate, &[id, decoration, _]) | (Op::MemberDecorate, &[id, _, decoration, _])
                if LAYOUTS.contains(&decoration) && !self.laid_out.contains(&id) =>
            {
                return;
            }
            (Op::TypeInt, [_, 32, 0]) | (Op::TypeFloat, [_, 16]) => return,
            (Op::Constant, &[kind, id, value]) if kind == self.unsigned => {
                _ = self.constants.insert(id, value)
            }
            (Op::TypeCooperativeMatrixKHR, &[id, single, scope, _, _, role]) => {
                let ([m, n, k], factor) = (self.matrices.shape.map(u32::from), self.half.unwrap_or(single));
                let (element, rows, columns) = match CooperativeMatrixUse::from_u32(self.constants[&role]) {
                    Some(CooperativeMatrixUse::MatrixAKHR) => (factor, m, k),
                    Some(CooperativeMatrixUse::MatrixBKHR) => (factor, k, n),
                    _ => (single, m, n),
                };
                operands = vec![id, element, scope, self.constant(rows), self.constant(columns), role];
            }
            (Op::TypePointer, &[id, WORKGROUP, _]) => _ = self.shared.insert(id),
            (Op::Variable | Op::AccessChain, &[kind, id, ..]) if self.shared.contains(&kind) => {
                self.shared.insert(id);
            }
            (Op::Load, [_, _, pointer])
            | (Op::Store, [pointer, _])
            | (Op::CooperativeMatrixLoadKHR, [_, _, pointer, _, _])
            | (Op::CooperativeMatrixStoreKHR, [pointer, _, _, _])
                if self.shared.contains(pointer) =>
            {
                operands.push(ORDERED);
            }
            (Op::ControlBarrier, [_, _, semantics]) => {
                let flushes = MemorySemantics::MAKE_AVAILABLE | MemorySemantics::MAKE_VISIBLE;
                operands[2] = self.constant(self.constants[semantics] | flushes.bits());
            }
            _ => {}
        }
        let part = match op {
            _ if op == Op::Function || !self.functions.is_empty() => &mut self.functions,
            Op::Capability
            | Op::Extension
            | Op::ExtInstImport
            | Op::MemoryModel
            | Op::EntryPoint
            | Op::ExecutionMode
            | Op::Decorate
            | Op::MemberDecorate => &mut self.preamble,
            _ => &mut self.declarations,
        };
        emit(part, op, &operands);
    }
}
