//! Gathers, and the indexing that they share with scatters and gathered products.

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Result, Strides, Walk};
use unipool_runtime::Operand;

use crate::arguments::{self, Divisor, IndexArray, IndexSide, rank};
use crate::launcher::Launcher;
use crate::memory::address;
use crate::report::Report;
use crate::source::{File, Module, element_type};

/// The slices that indices name in one array, and their counterparts in another.
pub(super) struct Indexing<'a> {
    indices: &'a [Operand<'a>],
    /// The length and stride of each indexed axis.
    axes: SmallVec<[(usize, isize); 4]>,
    positions: Walk,
    within: Walk,
    /// The furthest that any index into an operand goes.
    reach: usize,
}

impl<'a> Indexing<'a> {
    pub(super) fn new(axes: AxisSet, indexed: &Operand, indices: &'a [Operand<'a>], other: &Operand) -> Self {
        let shape = &indices[0].layout.shape;
        let (across, within) = other.layout.strides.split_at(shape.len());
        let strides: SmallVec<[_; 4]> =
            indices.iter().map(|index| &index.layout.strides[..]).chain([across]).collect();
        let (slice, slice_strides): (_, Strides) =
            (axes.remove(&indexed.layout.shape), axes.remove(&indexed.layout.strides));
        let reaches = indices
            .iter()
            .chain([indexed, other])
            .map(|operand| operand.layout.span().len().max(operand.layout.size()));
        Self {
            indices,
            axes: axes
                .iter()
                .map(|axis| (indexed.layout.shape[axis], indexed.layout.strides[axis]))
                .collect(),
            positions: Walk::new(shape, 0..shape.len(), &strides),
            within: Walk::new(&slice, 0..slice.len(), &[&slice_strides, within]),
            reach: reaches.max().unwrap_or(0),
        }
    }

    /// The positions, the elements of a slice, and all the slices of the indexed array.
    pub(super) fn sizes(&self) -> [usize; 3] {
        [self.positions.size(), self.within.size(), self.axes.iter().map(|(length, _)| length).product()]
    }

    /// Counts in the widest units that are contiguous and aligned in both arrays, and gives their elements.
    pub(super) fn in_packs(&mut self, indexed: &Operand, other: &Operand) -> usize {
        let size = indexed.dtype.size();
        let (mut width, others) = (1, self.indices.len());
        if let Some(length) = self.within.shape.last_mut()
            && self.within.strides.iter().all(|strides| strides.last() == Some(&1))
        {
            let outer = self.within.strides.iter_mut().flat_map(|strides| strides.iter_mut().rev().skip(1));
            let starts =
                self.axes.iter_mut().map(|(_, stride)| stride).chain(&mut self.positions.strides[others]);
            let mut steps: SmallVec<[_; 8]> = outer.chain(starts).collect();
            let addresses = (address(indexed) | address(other)) as usize / size;
            let bits =
                steps.iter().fold(*length | addresses | (16 / size), |bits, step| bits | step.unsigned_abs());
            width = 1 << bits.trailing_zeros();
            *length /= width;
            steps.iter_mut().for_each(|step| **step /= width as isize);
        }
        width
    }

    /// The same, naming a type of that size.
    pub(super) fn widen(&mut self, indexed: &Operand, other: &Operand) -> &'static str {
        let bytes = self.in_packs(indexed, other) * indexed.dtype.size();
        ["u8", "u16", "u32", "uint2", "uint4"][bytes.ilog2() as usize]
    }

    pub(super) fn module(&self, file: File) -> Module {
        Module::new(file, [self.reach])
            .with("INDEX", element_type(self.indices[0].dtype))
            .with("INDICES", self.indices.len())
            .with("POSITION_RANK", rank(&self.positions))
            .with("SLICE_RANK", rank(&self.within))
    }

    pub(super) fn argument(&self, report: &Report) -> arguments::Indexing {
        let array = |(index, &(length, stride))| IndexArray { data: address(index), length, stride };
        arguments::Indexing {
            indices: self.indices.iter().zip(&self.axes).map(array).collect(),
            positions: arguments::Walk::new(&self.positions),
            within: arguments::Walk::new(&self.within),
            slice_size: Divisor::new(self.within.size()),
            count: self.positions.size(),
            report: report.argument(),
        }
    }
}

/// The two index operands of a gathered product, with the lengths of the stacks that they choose from.
pub(crate) struct IndexPairs<'a> {
    indices: [&'a Operand<'a>; 2],
    lengths: [usize; 2],
    walk: Walk,
    report: &'a Report,
}

impl<'a> IndexPairs<'a> {
    pub(super) fn new(stacks: [&Operand; 2], indices: [&'a Operand<'a>; 2], report: &'a Report) -> Self {
        let shape = &indices[0].layout.shape;
        let walk = Walk::new(shape, 0..shape.len(), &indices.map(|index| &index.layout.strides[..]));
        Self { indices, lengths: stacks.map(|stack| stack.layout.shape[0]), walk, report }
    }

    pub(super) fn count(&self) -> usize {
        self.walk.size()
    }

    pub(super) fn module(&self, module: Module) -> Module {
        let reaches = self.indices.map(|index| index.layout.span().len());
        module
            .reaching(reaches)
            .with("INDEX", element_type(self.indices[0].dtype))
            .with("RANK", rank(&self.walk))
    }

    pub(super) fn argument(&self) -> arguments::IndexPairs {
        arguments::IndexPairs {
            sides: [0, 1]
                .map(|side| IndexSide { data: address(self.indices[side]), length: self.lengths[side] }),
            walk: arguments::Walk::new(&self.walk),
            report: self.report.argument(),
        }
    }
}

pub(super) fn gather(
    on: Launcher,
    axes: AxisSet,
    source: &Operand,
    indices: &[Operand],
    output: &Operand,
    report: &Report,
) -> Result<()> {
    let mut indexing = Indexing::new(axes, source, indices, output);
    let unit = indexing.widen(source, output);
    let module = indexing.module(File::Gather).with("T", unit);
    let arguments = arguments::Gather {
        indexing: indexing.argument(report),
        source: address(source),
        out: address(output),
    };
    let [positions, columns, _] = indexing.sizes();
    let step = indexing.within.strides[0].last().map_or(0, |stride| stride.unsigned_abs());
    if positions.min(columns) >= 16 && indexing.axes.iter().any(|(_, stride)| stride.unsigned_abs() < step) {
        return on.blocks(
            &module,
            c"gather_across",
            positions.div_ceil(32) * columns.div_ceil(32),
            256,
            &arguments,
        );
    }
    on.blocks(&module, c"gather", (positions * columns).div_ceil(1024), 256, &arguments)
}
