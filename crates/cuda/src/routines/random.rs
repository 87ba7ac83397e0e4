//! Streams of random bits.

use unipool_ir::Result;
use unipool_runtime::Operand;

use crate::arguments::Arguments;
use crate::launcher::Launcher;
use crate::source::{File, Module};

pub(super) fn bits(on: Launcher, words: usize, keys: &Operand, output: &Operand) -> Result<()> {
    let pairs = words.div_ceil(2);
    let count = keys.layout.size() / 2 * pairs;
    let arguments =
        Arguments::default().arrays([Some(keys), Some(output)]).divisor(pairs).sizes([words, count]);
    on.threads(&Module::new(File::Random, [2 * count]), c"random_bits", count, &arguments)
}
