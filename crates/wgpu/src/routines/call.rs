//! Binds operands and arguments to a hand-written shader, and records its dispatch.
//!
//! A shader sees operand `i` through `load{i}` and `store{i}`, which count elements from the
//! layout's offset, and its arguments as fields of `p`. `T` is the type that it computes in, with
//! `key`, and `combine` and `identity` if it folds. It defines `each(place)`, or `run` for itself.

use std::fmt::Write;

use unipool_codegen::{Dialect, WORKGROUP, Window, merged};
use unipool_ir::{BinaryOp, Dtype, Layout, Result};
use unipool_runtime::Operand;

use crate::device::Device;
use crate::library::{suffix, type_name};
use crate::memory::Allocation;
use crate::queue::Recorder;
use crate::wgsl::{Binding, Wgsl};

/// The entries of the table of walks: three walks, and each axis of arrays below 2³¹ elements.
const TABLE: usize = 64;

const EACH: &str = "fn run(thread: i32, group: i32, part: i32) {
    if group * 256 + thread < p.places { each(group * 256 + thread); }
}";

/// All that the text of a hand-written shader depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    code: &'static [&'static str],
    dtype: Dtype,
    fold: Option<BinaryOp>,
    bindings: Vec<Binding>,
    names: Vec<&'static str>,
    has_walks: bool,
}

impl Shader {
    pub(crate) fn text(&self, software: bool) -> String {
        let (dialect, wide) = (Wgsl(self.bindings.clone()), self.dtype.widened());
        let (mut fields, mut code) = (String::new(), format!("alias T = {};\n", type_name(wide)));
        _ = writeln!(code, "fn key(x: T) -> vec2u {{ return key_{}(x); }}", suffix(wide));
        let joined = self.fold.map_or("b".into(), |op| dialect.binary(op, wide, "a", "b"));
        _ = writeln!(code, "fn combine(a: T, b: T) -> T {{ return {joined}; }}");
        if let Some(nothing) = self.fold.and_then(|op| op.identity(wide)) {
            _ = writeln!(code, "fn identity() -> T {{ return {}; }}", dialect.literal(nothing));
        }
        for (index, binding) in self.bindings.iter().enumerate() {
            let (holder, at) = (type_name(binding.dtype), format!("let at = place + p.offset{index};"));
            let (read, values) = dialect.load(index, "at", 1, "word");
            _ = writeln!(
                code,
                "fn load{index}(place: i32) -> {holder} {{ {at} {read} return {}; }}",
                values[0]
            );
            if binding.atomic || binding.dtype.size() >= 4 {
                let write = dialect.store(index, "at", &["value".into()]);
                _ = writeln!(code, "fn store{index}(place: i32, value: {holder}) {{ {at} {write} }}");
            }
            _ = write!(fields, "offset{index}: i32, ");
        }
        self.names.iter().for_each(|name| _ = write!(fields, "{name}: i32, "));
        if self.has_walks {
            _ = write!(fields, "table: array<vec4i, {TABLE}>");
        }
        code.extend(self.code.iter().copied());
        dialect.frame(&fields, &(code + if self.names.contains(&"places") { EACH } else { "" }), software)
    }
}

/// Whether one binding and 32-bit indices reach all of `layout`, at `size` bytes an element.
pub(super) fn fits(device: &Device, layout: &Layout, size: usize) -> bool {
    let room = device.machine.window.unwrap_or(usize::MAX) - device.machine.alignment;
    layout.span().len() * size <= room && layout.size() <= 1 << 30
}

pub(super) struct Call<'a> {
    shader: Shader,
    alignment: usize,
    windows: Vec<Window<'a>>,
    offsets: Vec<u32>,
    arguments: Vec<u32>,
    walks: Vec<Layout>,
}

impl<'a> Call<'a> {
    pub(super) fn new(recorder: &Recorder, code: &'static [&'static str], dtype: Dtype) -> Self {
        let shader = Shader { code, dtype, fold: None, bindings: vec![], names: vec![], has_walks: false };
        let alignment = recorder.device.machine.alignment;
        Self { shader, alignment, windows: vec![], offsets: vec![], arguments: vec![], walks: vec![] }
    }

    pub(super) fn folding(mut self, op: Option<BinaryOp>) -> Self {
        self.shader.fold = op;
        self
    }

    pub(super) fn reads(self, operand: &Operand<'a>) -> Self {
        self.binds(operand, false)
    }

    pub(super) fn writes(self, operand: &Operand<'a>) -> Self {
        self.binds(operand, operand.dtype.size() < 4)
    }

    pub(super) fn binds(mut self, operand: &Operand<'a>, atomic: bool) -> Self {
        let (base, span, size) =
            (Allocation::of(operand.memory).start, operand.layout.span(), operand.dtype.size());
        let start = (base + span.start * size) / self.alignment * self.alignment;
        self.windows.push(Window { memory: operand.memory, bytes: start..base + span.end * size });
        self.offsets.push(((base + operand.layout.offset * size - start) / size) as u32);
        self.shader.bindings.push(Binding { dtype: operand.dtype, atomic });
        self
    }

    pub(super) fn with(mut self, arguments: &[(&'static str, usize)]) -> Self {
        self.shader.names.extend(arguments.iter().map(|(name, _)| name));
        self.arguments.extend(arguments.iter().map(|&(_, value)| value as u32));
        self
    }

    /// Adds a walk through the elements of `layout`, from offset zero.
    pub(super) fn walking(mut self, layout: &Layout) -> Self {
        self.shader.has_walks = true;
        self.walks.push(merged(layout));
        self
    }

    /// Runs `each` for so many places.
    pub(super) fn each(self, recorder: &mut Recorder, places: usize) -> Result<()> {
        self.with(&[("places", places)]).run(recorder, places.div_ceil(WORKGROUP))
    }

    /// Runs `run` on so many workgroups.
    pub(super) fn run(self, recorder: &mut Recorder, groups: usize) -> Result<()> {
        let mut words = [&[0], &self.offsets[..], &self.arguments].concat();
        if self.shader.has_walks {
            let mut table = vec![[0; 4]; self.walks.len()];
            for (index, walk) in self.walks.iter().enumerate() {
                table[index] = [table.len() as u32, (table.len() + walk.shape.len()) as u32, 0, 0];
                table.extend(walk.axes().map(|(length, stride)| [length as u32, stride as u32, 0, 0]));
            }
            table.resize(TABLE, [0; 4]);
            words.resize(words.len().next_multiple_of(4), 0);
            words.extend(table.as_flattened());
        }
        let device = &recorder.device;
        let compile = || device.compile(&self.shader.text(device.software), self.windows.len());
        let pipeline = device.routines.get(&self.shader, compile)?;
        recorder.record(pipeline, &words, &self.windows, groups, 1)
    }
}
