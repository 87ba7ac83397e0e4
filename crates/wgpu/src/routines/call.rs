//! Binds operands and arguments to a hand-written shader, and records its dispatch.

use smallvec::SmallVec;
use unipool_codegen::{WORKGROUP, merged};
use unipool_ir::{BinaryOp, Dtype, Layout, Result};
use unipool_runtime::Operand;

use super::linear::{Argument, Programs};
use super::shader::{Code, Run, SHORT_TABLE, Shader};
use crate::device::Device;
use crate::matrices::Factors;
use crate::memory::Allocation;
use crate::operand::{Binding, Bound};
use crate::pipeline::Source;
use crate::queue::{Recorder, Words};

/// The entries of a table for three walks, and each axis of arrays below 2³¹ elements.
const LONG_TABLE: usize = 96;

/// Neighbouring elements along an axis, which a shader takes together from multiples of their number.
#[derive(Clone, Copy)]
pub(super) struct Along {
    pub axis: usize,
    pub length: usize,
    /// Whether the shader does start at such multiples.
    pub regular: bool,
}

impl Along {
    pub(super) fn last(operand: &Operand, length: usize) -> Self {
        Self { axis: operand.layout.shape.len() - 1, length, regular: true }
    }
}

pub(super) struct Call<'a> {
    shader: Shader,
    device: &'static Device,
    bound: SmallVec<[Bound<&'a Allocation>; 8]>,
    offsets: SmallVec<[u32; 8]>,
    arguments: Words,
    walks: SmallVec<[Layout; 3]>,
}

impl<'a> Call<'a> {
    pub(super) fn new(recorder: &Recorder, code: &'static [&'static str], dtype: Dtype) -> Self {
        let (bound, offsets, arguments, walks) = Default::default();
        Self {
            shader: Shader::new(Code(code), dtype),
            device: recorder.device,
            bound,
            offsets,
            arguments,
            walks,
        }
    }

    pub(super) fn folding(mut self, op: Option<BinaryOp>) -> Self {
        self.shader.fold = op;
        self
    }

    /// Adds the code that multiplies tiles.
    pub(super) fn tiled(mut self) -> Self {
        self.shader.tiled = true;
        self
    }

    /// Adds cooperative matrices for so many subgroups, with so many cells of workgroup memory.
    pub(super) fn cooperating(mut self, factors: Factors, teams: usize, cells: usize) -> Self {
        (self.shader.factors, self.shader.threads) = (Some(factors), factors.threads(teams));
        self.constants(&factors.constants(teams, cells))
    }

    /// The elements of a side of a product that a thread loads together.
    pub(super) fn run_length(&self) -> usize {
        if self.shader.factors.is_some() { 8 } else { 4 }
    }

    pub(super) fn reads(self, operand: &Operand<'a>) -> Self {
        self.binds(operand, Binding::new(operand.dtype, operand.dtype.size(), false), None)
    }

    pub(super) fn writes(self, operand: &Operand<'a>) -> Self {
        self.binds(operand, Binding::new(operand.dtype, operand.dtype.size(), true), None)
    }

    /// Binds words that the shader itself changes with atomics.
    pub(super) fn updates(self, operand: &Operand<'a>) -> Self {
        let mut binding = Binding::new(operand.dtype, 4, true);
        binding.atomic = true;
        self.binds(operand, binding, None)
    }

    pub(super) fn reads_runs(self, operand: &Operand<'a>, along: Along) -> Self {
        self.binds_runs(operand, along, false)
    }

    pub(super) fn writes_runs(self, operand: &Operand<'a>, along: Along) -> Self {
        self.binds_runs(operand, along, true)
    }

    fn binds_runs(
        self,
        operand: &Operand<'a>,
        Along { axis, length, regular }: Along,
        written: bool,
    ) -> Self {
        let (Layout { shape, strides, offset }, size) = (&operand.layout, operand.dtype.size());
        let others = (0..shape.len()).filter(|&other| other != axis && shape[other] > 1);
        let steps = others.fold(length, |steps, other| steps | strides[other].unsigned_abs());
        let first = Allocation::of(operand.memory).start + offset * size;
        let grain = 1 << (first | (steps * size) | 16).trailing_zeros();
        let whole = regular && grain >= 4 && strides[axis] == 1 && shape[axis].is_multiple_of(length);
        let binding = Binding::new(operand.dtype, if whole { grain } else { size }, written);
        self.binds(operand, binding, Some(Run { length: length as u8, whole }))
    }

    fn binds(mut self, operand: &Operand<'a>, binding: Binding, run: Option<Run>) -> Self {
        let (base, span, size) =
            (Allocation::of(operand.memory).start, operand.layout.span(), operand.dtype.size());
        let alignment = self.device.machine.alignment;
        let bytes = (base + span.start * size) / alignment * alignment..base + span.end * size;
        let (binding, bound) = binding.spanning(self.device, operand.memory, &bytes);
        self.offsets.push(((base + operand.layout.offset * size - bound.start) / size) as u32);
        self.bound.push(bound);
        self.shader.bindings.push(binding);
        self.shader.runs.push(run);
        self
    }

    pub(super) fn with(mut self, arguments: &[(&'static str, usize)]) -> Self {
        self.shader.names.extend(arguments.iter().map(|&(name, _)| name));
        self.arguments.extend(arguments.iter().map(|&(_, value)| value as u32));
        self
    }

    /// Adds generated code, with the `value` of each of its arguments. No named one may follow.
    pub(super) fn generating(mut self, programs: Programs, value: impl Fn(Argument) -> u32) -> Self {
        programs.arguments(|argument| self.arguments.push(value(argument)));
        self.shader.programs = Some(Box::new(programs));
        self
    }

    /// Numbers that are compiled in.
    pub(super) fn constants(mut self, constants: &[(&'static str, usize)]) -> Self {
        self.shader.constants.extend_from_slice(constants);
        self
    }

    /// Adds a walk through the elements of `layout`, from offset zero.
    pub(super) fn walking(mut self, layout: &Layout) -> Self {
        self.walks.push(merged(layout));
        self
    }

    /// Runs `each` for so many places.
    pub(super) fn each(self, recorder: &mut Recorder, places: usize) -> Result<()> {
        self.with(&[("places", places)]).run(recorder, places.div_ceil(WORKGROUP), 1)
    }

    /// Runs `run` on `groups` by `parts` workgroups.
    pub(super) fn run(mut self, recorder: &mut Recorder, groups: usize, parts: usize) -> Result<()> {
        let mut words = Words::from_slice(&[0]);
        words.extend_from_slice(&self.offsets);
        words.extend_from_slice(&self.arguments);
        if !self.walks.is_empty() {
            let mut table = SmallVec::<[[u32; 4]; SHORT_TABLE]>::from_elem([0; 4], self.walks.len());
            for (index, walk) in self.walks.iter().enumerate() {
                table[index] = [table.len() as u32, (table.len() + walk.shape.len()) as u32, 0, 0];
                table.extend(walk.axes().map(|(length, stride)| [length as u32, stride as u32, 0, 0]));
            }
            self.shader.table = if table.len() <= SHORT_TABLE { SHORT_TABLE } else { LONG_TABLE };
            table.resize(self.shader.table, [0; 4]);
            words.resize(words.len().next_multiple_of(4), 0);
            words.extend_from_slice(table.as_flattened());
        }
        Binding::note_aliases(&mut self.shader.bindings, &self.bound);
        recorder.record(&Source::Written(self.shader), &self.bound, &words, [groups, parts])
    }
}
