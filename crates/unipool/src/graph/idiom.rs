//! Marks on the results of compositions, by which a later operation can tell how its operand was made.

use smallvec::SmallVec;
use unipool_ir::Format;

use super::Op;
use crate::Array;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Idiom {
    /// Over the last axis, of one operand.
    Softmax,
    /// The values of packed weights, scales and biases.
    Decoded(Format),
    /// The product of rows with the transpose of such values, of those rows and the three parts.
    Scores(Format),
}

impl Array {
    /// The same value, known to be `idiom` of `operands`. Transforms never meet such a mark.
    pub(crate) fn known_as(self, idiom: Idiom, operands: &[&Array]) -> Self {
        if self.is_traced() {
            return self;
        }
        let inputs: SmallVec<[&Array; 5]> = [&self].into_iter().chain(operands.iter().copied()).collect();
        Self::record(Op::Known(idiom), self.spec().clone(), None, &inputs)
    }

    /// How it was made and from what, unless it has been scheduled.
    pub(crate) fn idiom(&self) -> Option<(Idiom, SmallVec<[Self; 4]>)> {
        let marked = self.original();
        let Op::Known(idiom) = marked.0.op else { return None };
        let mut inputs = marked.inputs();
        (!inputs.is_empty()).then(|| {
            inputs.remove(0);
            (idiom, inputs)
        })
    }
}
