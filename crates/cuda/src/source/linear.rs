//! Writes the prologue and the epilogues of a product, as the functions that its kernel calls.
//!
//! Each program has its inputs and then its outputs among the kernel's tracks, and its constants among the
//! kernel's, after those of the programs before it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{Dtype, Expr, Instruction, Program, Value};

use super::scalar::{self, value_type};
use super::{Module, element_type};

/// All that the code of a product depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct LinearCode {
    pub module: Module,
    pub prologue: Option<Prologue>,
    pub epilogues: SmallVec<[Epilogue; 4]>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Prologue {
    pub program: Arc<Program>,
    pub constants: usize,
    /// A bit for each track that can be read or written 16 bytes at a time.
    pub packed: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    pub program: Arc<Program>,
    pub constants: usize,
    pub taps: usize,
}

/// The tracks and constants of the programs so far.
#[derive(Default)]
struct Used {
    tracks: usize,
    constants: usize,
}

impl LinearCode {
    pub(crate) fn text(&self) -> String {
        let mut used = Used::default();
        let prologue = self.prologue.as_ref().map(|prologue| prologue.text(&mut used)).unwrap_or_default();
        self.module.text_around(&(prologue + &epilogues(&self.epilogues, &mut used)))
    }
}

/// Each input's number and instruction.
fn loads(program: &Program) -> impl Iterator<Item = (usize, &Instruction)> {
    program.instructions.iter().filter_map(|step| match step.expr {
        Expr::Load(input) => Some((input, step)),
        _ => None,
    })
}

/// An instruction that is neither a load nor a reduction, given the names of its operands.
fn pointwise(program: &Program, step: &Instruction, used: &Used, name: impl Fn(Value) -> String) -> String {
    let dtype = |value: Value| program.instructions[value].dtype;
    match step.expr {
        Expr::Constant(index) => {
            format!("from_bits<{}>(p.constants[{}])", element_type(step.dtype), used.constants + index)
        }
        Expr::Unary(op, a) => scalar::unary(op, dtype(a), &name(a)),
        Expr::Binary(op, a, b) => scalar::binary(op, dtype(a), &name(a), &name(b)),
        Expr::Select(mask, a, b) => format!("({} ? {} : {})", name(mask), name(a), name(b)),
        Expr::Cast(a) => scalar::cast(dtype(a), step.dtype, &name(a)),
        Expr::Load(_) | Expr::Counter(_) | Expr::Random(_) | Expr::Reduce(..) => {
            unreachable!("{step:?} is not pointwise")
        }
    }
}

impl Prologue {
    /// The row stays in registers from pass to pass, so all loads are in flight together.
    fn text(&self, used: &mut Used) -> String {
        let along = || loads(&self.program).filter(|(_, step)| !step.per_row);
        let mut text = "INLINE void prefetch_prologue(const Arguments& p, I row) {\n".to_owned();
        for (input, step) in along().filter(|&(input, _)| self.is_packed(input)) {
            let element = element_type(step.dtype);
            _ = writeln!(text, "prefetch(p.tracks[{input}].at<{element}>({{row}}), p.chunks * CHUNK);");
        }
        text += "}\ntemplate <class Call> INLINE void prologue(const Arguments& p, I row, StagedRow staged, Call meanwhile) {\n";
        text += "const int packs = u32(p.chunks) * CHUNK / 8;\n";
        for (input, step) in along() {
            let packed = self.is_packed(input);
            _ = writeln!(text, "Points<{}> input{input}[HELD];", element_type(step.dtype));
            _ = writeln!(text, "load_points<{packed}>(p.tracks[{input}], row, packs, input{input});");
        }
        text += "meanwhile();\n";
        for stage in 0..=self.program.stages() {
            self.once_a_row(&mut text, stage, used);
            self.pass(&mut text, stage, used);
        }
        used.tracks += loads(&self.program).count() + self.program.stores.len() - 1;
        used.constants += self.constants;
        text + "}\n"
    }

    fn is_packed(&self, track: usize) -> bool {
        self.packed >> track & 1 == 1
    }

    fn name(&self, value: Value) -> String {
        format!("v{value}{}", if self.program.instructions[value].per_row { "" } else { "[held][point]" })
    }

    fn steps(&self, stage: u8) -> impl Iterator<Item = (Value, &Instruction)> {
        self.program.instructions.iter().enumerate().filter(move |(_, step)| step.stage == stage)
    }

    /// Computes the values of `stage` that are the same all along the row, and declares the others.
    fn once_a_row(&self, text: &mut String, stage: u8, used: &Used) {
        for (value, step) in self.steps(stage) {
            let kind = value_type(step.dtype);
            let formula = match step.expr {
                _ if !step.per_row => {
                    _ = writeln!(text, "{kind} v{value}[HELD][8];");
                    continue;
                }
                Expr::Load(input) => {
                    format!("decode(*p.tracks[{input}].at<{}>({{row}}))", element_type(step.dtype))
                }
                Expr::Reduce(op, _) => {
                    let join = scalar::binary(op.combine(), step.dtype, "a", "b");
                    let nothing = scalar::literal(op.identity(step.dtype));
                    format!("fold_block(total{value}, {nothing}, [](auto a, auto b) {{ return {join}; }})")
                }
                _ => pointwise(&self.program, step, used, |value| self.name(value)),
            };
            _ = writeln!(text, "const {kind} v{value} = {formula};");
        }
    }

    /// Computes and stores the other values of `stage`, and this thread's totals for the next.
    fn pass(&self, text: &mut String, stage: u8, used: &Used) {
        let mut points = String::new();
        for (value, step) in self.steps(stage).filter(|(_, step)| !step.per_row) {
            let formula = match step.expr {
                Expr::Load(input) => format!("decode(input{input}[held][point])"),
                _ => pointwise(&self.program, step, used, |value| self.name(value)),
            };
            _ = writeln!(points, "{} = {formula};", self.name(value));
        }
        for (value, step) in self.steps(stage + 1) {
            let Expr::Reduce(op, term) = step.expr else { continue };
            let total = format!("total{value}");
            _ = writeln!(
                text,
                "{} {total} = {};",
                value_type(step.dtype),
                scalar::literal(op.identity(step.dtype))
            );
            _ = writeln!(
                points,
                "{total} = {};",
                scalar::binary(op.combine(), step.dtype, &total, &self.name(term))
            );
        }
        _ = writeln!(text, "EACH_PACK {{\nEACH_POINT {{\n{points}}}");
        for (output, store) in self.program.stores.iter().enumerate() {
            let step = self.program.instructions[store.value];
            if step.stage != stage {
                continue;
            }
            let element = element_type(step.dtype);
            _ = writeln!(text, "{element} output{output}[8];");
            _ = writeln!(
                text,
                "EACH_POINT output{output}[point] = encode<{element}>({});",
                self.name(store.value)
            );
            if output == 0 {
                *text += "staged.put(own_pack(held), output0);\n";
                continue;
            }
            let track = loads(&self.program).count() + output - 1;
            let packed = self.is_packed(track);
            _ = writeln!(
                text,
                "if (blockIdx.x == 0) store_points<{packed}>(p.tracks[{track}], row, own_pack(held), output{output});"
            );
        }
        *text += "}\n";
    }
}

/// The loads come apart from the rest, so that they can be in flight during the product.
fn epilogues(epilogues: &[Epilogue], used: &mut Used) -> String {
    let mut fields = BTreeSet::new();
    let mut early = String::new();
    let mut late = String::new();
    for (branch, Epilogue { program, constants, taps }) in epilogues.iter().enumerate() {
        _ = writeln!(early, "if (BRANCHES == 1 || branch == {branch}) {{");
        _ = writeln!(late, "if (BRANCHES == 1 || branch == {branch}) {{");
        for (value, step) in program.instructions.iter().enumerate() {
            let element = element_type(step.dtype);
            let formula = match step.expr {
                Expr::Load(tap) if tap < *taps => {
                    scalar::cast(Dtype::F32, step.dtype, &format!("taps[{tap}]"))
                }
                Expr::Load(input) => {
                    // Branches share fields, and so registers.
                    let field = format!("{element}_{}", input - taps);
                    _ = writeln!(
                        early,
                        "loaded.{field} = *p.tracks[{}].at<{element}>(point);",
                        used.tracks + input - taps
                    );
                    fields.insert(format!("{element} {field}; "));
                    format!("decode(loaded.{field})")
                }
                _ => pointwise(program, step, used, |value| format!("v{value}")),
            };
            _ = writeln!(late, "const {} v{value} = {formula};", value_type(step.dtype));
        }
        used.tracks += loads(program).count() - taps;
        for store in &program.stores {
            let element = element_type(program.instructions[store.value].dtype);
            _ = writeln!(
                late,
                "*p.tracks[{}].at<{element}>(point) = encode<{element}>(v{});",
                used.tracks, store.value
            );
            used.tracks += 1;
        }
        used.constants += constants;
        early += "}\n";
        late += "}\n";
    }
    format!(
        "struct Loaded {{ {}}};\n\
         INLINE Loaded load_epilogue(const Arguments& p, int branch, Point point) {{\n\
         Loaded loaded;\n{early}return loaded;\n}}\n\
         INLINE void epilogue(const Arguments& p, int branch, Point point, Loaded loaded, const f32 (&taps)[2]) {{\n\
         {late}}}\n",
        String::from_iter(fields)
    )
}
