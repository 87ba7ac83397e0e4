//! What kernels are passed.
//!
//! A hand-written kernel takes one structure of 64-bit fields, which has a twin here. `File::kernels` pairs them,
//! and each test that compiles a kernel checks the pair. A generated kernel's structure and its words both follow
//! from its variant.

mod common;
mod declare;
mod products;

use smallvec::SmallVec;
use unipool_codegen::Dispatch;
use unipool_runtime::Operand;

pub(crate) use self::common::*;
pub(crate) use self::declare::{Argument, CType, assertions};
pub(crate) use self::products::*;
use crate::memory::address;

/// The words of a kernel's one parameter.
#[derive(Clone, Default)]
pub(crate) struct Arguments(SmallVec<[u64; 40]>);

impl Argument for Arguments {
    const TYPE: &'static CType = &CType::Array(&CType::Word, None);

    fn write(&self, to: &mut Arguments) {
        to.0.extend_from_slice(&self.0);
    }
}

impl Arguments {
    /// Those of a hand-written kernel.
    pub(crate) fn of(structure: &impl Argument) -> Self {
        Self::default().with(structure)
    }

    pub(crate) fn with(mut self, field: &impl Argument) -> Self {
        field.write(&mut self);
        self
    }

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
        self.with(&Divisor::new(value))
    }
}
