//! What a user's kernel is passed.

use smallvec::SmallVec;
use unipool_ir::{CustomInput, CustomKernel, Layout};
use unipool_runtime::Operand;

/// One parameter of a kernel. Inputs are numbered as the user named them, numbers included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// The threads of the grid, the threads of a group and the groups, as nine 32-bit integers.
    Geometry,
    /// The address of an input's first element, or its value if it is a number.
    Input(usize),
    /// An input's lengths, as [`CustomKernel::MAX_RANK`] 32-bit integers.
    Shape(usize),
    /// Its strides, as that many 64-bit integers.
    Strides(usize),
    /// The number of its axes, as a 32-bit integer.
    Rank(usize),
    /// The address of an output.
    Output(usize),
}

impl Parameter {
    /// The 64-bit words that it takes.
    pub(super) fn words(self) -> usize {
        match self {
            Self::Geometry => 5,
            Self::Shape(_) => CustomKernel::MAX_RANK.div_ceil(2),
            Self::Strides(_) => CustomKernel::MAX_RANK,
            Self::Input(_) | Self::Rank(_) | Self::Output(_) => 1,
        }
    }
}

/// One launch of a user's kernel.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    /// The kernel.
    pub kernel: &'a CustomKernel,
    /// Those of its inputs that are arrays.
    pub inputs: &'a [Operand<'a>],
    /// Its outputs.
    pub outputs: &'a [Operand<'a>],
}

impl<'a> Arguments<'a> {
    /// The array whose address `parameter` is, if it is one.
    pub fn operand(self, parameter: Parameter) -> Option<&'a Operand<'a>> {
        let is_array = |input: &&CustomInput| matches!(input, CustomInput::Array(_));
        match parameter {
            Parameter::Input(input) if is_array(&&self.kernel.inputs[input]) => {
                Some(&self.inputs[self.kernel.inputs[..input].iter().filter(is_array).count()])
            }
            Parameter::Output(output) => Some(&self.outputs[output]),
            _ => None,
        }
    }

    /// The values of `parameters`, each from the start of a word.
    pub fn pack(self, parameters: &[Parameter], address: impl Fn(&Operand) -> u64) -> SmallVec<[u64; 64]> {
        let (kernel, mut words) = (self.kernel, SmallVec::<[u64; 64]>::new());
        for &parameter in parameters {
            let start = words.len();
            words.resize(start + parameter.words(), 0);
            let own = &mut words[start..];
            match parameter {
                Parameter::Geometry => {
                    write_halves(own, [kernel.grid, kernel.group, kernel.groups()].as_flattened());
                }
                Parameter::Input(input) if kernel.inputs[input].number().is_some() => {
                    own[0] = kernel.inputs[input].number().map_or(0, |number| number.bits());
                }
                Parameter::Input(_) | Parameter::Output(_) => {
                    own[0] = self.operand(parameter).map_or(0, &address)
                }
                Parameter::Shape(input) => write_halves(own, kernel.inputs[input].shape()),
                Parameter::Strides(input) => {
                    // An axis of length one may have any stride in a layout, and a kernel may take it for a size.
                    let row_major = Layout::contiguous(kernel.inputs[input].shape());
                    let strided = self.operand(Parameter::Input(input)).filter(|_| !kernel.contiguous);
                    let layout = strided.map_or(&row_major, |operand| &operand.layout);
                    own.iter_mut().zip(&layout.strides).for_each(|(word, &stride)| *word = stride as u64);
                }
                Parameter::Rank(input) => own[0] = kernel.inputs[input].shape().len() as u64,
            }
        }
        words
    }
}

fn write_halves(words: &mut [u64], values: &[usize]) {
    for (word, pair) in words.iter_mut().zip(values.chunks(2)) {
        *word = pair.iter().rfold(0, |word, &value| word << 32 | u64::from(value as u32));
    }
}
