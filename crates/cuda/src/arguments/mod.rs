//! What kernels are passed.
//!
//! A hand-written kernel takes one structure of 64-bit fields, which has a twin here. `File::kernels` pairs them,
//! and each test that compiles a kernel checks the pair. A generated kernel's structure and its words both follow
//! from its variant.

mod attention;
mod common;
mod declare;
mod linalg;
mod linear;
mod products;

use smallvec::SmallVec;
use unipool_codegen::Dispatch;

pub(crate) use self::attention::*;
pub(crate) use self::common::*;
pub(crate) use self::declare::{Argument, CType, assertions};
pub(crate) use self::linalg::*;
pub(crate) use self::linear::*;
pub(crate) use self::products::*;

/// The words of a kernel's one parameter.
#[derive(Clone, Default)]
pub(crate) struct Arguments(SmallVec<[u64; 40]>);

/// The structure of a hand-written kernel, laid out.
pub(crate) struct Packed {
    pub of: &'static CType,
    /// Those of its fields.
    bytes: usize,
    pub words: Arguments,
}

impl Packed {
    /// A structure that holds tensor maps is a multiple of their alignment long.
    const ALIGNMENT: usize = align_of::<TensorMap>();

    pub(crate) fn new<A: Argument>(structure: &A) -> Self {
        let mut arguments = Arguments::default();
        structure.write(&mut arguments);
        let bytes = size_of_val(arguments.as_words());
        arguments.0.resize(bytes.next_multiple_of(Self::ALIGNMENT) / size_of::<u64>(), 0);
        Self { of: A::TYPE, bytes, words: arguments }
    }

    /// Whether it is as long as a parameter of so many bytes.
    pub(crate) fn fills(&self, parameter: usize) -> bool {
        parameter == self.bytes || parameter == size_of_val(self.words.as_words())
    }
}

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

    fn sizes(self, sizes: impl IntoIterator<Item = usize>) -> Self {
        self.words(sizes.into_iter().map(|size| size as u64))
    }
}
