//! Lays out what a kernel is passed.

use smallvec::SmallVec;
use unipool_codegen::{Dispatch, Divisor};
use unipool_ir::Walk;
use unipool_runtime::Operand;

use crate::memory::address;

/// The one argument of a kernel: a structure of 64-bit fields.
#[derive(Clone, Default)]
pub(crate) struct Arguments(SmallVec<[u64; 40]>);

impl Arguments {
    /// Those of a generated kernel, where two 32-bit indices share a word.
    pub(crate) fn of_dispatch(dispatch: &Dispatch) -> Self {
        let mut arguments = Self::default()
            .sizes(dispatch.windows.iter().map(|window| window.bytes.start))
            .words(dispatch.constants().iter().map(|constant| constant.bits()));
        let mut half_full = false;
        dispatch.variant.arguments(|argument| {
            let value = dispatch.argument(argument) as u64;
            match arguments.0.last_mut() {
                Some(word) if half_full => *word = *word & 0xffff_ffff | value << 32,
                _ => arguments.0.push(value),
            }
            half_full = !half_full && !dispatch.variant.wide;
        });
        arguments
    }

    pub(crate) fn as_words(&self) -> &[u64] {
        &self.0
    }

    pub(crate) fn words(mut self, words: impl IntoIterator<Item = u64>) -> Self {
        self.0.extend(words);
        self
    }

    pub(crate) fn sizes(self, sizes: impl IntoIterator<Item = usize>) -> Self {
        self.words(sizes.into_iter().map(|size| size as u64))
    }

    /// The address of each operand's first element, or null.
    pub(crate) fn arrays<const N: usize>(self, operands: [Option<&Operand>; N]) -> Self {
        self.words(operands.map(|operand| operand.map_or(0, address)))
    }

    pub(crate) fn divisor(self, value: usize) -> Self {
        let Divisor { magic, shift } = Divisor::new(value);
        self.words([value as u64, magic.into(), shift.into()])
    }

    /// A walk of [`rank`] axes.
    pub(crate) fn walk(self, walk: &Walk) -> Self {
        (0..rank(walk)).fold(self, |arguments, axis| {
            let strides =
                walk.strides.iter().map(|strides| strides.get(axis).map_or(0, |&stride| stride as u64));
            arguments.divisor(walk.shape.get(axis).copied().unwrap_or(1)).words(strides)
        })
    }
}

/// The axes of a walk in a kernel, which cannot have none.
pub(crate) fn rank(walk: &Walk) -> usize {
    walk.shape.len().max(1)
}
