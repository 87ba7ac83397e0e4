//! Writes the body of a generated kernel, in either language.
//!
//! A thread whose place is past the end works on the last place instead and discards the result.
//! So loads need no branch and can all be in flight together, and every thread reaches every barrier.

mod columns;
mod random;

use unipool_ir::{BinaryOp, Dtype, Expr, Instruction, ReduceOp, Value};

use crate::strategy::TILE;
use crate::task::{ALONG, ROWS};
use crate::{Access, Argument, Dialect, Strategy, Variant, WORKGROUP};

/// The `float32` totals that go through workgroup memory together, and so share their barriers.
const FOLDED: usize = 12;

/// The statements of a kernel.
#[derive(Default)]
pub struct Body {
    /// The statements.
    pub text: String,
    /// The name, dtype and length of each array that they expect in workgroup memory.
    pub shared: Vec<(String, Dtype, usize)>,
}

/// Writes the kernel of `variant`.
pub fn emit(variant: &Variant, dialect: &dyn Dialect) -> Body {
    let steps = &variant.program.instructions;
    let mut writer =
        Writer { variant, steps, dialect, body: Body::default(), names: 0, column_sums: Vec::new() };
    let start = Site {
        offsets: (0..variant.tracks.len()).map(|track| argument(Argument::Offset(track))).collect(),
        live: "true".into(),
        values: vec![Vec::new(); steps.len()],
    };
    match variant.strategy {
        Strategy::Map => writer.map(&start),
        Strategy::Halves => writer.halves(&start),
        Strategy::Tiles => writer.tiles(&start),
        Strategy::Rows | Strategy::HeldRows | Strategy::Columns => {
            let slot = writer.slot();
            writer.row(&start, &format!("group * p.slots + {slot}"));
        }
        Strategy::SummedRows => writer.summed_rows(&start),
    }
    if let Some(lanes) = variant.whole_lanes {
        let known = [
            (Argument::Lanes, lanes),
            (Argument::Slots, (WORKGROUP / lanes).max(1)),
            (Argument::Count(ALONG), lanes * variant.unroll),
        ];
        for (name, value) in known {
            writer.body.text = writer.body.text.replace(&argument(name), &value.to_string());
        }
    }
    writer.body
}

/// A pack of points, or a row, and what has been computed there.
#[derive(Clone)]
struct Site {
    /// The index of each track.
    offsets: Vec<String>,
    /// Whether it is a real place rather than a stand-in.
    live: String,
    /// For each instruction: nothing yet, one value for all the pack, or a value for each point.
    values: Vec<Vec<String>>,
}

impl Site {
    fn value(&self, value: Value, point: usize) -> &str {
        &self.values[value][point % self.values[value].len()]
    }
}

/// An array in workgroup memory.
struct Shared<'a> {
    name: String,
    dtype: Dtype,
    stored: Dtype,
    dialect: &'a dyn Dialect,
}

impl Shared<'_> {
    fn read(&self, at: &str) -> String {
        self.dialect.cast(self.stored, self.dtype, &format!("{}[{at}]", self.name))
    }

    fn write(&self, at: &str, value: &str) -> String {
        format!("{}[{at}] = {};", self.name, self.dialect.cast(self.dtype, self.stored, value))
    }
}

struct Writer<'a> {
    variant: &'a Variant,
    steps: &'a [Instruction],
    dialect: &'a dyn Dialect,
    body: Body,
    names: usize,
    /// For each output that sums columns, the thread's total for each of its points.
    column_sums: Vec<Vec<String>>,
}

fn argument(argument: Argument) -> String {
    format!("p.{argument}")
}

impl<'a> Writer<'a> {
    fn map(&mut self, start: &Site) {
        let unroll = self.variant.unroll;
        let first = self.index(&format!("group * {} + thread", WORKGROUP * unroll));
        let place = |step| format!("{first} + {}", step * WORKGROUP);
        let mut sites: Vec<_> =
            (0..unroll).map(|step| self.visit(start, ROWS, &place(step), "p.row_count")).collect();
        let outputs: Vec<_> = (0..self.variant.program.stores.len()).collect();
        self.run(&mut sites, &[], &outputs);
    }

    fn tiles(&mut self, start: &Site) {
        let (corner, coordinates) = self.locate(start, ROWS, "group");
        let left: Vec<_> = (coordinates[coordinates.len() - 2..].iter().enumerate())
            .map(|(axis, tile)| self.index(&format!("p.along{axis} - {tile} * {TILE}")))
            .collect();
        let site_at = |writer: &mut Self, at: [&str; 2]| {
            let inside = [0, 1].map(|axis| writer.index(&format!("min({}, {} - 1)", at[axis], left[axis])));
            let live =
                format!("(group < p.row_count) && ({} < {}) && ({} < {})", at[0], left[0], at[1], left[1]);
            Site { live, ..writer.step(&corner, ALONG, &inside) }
        };
        let x = self.index(&format!("thread % {TILE}"));
        let ys: Vec<_> = (0..self.variant.unroll)
            .map(|step| self.index(&format!("thread / {TILE} + {}", step * WORKGROUP / TILE)))
            .collect();
        let mut sites: Vec<_> = ys.iter().map(|y| site_at(self, [y, &x])).collect();
        let crossed: Vec<_> = ys.iter().map(|y| site_at(self, [&x, y])).collect();

        let loads = self.steps.iter().enumerate().filter_map(|(value, step)| match step.expr {
            Expr::Load(input) => Some((value, input)),
            _ => None,
        });
        let (staged, direct): (Vec<_>, Vec<_>) =
            loads.partition(|&(_, input)| self.variant.tracks[input].1 == Access::Staged);
        sites.iter_mut().for_each(|site| direct.iter().for_each(|&(value, _)| self.compute(site, value)));
        // A spare column puts the elements of a column in different banks.
        let pitch = TILE + 1;
        for &(value, input) in &staged {
            let tile = self.shared(format!("tile{input}"), self.steps[value].dtype, TILE * pitch);
            for ((y, site), mut crossed) in ys.iter().zip(&mut sites).zip(crossed.clone()) {
                self.compute(&mut crossed, value);
                self.line(&tile.write(&format!("{y} * {pitch} + {x}"), crossed.value(value, 0)));
                site.values[value] = vec![tile.read(&format!("{x} * {pitch} + {y}"))];
            }
        }
        self.line(self.dialect.barrier());
        let outputs: Vec<_> = (0..self.variant.program.stores.len()).collect();
        self.run(&mut sites, &[], &outputs);
    }

    /// Declares the thread's `lane`, and gives its slot.
    fn slot(&mut self) -> String {
        let columns = self.variant.strategy == Strategy::Columns;
        let run = if columns { "p.slots" } else { "p.lanes" };
        let far = self.index(&self.dialect.quotient("thread", run, "p.run"));
        let near = self.index(&format!("thread - {far} * {run}"));
        let (lane, slot) = if columns { (far, near) } else { (near, far) };
        self.line(&self.dialect.declare("lane", self.dialect.type_name(None), &lane));
        slot
    }

    /// All the work on the row at `place`.
    fn row(&mut self, start: &Site, place: &str) {
        let Variant { program, strategy, .. } = self.variant;
        let mut row = self.visit(start, ROWS, place, "p.row_count");
        let is_held = matches!(strategy, Strategy::HeldRows | Strategy::SummedRows);
        let mut held = if is_held { self.along(&row, "lane", "p.along_count") } else { vec![] };
        if *strategy == Strategy::SummedRows {
            // Too few threads fit a processor to hide a wait in each pass.
            self.load_all(std::slice::from_mut(&mut row), |step| step.per_row);
            self.load_all(&mut held, |step| !step.per_row);
        }

        let once_a_row = |output: &usize| {
            program.stores[*output].per_row && self.steps[program.stores[*output].value].per_row
        };
        let (row_outputs, point_outputs): (Vec<_>, Vec<_>) = (0..program.stores.len()).partition(once_a_row);
        for stage in 0..=program.stages() {
            let due = |output: &usize| self.steps[program.stores[*output].value].stage == stage;
            let outputs: Vec<_> = point_outputs.iter().copied().filter(due).collect();
            self.pass(&mut row, &mut held, stage, &outputs);
        }

        self.line(&format!("if ({} && lane == 0) {{", row.live));
        for output in row_outputs {
            let (value, operand) = (program.stores[output].value, self.variant.inputs + output);
            self.pending(&row, [value]).into_iter().for_each(|value| self.compute(&mut row, value));
            let width = if *strategy == Strategy::Columns { self.variant.width } else { 1 };
            let stride = argument(Argument::Stride(ROWS, self.variant.ranks[ROWS] - 1, operand));
            for point in 0..width {
                let at =
                    self.index(&format!("{} + part + {stride} / {width} * {point}", row.offsets[operand]));
                self.line(&self.dialect.store(operand, &at, &[row.value(value, point).into()]));
            }
        }
        self.line("}");
    }

    /// One pass over a row: it writes `outputs`, and leaves the reductions of `stage` in `row`.
    fn pass(&mut self, row: &mut Site, held: &mut [Site], stage: u8, outputs: &[usize]) {
        let folds: Vec<(Value, ReduceOp, Value)> = (self.steps.iter().enumerate())
            .filter_map(|(value, step)| match step.expr {
                Expr::Reduce(op, term) if step.stage == stage + 1 => Some((value, op, term)),
                _ => None,
            })
            .collect();
        if folds.is_empty() && outputs.is_empty() {
            return;
        }
        let terms: Vec<_> = folds.iter().map(|&(.., term)| term).collect();
        let stored = outputs.iter().map(|&output| self.variant.program.stores[output].value);
        for value in self.pending(row, terms.iter().copied().chain(stored)) {
            if self.steps[value].per_row {
                self.compute(row, value);
            }
        }
        // In columns each point of a pack has a row, and so a total, of its own.
        let rows = if self.variant.strategy == Strategy::Columns { self.variant.width } else { 1 };
        let mut totals = Vec::new();
        for &(value, op, _) in &folds {
            let dtype = self.steps[value].dtype;
            let nothing = self.dialect.literal(op.identity(dtype));
            totals.push((0..rows).map(|_| self.bind(Some(dtype), &nothing)).collect::<Vec<_>>());
        }

        let (mut fresh, mut advance) = (Vec::new(), None);
        if held.is_empty() {
            let place = self.index("part * p.chunk + lane");
            let end = self.index("min(part * p.chunk + p.chunk, p.along_count)");
            self.line(&format!("while ({place} < {end}) {{"));
            fresh = self.along(row, &place, &end);
            advance = Some(format!("{place} += p.lanes * {};\n}}", self.variant.unroll));
        }
        let sites = if held.is_empty() { &mut fresh[..] } else { held };
        for site in sites.iter_mut() {
            let known = site.values.iter_mut().zip(&row.values).filter(|(_, of_row)| !of_row.is_empty());
            known.for_each(|(own, of_row)| own.clone_from(of_row));
        }
        self.run(sites, &terms, outputs);
        for (&(value, op, term), totals) in folds.iter().zip(&totals) {
            let (dtype, each) = (self.steps[value].dtype, self.variant.width / rows);
            let nothing = self.dialect.literal(op.identity(dtype));
            for (index, total) in totals.iter().enumerate() {
                let of_site = |site: &Site| {
                    let points: Vec<_> =
                        (0..each).map(|point| site.value(term, index + point).into()).collect();
                    self.dialect.select(&site.live, &self.pairwise(op.combine(), dtype, &points), &nothing)
                };
                let step = self.pairwise(op.combine(), dtype, &sites.iter().map(of_site).collect::<Vec<_>>());
                self.line(&format!("{total} = {};", self.dialect.binary(op.combine(), dtype, total, &step)));
            }
        }
        self.line(&advance.unwrap_or_default());

        let together = self.variant.strategy == Strategy::Columns
            && folds.iter().all(|fold| self.steps[fold.0].dtype == Dtype::F32);
        let mut all = Vec::new();
        for (&(value, op, _), totals) in folds.iter().zip(totals) {
            all.extend(totals.iter().map(|total| (op.combine(), self.steps[value].dtype, total.clone())));
            row.values[value] = totals;
        }
        all.chunks(if together { FOLDED } else { 1 }).for_each(|totals| self.fold_lanes(totals));
    }

    fn pairwise(&self, op: BinaryOp, dtype: Dtype, terms: &[String]) -> String {
        if let [only] = terms {
            return only.clone();
        }
        let (left, right) = terms.split_at(terms.len() / 2);
        self.dialect.binary(op, dtype, &self.pairwise(op, dtype, left), &self.pairwise(op, dtype, right))
    }

    /// Replaces each total in every lane of a slot by its fold over them.
    fn fold_lanes(&mut self, totals: &[(BinaryOp, Dtype, String)]) {
        let columns = self.variant.strategy == Strategy::Columns;
        if let (false, &[(op, dtype, ref total)]) = (columns, totals)
            && let Some(folded) = self.dialect.fold_lanes(op, dtype, total)
        {
            return self.line(&format!("{total} = {folded};"));
        }
        let (barrier, step) = (self.dialect.barrier(), if columns { "p.slots" } else { "1" });
        let reach = self.index("p.lanes / 2");
        let (mut start, mut join, mut end) = (String::new(), String::new(), String::new());
        for (place, &(op, dtype, ref total)) in totals.iter().enumerate() {
            let all = self.shared(format!("totals{place}_{dtype}"), dtype, WORKGROUP);
            let other = all.read(&format!("thread + {reach} * {step}"));
            start += &all.write("thread", total);
            join += &all.write("thread", &self.dialect.binary(op, dtype, &all.read("thread"), &other));
            end += &format!("{total} = {};", all.read(&format!("thread - lane * {step}")));
        }
        self.line(&format!("{start}\n{barrier}\nwhile ({reach} > 0) {{"));
        self.line(&format!("if (lane < {reach}) {{ {join} }}\n{reach} /= 2;\n{barrier}\n}}"));
        self.line(&format!("{end}\n{barrier}"));
    }

    /// The packs of `row` that this thread takes in one step from `first`.
    fn along(&mut self, row: &Site, first: &str, end: &str) -> Vec<Site> {
        (0..self.variant.unroll)
            .map(|step| self.visit(row, ALONG, &format!("{first} + p.lanes * {step}"), end))
            .collect()
    }

    /// The site at `place` of a walk from `parent`, or a stand-in if that is not before `end`.
    fn visit(&mut self, parent: &Site, walk: usize, place: &str, end: &str) -> Site {
        let place = self.index(place);
        if self.variant.whole_lanes.is_some() {
            return self.locate(parent, walk, &place).0;
        }
        let live = self.bind(Some(Dtype::Bool), &format!("{} && ({place} < {end})", parent.live));
        Site { live, ..self.locate(parent, walk, &place).0 }
    }

    /// The site at `place` of a walk, or at its last place, and its index on each axis.
    fn locate(&mut self, parent: &Site, walk: usize, place: &str) -> (Site, Vec<String>) {
        let inside = format!("min({place}, {} - 1)", argument(Argument::Count(walk)));
        let mut rest = self.index(if self.variant.whole_lanes.is_some() { place } else { &inside });
        let mut coordinates = Vec::new();
        for axis in (1..self.variant.ranks[walk]).rev() {
            let length = argument(Argument::Length(walk, axis));
            let outer = self.index(&self.dialect.quotient(&rest, &length, &length));
            coordinates.push(self.index(&format!("{rest} - {outer} * {length}")));
            rest = outer;
        }
        coordinates.push(rest);
        coordinates.reverse();
        (self.step(parent, walk, &coordinates), coordinates)
    }

    fn step(&mut self, parent: &Site, walk: usize, coordinates: &[String]) -> Site {
        let (mut site, variant) = (parent.clone(), self.variant);
        let packed = if matches!(variant.strategy, Strategy::Map | Strategy::Halves | Strategy::Columns) {
            ROWS
        } else {
            ALONG
        };
        for (track, offset) in site.offsets.iter_mut().enumerate() {
            for (axis, coordinate) in coordinates.iter().enumerate() {
                let is_packed =
                    (walk, axis + 1, variant.tracks[track].1) == (packed, coordinates.len(), Access::Packed);
                let stride = if is_packed {
                    variant.width.to_string()
                } else {
                    argument(Argument::Stride(walk, axis, track))
                };
                *offset += &format!(" + {coordinate} * {stride}");
            }
            *offset = self.index(offset);
        }
        site
    }

    /// Computes `terms` and writes `outputs` at each site, with all the loads first.
    fn run(&mut self, sites: &mut [Site], terms: &[Value], outputs: &[usize]) {
        let Variant { program, inputs, tracks, width, .. } = self.variant;
        let stored = outputs.iter().map(|&output| program.stores[output].value);
        let pending = self.pending(&sites[0], terms.iter().copied().chain(stored));
        let (loads, others): (Vec<_>, Vec<_>) =
            pending.into_iter().partition(|&value| matches!(self.steps[value].expr, Expr::Load(_)));
        sites.iter_mut().for_each(|site| loads.iter().for_each(|&value| self.compute(site, value)));
        for (step, site) in sites.iter_mut().enumerate() {
            others.iter().for_each(|&value| self.compute(site, value));
            for &output in outputs {
                let (value, operand) = (program.stores[output].value, inputs + output);
                if program.stores[output].per_column {
                    self.add_to_columns(output, site, step);
                    continue;
                }
                let points = if tracks[operand].1 == Access::Packed { *width } else { 1 };
                let values: Vec<_> = (0..points).map(|point| site.value(value, point).into()).collect();
                let store = self.dialect.store(operand, &site.offsets[operand], &values);
                self.line(&format!("if ({}) {{ {store} }}", site.live));
            }
        }
    }

    /// Starts the loads that are `chosen` at each site.
    fn load_all(&mut self, sites: &mut [Site], chosen: fn(&Instruction) -> bool) {
        for (value, step) in self.steps.iter().enumerate() {
            if matches!(step.expr, Expr::Load(_)) && chosen(step) {
                sites.iter_mut().for_each(|site| self.compute(site, value));
            }
        }
    }

    /// What must still be computed at `site` to have `wanted`, in order.
    fn pending(&self, site: &Site, wanted: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let mut needed = vec![false; self.steps.len()];
        wanted.into_iter().for_each(|value| needed[value] = true);
        for value in (0..needed.len()).rev() {
            needed[value] &= site.values[value].is_empty();
            if needed[value] {
                self.steps[value].expr.operands().for_each(|operand| needed[operand] = true);
            }
        }
        (0..needed.len()).filter(|&value| needed[value]).collect()
    }

    fn compute(&mut self, site: &mut Site, value: Value) {
        let (Instruction { expr, dtype, .. }, variant, dialect) =
            (self.steps[value], self.variant, self.dialect);
        let points = expr.operands().map(|a| site.values[a].len()).max().unwrap_or(1);
        let width = |track: usize| if variant.tracks[track].1 == Access::Packed { variant.width } else { 1 };
        let at_point = |point: usize| match expr {
            Expr::Constant(index) => dialect.constant(index, dtype),
            Expr::Unary(op, a) => dialect.unary(op, self.steps[a].dtype, site.value(a, point)),
            Expr::Binary(op, a, b) => {
                dialect.binary(op, self.steps[a].dtype, site.value(a, point), site.value(b, point))
            }
            Expr::Select(mask, a, b) => {
                dialect.select(site.value(mask, point), site.value(a, point), site.value(b, point))
            }
            Expr::Cast(a) => dialect.cast(self.steps[a].dtype, dtype, site.value(a, point)),
            Expr::Load(_) | Expr::Counter(_) | Expr::Random(_) | Expr::Reduce(..) => {
                unreachable!("{expr:?} is not pointwise")
            }
        };
        let values: Vec<String> = match expr {
            Expr::Load(input) => {
                let name = self.name();
                let (statements, values) = dialect.load(input, &site.offsets[input], width(input), &name);
                self.line(&statements);
                values
            }
            Expr::Counter(counter) => {
                let track = variant.operands().len() + counter;
                let index = if variant.wide { Dtype::I64 } else { Dtype::I32 };
                let number =
                    |point| dialect.cast(index, dtype, &format!("({} + {point})", site.offsets[track]));
                (0..width(track)).map(number).collect()
            }
            Expr::Random(operands) => {
                (0..points).map(|point| self.random_word(site, operands, point)).collect()
            }
            _ => self
                .in_pairs(site, expr, dtype, points)
                .unwrap_or_else(|| (0..points).map(at_point).collect()),
        };
        site.values[value] = values.iter().map(|value| self.bind(Some(dtype), value)).collect();
    }

    /// The values of `expr`, if the dialect computes it for two points at once.
    fn in_pairs(&mut self, site: &Site, expr: Expr, dtype: Dtype, points: usize) -> Option<Vec<String>> {
        points.is_multiple_of(2).then_some(())?;
        let mut values = Vec::new();
        for first in (0..points).step_by(2) {
            let (pair, name) = (|side: Value| [first, first + 1].map(|at| site.value(side, at)), self.name());
            let (statement, pair) = match expr {
                Expr::Binary(op, a, b) => {
                    self.dialect.binary_pair(op, self.steps[a].dtype, [a, b].map(pair), &name)
                }
                Expr::Cast(a) => self.dialect.cast_pair(self.steps[a].dtype, dtype, pair(a), &name),
                _ => None,
            }?;
            self.line(&statement);
            values.extend(pair);
        }
        Some(values)
    }

    fn shared(&mut self, name: String, dtype: Dtype, length: usize) -> Shared<'a> {
        // NVIDIA's Vulkan driver loses the values of `bool` arrays in workgroup memory.
        let stored = if dtype == Dtype::Bool { Dtype::U32 } else { dtype };
        if self.body.shared.iter().all(|(declared, ..)| *declared != name) {
            self.body.shared.push((name.clone(), stored, length));
        }
        Shared { name, dtype, stored, dialect: self.dialect }
    }

    fn index(&mut self, value: &str) -> String {
        self.bind(None, value)
    }

    fn bind(&mut self, dtype: Option<Dtype>, value: &str) -> String {
        let name = self.name();
        self.line(&self.dialect.declare(&name, self.dialect.type_name(dtype), value));
        name
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    fn line(&mut self, text: &str) {
        if !text.is_empty() {
            self.body.text += text;
            self.body.text.push('\n');
        }
    }
}
