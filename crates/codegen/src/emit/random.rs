//! Random words. Threefry makes two at once, for counters that are half of their range apart.

use unipool_ir::{BinaryOp, Dtype, Expr, Scalar, Value};

use super::{Site, Writer};
use crate::WORKGROUP;
use crate::task::ROWS;

impl Writer<'_> {
    /// A map of [`Strategy::Halves`](crate::Strategy::Halves).
    pub(super) fn halves(&mut self, start: &Site) {
        let place = self.index(&format!("group * {WORKGROUP} + thread"));
        let mut sites = [
            self.visit(start, ROWS, &place, "p.row_count / 2"),
            self.visit(start, ROWS, &format!("{place} + p.row_count / 2"), "p.row_count"),
        ];
        // The loads are in flight while the words are drawn.
        self.load_all(&mut sites, |_| true);
        for (value, step) in self.steps.iter().enumerate() {
            let Expr::Random([first, second, counter, _]) = step.expr else { continue };
            sites.iter_mut().for_each(|site| self.compute(site, counter));
            for point in 0..self.variant.width {
                let (name, key) = (self.name(), [first, second].map(|word| sites[0].value(word, point)));
                let counters = sites.each_ref().map(|site| site.value(counter, point));
                self.line(&self.dialect.threefry(&name, key, counters));
                sites[0].values[value].push(format!("{name}.x"));
                sites[1].values[value].push(format!("{name}.y"));
            }
        }
        self.run(&mut sites, &[], &Vec::from_iter(0..self.variant.program.stores.len()));
    }

    /// One word by itself.
    pub(super) fn random_word(&mut self, site: &Site, operands: [Value; 4], point: usize) -> String {
        use BinaryOp::{Add, Less, ShiftRight, Subtract};
        let dialect = self.dialect;
        let [first, second, index, words] = operands.map(|operand| site.value(operand, point));
        let [zero, one] = [0u32, 1].map(|number| dialect.literal(Scalar::from(number)));
        let apply = |op, a: &str, b: &str| dialect.binary(op, Dtype::U32, a, b);
        let half = self.bind(Some(Dtype::U32), &apply(Subtract, words, &apply(ShiftRight, words, &one)));
        let is_low = self.bind(Some(Dtype::Bool), &apply(Less, index, &half));
        let low =
            self.bind(Some(Dtype::U32), &dialect.select(&is_low, index, &apply(Subtract, index, &half)));
        let high = self.bind(Some(Dtype::U32), &apply(Add, &low, &half));
        let (high, name) = (dialect.select(&apply(Less, &high, words), &high, &zero), self.name());
        self.line(&dialect.threefry(&name, [first, second], [&low, &high]));
        dialect.select(&is_low, &format!("{name}.x"), &format!("{name}.y"))
    }
}
