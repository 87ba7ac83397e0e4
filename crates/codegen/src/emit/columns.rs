//! Sums of columns in a kernel that works along rows.

use unipool_ir::{BinaryOp, Dtype, Scalar};

use super::{Site, Writer, argument};
use crate::strategy::WARP;
use crate::task::ROWS;
use crate::{Access, Argument, Variant, WORKGROUP};

impl Writer<'_> {
    /// A kernel of [`Strategy::SummedRows`](crate::Strategy::SummedRows).
    pub(super) fn summed_rows(&mut self, start: &Site) {
        let Variant { program, width, unroll, .. } = self.variant;
        let (slot, zero) = (self.slot(), self.dialect.literal(Scalar::from(0f32)));
        for store in &program.stores {
            let points = if store.per_column { unroll * width } else { 0 };
            let totals = (0..points).map(|_| self.bind(Some(Dtype::F32), &zero)).collect();
            self.column_sums.push(totals);
        }
        let first = self.index("group * p.slots");
        self.line(&format!("while ({first} < p.row_count) {{"));
        self.prefetch_row(start, &format!("{first} + p.chunk + {slot}"));
        self.row(start, &format!("{first} + {slot}"));
        // The next row's folds use the same workgroup memory.
        self.line(&format!(
            "if (p.lanes > {WARP}) {{ {} }}\n{first} += p.chunk;\n}}",
            self.dialect.barrier()
        ));
        for (output, totals) in std::mem::take(&mut self.column_sums).iter().enumerate() {
            if !totals.is_empty() {
                self.write_line(self.variant.inputs + output, totals, &slot);
            }
        }
    }

    /// The few threads that fit a processor would leave memory idle while they compute.
    fn prefetch_row(&mut self, start: &Site, place: &str) {
        let Variant { inputs, tracks, ranks, width, .. } = self.variant;
        self.line(&format!("if (lane == 0 && {place} < p.row_count) {{"));
        let row = self.locate(start, ROWS, place).0;
        for input in (0..*inputs).filter(|&input| tracks[input].1 == Access::Packed) {
            let request =
                self.dialect.prefetch(input, &row.offsets[input], &format!("p.along_count * {width}"));
            self.line(&format!(
                "if ({} != 0) {{ {request} }}",
                argument(Argument::Stride(ROWS, ranks[ROWS] - 1, input))
            ));
        }
        self.line("}");
    }

    /// Adds the points of `site`, which is that `step` of the thread's, to the totals of `output`.
    pub(super) fn add_to_columns(&mut self, output: usize, site: &Site, step: usize) {
        let (value, width) = (self.variant.program.stores[output].value, self.variant.width);
        let add = |(point, total): (usize, &String)| {
            format!(
                "{total} = {};",
                self.dialect.binary(BinaryOp::Add, Dtype::F32, total, site.value(value, point))
            )
        };
        let sums: String =
            self.column_sums[output][step * width..][..width].iter().enumerate().map(add).collect();
        self.line(&format!("if ({}) {{ {sums} }}", site.live));
    }

    /// Adds up the slots' `totals`, into the workgroup's line of an operand.
    fn write_line(&mut self, operand: usize, totals: &[String], slot: &str) {
        let (dialect, width) = (self.dialect, self.variant.width);
        let (columns, pitch) =
            (self.index(&format!("p.along_count * {width}")), format!("p.lanes * {}", totals.len()));
        let line = self.index(&format!("{} + group * {columns}", argument(Argument::Offset(operand))));
        let column =
            |point: usize| format!("(lane + p.lanes * {}) * {width} + {}", point / width, point % width);
        self.line("if (p.slots == 1) {");
        for (pack, values) in totals.chunks(width.min(4)).enumerate() {
            let column = column(pack * values.len());
            let store = dialect.store(operand, &format!("{line} + {column}"), values);
            self.line(&format!("if ({column} < {columns}) {{ {store} }}"));
        }
        self.line("} else {");
        let all = self.shared("columns".into(), Dtype::F32, WORKGROUP * totals.len());
        for (point, total) in totals.iter().enumerate() {
            self.line(&all.write(&format!("{slot} * {pitch} + {}", column(point)), total));
        }
        self.line(dialect.barrier());
        let place = self.index("thread");
        self.line(&format!("while ({place} < {columns}) {{"));
        let (sum, next) = (self.bind(Some(Dtype::F32), &all.read(&place)), self.index("1"));
        let more = dialect.binary(
            BinaryOp::Add,
            Dtype::F32,
            &sum,
            &all.read(&format!("{next} * {pitch} + {place}")),
        );
        self.line(&format!("while ({next} < p.slots) {{ {sum} = {more}; {next} += 1; }}"));
        self.line(&dialect.store(operand, &format!("{line} + {place}"), &[sum]));
        self.line(&format!("{place} += p.lanes * p.slots;\n}}\n{}\n}}", dialect.barrier()));
    }
}
