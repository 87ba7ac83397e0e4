//! Writes the functions that `linear.wgsl` leaves to be generated.

use std::fmt::Write;
use std::ops::Range;

use unipool_codegen::{Dialect, WORKGROUP};
use unipool_ir::{Dtype, Expr, Instruction, Value, variant_name};

use super::programs::Argument::{FirstLine, FirstUnit, Inner, Points, Step, Stride};
use super::programs::{Part, Programs};
use crate::routines::gemv::{FETCH_FLOATS, FETCH_QUANTIZED};
use crate::routines::shader::Run;
use crate::text::Wgsl;
use crate::text::library::words;

impl Programs {
    /// `runs` says which operands are bound in runs.
    pub(crate) fn text(&self, dialect: &Wgsl, runs: &[Option<Run>]) -> String {
        let mut text = match &self.prologue {
            Some(part) => {
                Writer::new(part, dialect, runs).prologue()
                    + include_str!("../../shaders/product/linear_staged.wgsl")
            }
            None => include_str!("../../shaders/product/linear_direct.wgsl").to_owned(),
        };
        text.extend(self.matrices.iter().enumerate().map(fetch_from));
        let fetches = (0..self.matrices.len()).map(|matrix| format!("return fetch{matrix}(columns, chunk);"));
        _ = writeln!(
            text,
            "fn fetch(matrix: i32, columns: vec4i, chunk: i32) -> Chunks {{ {} }}",
            switch("matrix", fetches)
        );
        text += "fn branch_of(unit: i32) -> Branch {\n";
        for (index, part) in self.epilogues.iter().enumerate().rev() {
            let tap = |tap: usize| {
                let (first, outer, inner) = (FirstLine(index, tap), Step(index, tap, 0), Step(index, tap, 1));
                format!("Tap({}, p.{first}, vec2i(p.{outer}, p.{inner}))", part.taps[tap])
            };
            let (first, last) = (FirstUnit(index), part.taps.len() - 1);
            let sizes = format!("p.{first}, p.{}, p.{}", Points(index), Inner(index));
            let result = format!("return Branch({index}, {sizes}, {}, {}, {});", last > 0, tap(0), tap(last));
            text += &if index == 0 {
                format!("{result}\n}}\n")
            } else {
                format!("if unit >= p.{first} {{ {result} }}\n")
            };
        }
        let epilogues = self.epilogues.iter().map(|part| Writer::new(part, dialect, runs).epilogue());
        _ = writeln!(
            text,
            "fn epilogue(branch: i32, at: vec3i, taps: vec2f) {{ {} }}",
            switch("branch", epilogues)
        );
        text
    }
}

/// A statement that runs the body with the index `selector`.
fn switch(selector: &str, bodies: impl Iterator<Item = String>) -> String {
    let case = |(index, body)| {
        if index == 0 {
            format!("default: {{\n{body}\n}}\n")
        } else {
            format!("case {index}: {{\n{body}\n}}\n")
        }
    };
    format!("switch {selector} {{\n{}}}", bodies.enumerate().map(case).collect::<String>())
}

/// The GEMV's own `fetch`, renamed for the operands of one matrix.
fn fetch_from((matrix, parts): (usize, &Range<usize>)) -> String {
    let renamed = |word: &'static str| {
        let (name, after) = word.split_at(word.len() - 1);
        let name = match name {
            "fetch" => format!("fetch{matrix}"),
            "right_column" => Stride(parts.start, 0).to_string(),
            "run2" => format!("run{}", parts.start),
            "load3" => format!("load{}", parts.start + 1),
            "load4" => format!("load{}", parts.end - 1),
            _ => name.to_owned(),
        };
        name + after
    };
    words(if parts.len() == 1 { FETCH_FLOATS } else { FETCH_QUANTIZED }).map(renamed).collect()
}

/// Writes the statements of a prologue or an epilogue.
struct Writer<'a> {
    part: &'a Part,
    dialect: &'a Wgsl<'a>,
    runs: &'a [Option<Run>],
    /// The coordinates of the first point at hand, and how many neighbours along the last axis are.
    place: &'static [&'static str],
    width: usize,
    /// For each instruction: nothing yet in this block, one value for all those points, or one for each.
    values: Vec<Vec<String>>,
    text: String,
}

impl<'a> Writer<'a> {
    fn new(part: &'a Part, dialect: &'a Wgsl<'a>, runs: &'a [Option<Run>]) -> Self {
        let values = vec![Vec::new(); part.program.instructions.len()];
        Self { part, dialect, runs, place: &["at.x", "at.y", "at.z"], width: 1, values, text: String::new() }
    }

    fn epilogue(mut self) -> String {
        let Part { program, outputs, .. } = self.part;
        outputs.clone().zip(&program.stores).for_each(|(operand, store)| self.store(operand, store.value));
        self.text
    }

    /// The function `make_row`: a pass for the reductions of each stage, and one for the results.
    fn prologue(mut self) -> String {
        let (Part { program, outputs, .. }, dialect) = (self.part, self.dialect);
        let each_quad = format!("for (var term = 4 * thread; term < p.k; term += {}) {{", 4 * WORKGROUP);
        self.text += "fn make_row(thread: i32, row: i32, slot: i32, stores: bool) {\n";
        for stage in 1..=program.stages() {
            let fold = |(value, step): (Value, &Instruction)| match step.expr {
                Expr::Reduce(op, term) if step.stage == stage => Some((value, op, term)),
                _ => None,
            };
            let folds: Vec<_> = program.instructions.iter().enumerate().filter_map(fold).collect();
            for &(value, op, _) in &folds {
                _ = writeln!(self.text, "var total{value} = {};", dialect.literal(op.identity(Dtype::F32)));
            }
            self.open(&each_quad, 4);
            for &(value, op, term) in &folds {
                let join = |a: &str, b: &str| dialect.binary(op.combine(), Dtype::F32, a, b);
                let terms = self.each(term);
                let quad = join(&join(&terms[0], &terms[1]), &join(&terms[2], &terms[3]));
                _ = writeln!(self.text, "total{value} = {};", join(&format!("total{value}"), &quad));
            }
            self.text += "}\n";
            for &(value, op, _) in &folds {
                let name = format!("fold_row_{}", variant_name(op.combine()));
                dialect.define_fold(&name, "f32", &dialect.binary(op.combine(), Dtype::F32, "a", "b"));
                _ = writeln!(self.text, "total{value} = {name}(total{value}, thread, {WORKGROUP});");
            }
        }
        let (once, everywhere): (Vec<_>, Vec<_>) = (outputs.clone().zip(&program.stores[1..]))
            .partition(|(_, store)| store.per_row && program.instructions[store.value].per_row);
        self.open(&each_quad, 4);
        let x = self.each(program.stores[0].value).join(", ");
        _ = writeln!(self.text, "staged[staged_at(slot, term)] = vec4f({x});\nif stores {{");
        everywhere.into_iter().for_each(|(operand, store)| self.store(operand, store.value));
        self.open("}\n}\nif stores & (thread == 0) {", 1);
        once.into_iter().for_each(|(operand, store)| self.store(operand, store.value));
        self.text + "}\n}\n"
    }

    /// Starts a block of the prologue, in which nothing is computed yet.
    fn open(&mut self, head: &str, width: usize) {
        self.place = if width == 1 { &["row", "0"] } else { &["row", "term"] };
        self.width = width;
        self.values.iter_mut().for_each(Vec::clear);
        _ = writeln!(self.text, "{head}");
    }

    /// Where a point at hand lies in an operand.
    fn offset(&self, operand: usize, point: usize) -> String {
        let stride = |axis: usize| Stride(operand, axis);
        let steps =
            self.place.iter().enumerate().map(|(axis, index)| format!("{index} * p.{} + ", stride(axis)));
        format!("{}{point} * p.{}", steps.collect::<String>(), stride(self.place.len() - 1))
    }

    fn store(&mut self, operand: usize, value: Value) {
        let values = self.each(value);
        if self.width == 4 && self.runs[operand].is_some() {
            let at = self.offset(operand, 0);
            _ = writeln!(self.text, "put{operand}({at}, 4, vec4f({}));", values.join(", "));
            return;
        }
        for (point, value) in values.iter().enumerate() {
            let at = self.offset(operand, point);
            _ = writeln!(self.text, "store{operand}({at}, {value});");
        }
    }

    /// A value at each point at hand.
    fn each(&mut self, value: Value) -> Vec<String> {
        self.compute(value);
        self.values[value].iter().cycle().take(self.width).cloned().collect()
    }

    fn compute(&mut self, value: Value) {
        let (Part { program, taps, inputs, constants, .. }, dialect) = (self.part, self.dialect);
        let Instruction { expr, dtype, per_row, .. } = program.instructions[value];
        if !self.values[value].is_empty() {
            return;
        }
        if !matches!(expr, Expr::Reduce(..)) {
            expr.operands().for_each(|operand| self.compute(operand));
        }
        let width = if per_row { 1 } else { self.width };
        let dtype_of = |value: Value| program.instructions[value].dtype;
        let at_point = |point: usize| {
            let of = |operand: Value| &self.values[operand][point % self.values[operand].len()];
            match expr {
                Expr::Load(tap) if tap < taps.len() => {
                    dialect.cast(Dtype::F32, dtype, &format!("taps[{tap}]"))
                }
                Expr::Load(input) => {
                    let operand = inputs.start + input - taps.len();
                    format!("load{operand}({})", self.offset(operand, point))
                }
                Expr::Constant(index) => dialect.constant(constants.start + index, dtype),
                Expr::Unary(op, a) => dialect.unary(op, dtype_of(a), of(a)),
                Expr::Binary(op, a, b) => dialect.binary(op, dtype_of(a), of(a), of(b)),
                Expr::Select(mask, a, b) => dialect.select(of(mask), of(a), of(b)),
                Expr::Cast(a) => dialect.cast(dtype_of(a), dtype, of(a)),
                Expr::Reduce(..) => format!("total{value}"),
                Expr::Counter(_) | Expr::Random(_) => {
                    unreachable!("prologues and epilogues have no counters")
                }
            }
        };
        let results: Vec<String> = match expr {
            // Only a prologue, which has no taps, takes several points.
            Expr::Load(input) if width == 4 && self.runs[inputs.start + input].is_some() => {
                let (operand, at) = (inputs.start + input, self.offset(inputs.start + input, 0));
                _ = writeln!(self.text, "let quad{value} = run{operand}({at}, 4)[0];");
                (0..width).map(|point| format!("quad{value}[{point}]")).collect()
            }
            _ => (0..width).map(at_point).collect(),
        };
        for (point, result) in results.iter().enumerate() {
            _ = writeln!(self.text, "let v{value}_{point} = {result};");
            self.values[value].push(format!("v{value}_{point}"));
        }
    }
}
