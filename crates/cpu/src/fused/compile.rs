//! Turns a program into steps on the registers of one tile.

use smallvec::SmallVec;
use unipool_ir::{BinaryOp, Dtype, Expr, Instruction, UnaryOp, Value};

use super::tiling::{Method, Tiling, walk};
use super::{Problem, Source};
use crate::loops::{self, Fold, Loop, Repeat};
use crate::memory::Axes;

/// An index into [`Code::registers`].
pub(super) type Reg = u32;

/// How many distinct elements a value has in a tile.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Extent {
    One,
    /// One for each line.
    Line,
    Full,
}

/// Holds one value of a tile, densely.
#[derive(Clone, Copy)]
pub(super) struct Register {
    pub extent: Extent,
    /// The bytes of an element.
    pub size: u8,
    /// Whether it already has a home: an operand, a constant or a total.
    bound: bool,
    /// The last step that reads it.
    last_use: u32,
    /// Which of the equal parts of the working memory it is; none for a constant.
    pub slot: Option<u32>,
}

/// A register that holds an entry of the kernel's constants, in its own dtype or widened.
#[derive(Clone, Copy)]
pub(super) struct Constant {
    pub register: Reg,
    pub index: usize,
    pub dtype: Dtype,
}

/// Where the tiles of an operand lie, and the register that stands for it.
pub(super) struct Access {
    /// As in its [`Source`].
    pub start: Option<usize>,
    pub lines: Axes,
    pub columns: Axes,
    pub register: Reg,
    /// For an output: whether its register may be computed in place.
    pub direct: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Makes this access's register hold its tile.
    Read(usize),
    /// The same for a counter.
    Count(usize),
    /// Writes this access's register to its tile, unless it was computed there.
    Write(usize),
    Apply(Loop, Reg, [Reg; 3]),
    /// Copies the second register to the first, repeating elements if its extent is greater.
    Spread(Reg, Reg),
    /// Folds each line of the second register into the first.
    Fold(Fold, Reg, Reg),
    /// Joins the second register to the totals in the first.
    Accumulate(Fold, Reg, Reg),
}

/// Steps to run on a tile.
#[derive(Default)]
pub(super) struct Phase {
    pub steps: Vec<Step>,
    /// How many of the first steps give the same for all tiles of one size in the same columns.
    pub invariant: usize,
    pub reads: SmallVec<[Access; 3]>,
    pub writes: SmallVec<[Access; 1]>,
}

/// The running totals of one reduction.
pub(super) struct Total {
    pub register: Reg,
    pub identity: u64,
    pub accumulate: Fold,
}

pub(crate) struct Code {
    pub(super) registers: Vec<Register>,
    pub(super) constants: Vec<Constant>,
    /// What runs on each tile.
    pub(super) body: Phase,
    /// What runs on the totals after a span of tiles, with one line for each row.
    pub(super) finish: Phase,
    pub(super) totals: SmallVec<[Total; 2]>,
    pub(super) slots: usize,
    pub(super) slot_bytes: usize,
    /// Rough cycles for sixteen points.
    pub(super) cost: usize,
    /// Whether there is enough arithmetic to hide the loading of the next tile behind.
    pub(super) prefetches: bool,
}

impl Code {
    /// With `partials`, totals go there instead of being finished; `spans` is their axis and length.
    pub(super) fn new(
        problem: &Problem<'_>,
        tiling: &Tiling,
        partials: &[Source],
        spans: (usize, usize),
    ) -> Self {
        let program = &problem.fused.program;
        let mut compiler = Compiler {
            problem,
            lines: &tiling.lines.axes,
            columns: &tiling.columns.axes,
            per_line: if tiling.lines.step == 1 { Extent::One } else { Extent::Line },
            forms: Vec::new(),
            constants: Vec::new(),
            registers: Vec::with_capacity(program.instructions.len() + 4),
            phase: Phase { steps: Vec::with_capacity(program.instructions.len() + 4), ..Phase::default() },
            cost: 0,
        };
        let first_pass = problem.partials.is_empty();
        let mut totals = SmallVec::new();
        let (mut body, cost, mut finish);
        if tiling.method == Method::Whole {
            compiler.translate(|per_row| per_row || first_pass, Reductions::Fold, &mut totals);
            (body, cost, finish) = (compiler.phase, compiler.cost, Phase::default());
        } else {
            let keep = Reductions::Accumulate { fold_first: tiling.method == Method::Across };
            compiler.translate(|per_row| !per_row && first_pass, keep, &mut totals);
            (body, cost) = (std::mem::take(&mut compiler.phase), compiler.cost);
            // Totals are kept in the shape of a tile, and end as one for each row.
            let rows = tiling.kept_and_along().0;
            (compiler.lines, compiler.columns) = (&rows.axes, &[]);
            compiler.per_line = if rows.step == 1 { Extent::One } else { Extent::Line };
            totals.iter().for_each(|t| compiler.registers[t.register as usize].extent = compiler.per_line);
            if partials.is_empty() {
                compiler.translate(|per_row| per_row, Reductions::Done, &mut totals);
            }
            for (total, partial) in totals.iter().zip(partials) {
                compiler.write(partial, total.register);
            }
            finish = compiler.phase;
            for (access, partial) in finish.writes.iter_mut().zip(partials) {
                access.columns = Axes::new([(spans.1, partial.strides[spans.0])]);
            }
        }
        let mut registers = compiler.registers;
        if tiling.lines.step > 1 && tiling.lines.count() > 1 {
            body.hoist_invariants(&mut registers, &compiler.constants);
        }
        let slots = assign_slots(&mut registers, &body, totals.len());
        let slots = slots.max(assign_slots(
            &mut registers,
            &finish,
            if body.invariant > 0 { slots } else { totals.len() },
        ));
        let widest = registers.iter().map(|register| usize::from(register.size)).max().unwrap_or(1);
        // An odd number of cache lines, so that registers do not compete for the same cache sets.
        let slot_bytes = ((tiling.lines.step * tiling.columns.step * widest).div_ceil(64) | 1) * 64;
        let large = tiling.lines.total.saturating_mul(tiling.columns.total) >= 1 << 17;
        let prefetches = large && body.steps.len() > body.reads.len() + body.writes.len() + 2;
        Self {
            registers,
            constants: compiler.constants,
            body,
            finish,
            totals,
            slots,
            slot_bytes,
            cost,
            prefetches,
        }
    }
}

impl Phase {
    /// The register that `step` writes afresh, and those that it reads.
    fn registers(&self, step: Step) -> (Option<Reg>, impl Iterator<Item = Reg> + use<>) {
        let (written, read) = match step {
            Step::Read(access) | Step::Count(access) => (Some(self.reads[access].register), None),
            Step::Write(access) => (None, Some([self.writes[access].register; 3])),
            Step::Apply(_, out, operands) => (Some(out), Some(operands)),
            Step::Spread(out, from) | Step::Fold(_, out, from) => (Some(out), Some([from; 3])),
            Step::Accumulate(_, _, from) => (None, Some([from; 3])),
        };
        (written, read.into_iter().flatten())
    }

    /// Puts first the steps that are the same for every line, such as the copies of a bias for all lines of a tile.
    /// What the others read of those is never freed.
    fn hoist_invariants(&mut self, registers: &mut [Register], constants: &[Constant]) {
        let mut is_invariant = vec![false; registers.len()];
        constants.iter().for_each(|constant| is_invariant[constant.register as usize] = true);
        let (mut first, rest): (Vec<_>, Vec<_>) = self.steps.iter().partition(|&&step| {
            let (Some(written), mut read) = self.registers(step) else { return false };
            is_invariant[written as usize] = self.writes.iter().all(|write| write.register != written)
                && match step {
                    Step::Read(access) | Step::Count(access) => self.reads[access].lines.is_still(),
                    _ => read.all(|register| is_invariant[register as usize]),
                };
            is_invariant[written as usize]
        });
        self.invariant = first.len();
        first.extend(rest);
        self.steps = first;
        for (index, &step) in self.steps.iter().enumerate() {
            for register in self.registers(step).1.map(|register| register as usize) {
                let stays = is_invariant[register] && index >= self.invariant;
                registers[register].last_use = if stays { u32::MAX } else { index as u32 };
            }
        }
    }
}

/// Lets registers that are never live together share memory; the first slots are `taken`.
fn assign_slots(registers: &mut [Register], phase: &Phase, taken: usize) -> usize {
    let mut free = SmallVec::<[u32; 16]>::new();
    let mut slots = taken as u32;
    for (index, step) in phase.steps.iter().enumerate() {
        let (written, read) = phase.registers(*step);
        if let Some(written) = written {
            registers[written as usize].slot = free.pop().or_else(|| {
                slots += 1;
                Some(slots - 1)
            });
        }
        for register in read {
            let register = &mut registers[register as usize];
            if register.last_use == index as u32 {
                register.last_use = u32::MAX;
                free.extend(register.slot.filter(|&slot| slot >= taken as u32));
            }
        }
    }
    slots as usize
}

/// What a phase does about reductions.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reductions {
    /// Folds each line.
    Fold,
    /// Adds the tile to the totals.
    Accumulate { fold_first: bool },
    /// Takes the totals.
    Done,
}

/// The registers that hold a value. Only a `bool` or a 16-bit float has different ones.
#[derive(Clone, Copy, Default)]
struct Forms {
    needed: bool,
    /// A `bool` as it was loaded, with any byte for true.
    bytes: Option<Reg>,
    /// In its dtype.
    stored: Option<Reg>,
    /// In the type that arithmetic is done in.
    wide: Option<Reg>,
}

struct Compiler<'a> {
    problem: &'a Problem<'a>,
    lines: &'a [usize],
    columns: &'a [usize],
    /// The extent of what is the same along a line.
    per_line: Extent,
    forms: Vec<Forms>,
    constants: Vec<Constant>,
    registers: Vec<Register>,
    phase: Phase,
    cost: usize,
}

impl Compiler<'_> {
    /// Emits the stores that `wanted` picks by their `per_row`, and all that they need.
    fn translate(
        &mut self,
        wanted: impl Fn(bool) -> bool,
        reductions: Reductions,
        totals: &mut SmallVec<[Total; 2]>,
    ) {
        let problem = self.problem;
        let program = &problem.fused.program;
        let is_map = problem.fused.reduced.is_empty();
        let stores =
            || program.stores.iter().zip(problem.outputs).filter(|(s, _)| is_map || wanted(s.per_row));
        self.forms = vec![Forms::default(); program.instructions.len()];
        stores().for_each(|(store, _)| self.forms[store.value].needed = true);
        for (value, instruction) in program.instructions.iter().enumerate().rev() {
            let reduces = matches!(instruction.expr, Expr::Reduce(..));
            self.forms[value].needed |= reduces;
            let supplied = reduces && (reductions == Reductions::Done || !problem.partials.is_empty());
            if self.forms[value].needed && !supplied {
                instruction.expr.operands().for_each(|operand| self.forms[operand].needed = true);
            }
        }
        let mut seen = 0;
        for (value, &instruction) in program.instructions.iter().enumerate() {
            if let Expr::Reduce(..) = instruction.expr {
                let total = self.reduce(instruction, seen, reductions, totals);
                self.define(value, total);
                seen += 1;
            } else if self.forms[value].needed {
                self.compute(value, instruction);
            }
        }
        // All is computed before the first write, which may replace an input.
        let results: SmallVec<[Reg; 4]> = stores().map(|(store, _)| self.stored(store.value)).collect();
        for (register, (_, output)) in results.into_iter().zip(stores()) {
            self.write(output, register);
        }
    }

    fn reduce(
        &mut self,
        Instruction { expr, dtype, .. }: Instruction,
        index: usize,
        reductions: Reductions,
        totals: &mut SmallVec<[Total; 2]>,
    ) -> Reg {
        let (Expr::Reduce(op, operand), false) = (expr, reductions == Reductions::Done) else {
            return totals[index].register;
        };
        let operand = match self.problem.partials.get(index) {
            Some(partial) => self.read(partial, dtype, Step::Read),
            None => self.wide(operand),
        };
        let mut part = self.spread(operand, Extent::Full);
        if reductions != (Reductions::Accumulate { fold_first: false }) {
            let folded = self.register(self.per_line, dtype.size());
            self.emit(Step::Fold(loops::fold(op, dtype), folded, part), &[part], 2);
            part = folded;
        }
        if reductions == Reductions::Fold {
            return part;
        }
        let (register, accumulate) =
            (self.register(Extent::Full, dtype.size()), loops::accumulate(op, dtype));
        let total = &mut self.registers[register as usize];
        (total.slot, total.bound) = (Some(index as u32), true);
        self.emit(Step::Accumulate(accumulate, register, part), &[part], 2);
        totals.push(Total { register, identity: op.identity(dtype).bits(), accumulate });
        register
    }

    fn compute(&mut self, value: Value, Instruction { expr, dtype, .. }: Instruction) {
        let problem = self.problem;
        let wide_size = dtype.widened().size();
        // The result, and whether it is a `float32` that has yet to be rounded to 16 bits.
        let (result, rounds) = match expr {
            Expr::Load(input) => {
                let loaded = self.read(&problem.inputs[input], dtype, Step::Read);
                return if dtype == Dtype::Bool {
                    self.forms[value].bytes = Some(loaded)
                } else {
                    self.define(value, loaded)
                };
            }
            Expr::Counter(index) => (self.read(&problem.counters[index], dtype, Step::Count), false),
            Expr::Constant(index) => {
                self.forms[value].stored = Some(self.constant(index, dtype));
                let widened = dtype.is_half().then(|| self.constant(index, Dtype::F32));
                self.forms[value].wide = widened.or(self.forms[value].stored);
                return;
            }
            Expr::Unary(op, a) => {
                use UnaryOp::*;
                let exact = matches!(op, Abs | Negative | Sign | Not | Floor | Ceil | Round | Trunc);
                let (function, a) = (loops::unary(op, self.dtype(a).widened()), self.wide(a));
                let cost = match op {
                    Erfc | Lgamma | Digamma | I0 | I1 => 512,
                    _ if exact => 2,
                    _ => 16,
                };
                (self.apply(function, wide_size, &[a], cost), !exact)
            }
            Expr::Binary(op, a, b) => {
                if let Some(function) = loops::binary_as_stored(op, self.dtype(a))
                    && let Some((a, b)) = self.as_stored(a).zip(self.as_stored(b))
                {
                    let result = self.apply(function, dtype.size(), &[a, b], 3);
                    return self.define(value, result);
                }
                (self.binary(op, a, b, wide_size), !matches!(op, BinaryOp::Maximum | BinaryOp::Minimum))
            }
            Expr::Select(mask, a, b) => {
                let mask = self.as_stored(mask).expect("operands come first");
                if let (Some(a), Some(b)) = (self.forms[a].stored, self.forms[b].stored) {
                    let chosen = self.apply(loops::select(dtype.size()), dtype.size(), &[mask, a, b], 3);
                    return self.define(value, chosen);
                }
                let operands = [mask, self.wide(a), self.wide(b)];
                (self.apply(loops::select(wide_size), wide_size, &operands, 3), false)
            }
            Expr::Random(operands) => (self.random(operands), false),
            Expr::Cast(a) => (self.cast(a, dtype.widened()), true),
            Expr::Reduce(..) => unreachable!("reductions are translated apart"),
        };
        match (dtype.is_half(), rounds) {
            (false, _) => self.define(value, result),
            (true, false) => self.forms[value].wide = Some(result),
            (true, true) => self.forms[value].stored = Some(self.convert(result, Dtype::F32, dtype)),
        }
    }

    fn binary(&mut self, op: BinaryOp, a: Value, b: Value, size: usize) -> Reg {
        use BinaryOp::*;
        let dtype = self.dtype(a).widened();
        let cost = if matches!(op, FloorDivide | Remainder | Power | Atan2 | LogAddExp) { 48 } else { 2 };
        let (a, b) = (self.wide(a), self.wide(b));
        let extent = self.extent(a).max(self.extent(b));
        let repeat = match (self.extent(a), self.extent(b)) {
            (Extent::One, Extent::Line | Extent::Full) => Repeat::Left,
            (Extent::Line | Extent::Full, Extent::One) => Repeat::Right,
            _ => Repeat::Neither,
        };
        if repeat != Repeat::Neither
            && let Some(function) = loops::binary(op, dtype, repeat)
        {
            let out = self.register(extent, size);
            self.emit(Step::Apply(function, out, [a, b, b]), &[a, b], cost);
            return out;
        }
        let function = loops::binary(op, dtype, Repeat::Neither).expect("every op has a plain loop");
        self.apply(function, size, &[a, b], cost)
    }

    fn random(&mut self, operands: [Value; 4]) -> Reg {
        let [first, second, counter, words] = operands.map(|operand| self.wide(operand));
        let key = self.apply(loops::join_key(), 8, &[first, second], 2);
        let (one_key, extent) = (self.extent(key) == Extent::One, self.extent(key).max(self.extent(counter)));
        let operands =
            [if one_key { key } else { self.spread(key, extent) }, self.spread(counter, extent), words];
        let out = self.register(extent, 4);
        self.emit(Step::Apply(loops::random(one_key), out, operands), &operands, 32);
        out
    }

    fn cast(&mut self, value: Value, to: Dtype) -> Reg {
        let (mut register, mut from) = (self.wide(value), self.dtype(value).widened());
        if from != to && to != Dtype::Bool && (from == Dtype::C64 || to == Dtype::C64) && from != Dtype::F32 {
            (register, from) = (self.convert(register, from, Dtype::F32), Dtype::F32);
        }
        let same_bits = from == to || !from.is_inexact() && to.is_integer() && from.size() == to.size();
        if same_bits { register } else { self.convert(register, from, to) }
    }

    fn convert(&mut self, register: Reg, from: Dtype, to: Dtype) -> Reg {
        self.apply(loops::cast(from, to), to.size(), &[register], 2)
    }

    fn dtype(&self, value: Value) -> Dtype {
        self.problem.fused.program.instructions[value].dtype
    }

    fn extent(&self, register: Reg) -> Extent {
        self.registers[register as usize].extent
    }

    /// Records the register that has `value` in its own dtype.
    fn define(&mut self, value: Value, register: Reg) {
        self.forms[value].stored = Some(register);
        self.forms[value].wide = (!self.dtype(value).is_half()).then_some(register);
    }

    fn as_stored(&self, value: Value) -> Option<Reg> {
        self.forms[value].stored.or(self.forms[value].bytes)
    }

    fn wide(&mut self, value: Value) -> Reg {
        self.forms[value].wide.unwrap_or_else(|| {
            let (stored, dtype) = (self.as_stored(value).expect("operands come first"), self.dtype(value));
            let wide = self.convert(stored, dtype, dtype.widened());
            *self.forms[value].wide.insert(wide)
        })
    }

    fn stored(&mut self, value: Value) -> Reg {
        self.forms[value].stored.unwrap_or_else(|| {
            let wide = self.wide(value);
            if self.dtype(value).is_half() { self.convert(wide, Dtype::F32, self.dtype(value)) } else { wide }
        })
    }

    fn register(&mut self, extent: Extent, size: usize) -> Reg {
        let size = size as u8;
        self.registers.push(Register { extent, size, bound: false, last_use: u32::MAX, slot: None });
        self.registers.len() as Reg - 1
    }

    fn constant(&mut self, index: usize, dtype: Dtype) -> Reg {
        let register = self.register(Extent::One, dtype.size());
        self.registers[register as usize].bound = true;
        self.constants.push(Constant { register, index, dtype });
        register
    }

    fn emit(&mut self, step: Step, reads: &[Reg], cost: usize) {
        for &register in reads {
            self.registers[register as usize].last_use = self.phase.steps.len() as u32;
        }
        self.cost += cost;
        self.phase.steps.push(step);
    }

    fn apply(&mut self, function: Loop, size: usize, operands: &[Reg], cost: usize) -> Reg {
        let extent = operands.iter().fold(Extent::One, |widest, &operand| widest.max(self.extent(operand)));
        let mut spread = [self.spread(operands[0], extent); 3];
        for (place, &operand) in operands.iter().enumerate().skip(1) {
            spread[place] = self.spread(operand, extent);
        }
        let out = self.register(extent, size);
        self.emit(Step::Apply(function, out, spread), &spread, if extent == Extent::Full { cost } else { 0 });
        out
    }

    fn spread(&mut self, from: Reg, extent: Extent) -> Reg {
        if self.extent(from) == extent { from } else { self.copy(from, extent) }
    }

    fn copy(&mut self, from: Reg, extent: Extent) -> Reg {
        let out = self.register(extent, self.registers[from as usize].size.into());
        self.emit(Step::Spread(out, from), &[from], 1);
        out
    }

    /// The access to `source`, without its register yet, and the extent of its tiles.
    fn access(&self, source: &Source) -> (Access, Extent) {
        let shape = self.problem.shape;
        let (lines, columns) = (walk(source, self.lines, shape), walk(source, self.columns, shape));
        let extent = match (lines.is_still(), columns.is_still()) {
            (true, true) => Extent::One,
            (false, true) => self.per_line,
            (_, false) => Extent::Full,
        };
        (Access { start: source.start, lines, columns, register: 0, direct: false }, extent)
    }

    fn read(&mut self, source: &Source, dtype: Dtype, step: fn(usize) -> Step) -> Reg {
        let (access, extent) = self.access(source);
        let register = self.register(extent, dtype.size());
        self.registers[register as usize].bound = true;
        self.emit(step(self.phase.reads.len()), &[], if extent == Extent::Full { 4 } else { 0 });
        self.phase.reads.push(Access { register, ..access });
        register
    }

    fn write(&mut self, output: &Source, from: Reg) {
        let (access, extent) = self.access(output);
        let Register { bound, extent: own, .. } = self.registers[from as usize];
        let register = if own == extent { from } else { self.copy(from, extent) };
        let direct = !bound || own != extent;
        self.registers[register as usize].bound = true;
        self.emit(Step::Write(self.phase.writes.len()), &[register], 4);
        self.phase.writes.push(Access { register, direct, ..access });
    }
}
