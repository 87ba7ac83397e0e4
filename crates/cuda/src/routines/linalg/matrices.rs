//! Batches of matrices, and their way to and from the layout and the range that the libraries want.

use std::ffi::CStr;

use unipool_codegen::temporary;
use unipool_ir::{Dtype, Layout, Result};
use unipool_runtime::Operand;

use crate::arguments::{self, Addresses, Argument, Convert, Divisor, Probe};
use crate::driver::Address;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{File, Module};

/// An operand with the axes `[count, rows, columns]`.
#[derive(Clone)]
pub(super) struct Matrices<'a>(pub Operand<'a>);

/// What is copied of a matrix; the rest becomes zeros. As in `linalg.cu`.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Whole,
    Lower,
    Upper,
    /// The Hermitian matrix that has its lower triangle.
    Hermitian,
    Conjugate,
}

/// As in `linalg.cu`.
#[derive(Clone, Copy)]
pub(super) enum Scaling {
    Unscaled,
    Measure,
    /// To about one.
    Down,
    /// Back again.
    Up,
    /// Only NaN for a matrix that was not finite.
    Keep,
}

impl<'a> Matrices<'a> {
    /// A contiguous operand, whose last two axes are the matrices.
    pub(super) fn of(operand: &Operand<'a>) -> Self {
        let &[rows, columns] = operand.layout.shape.last_chunk().expect("a matrix has two axes");
        Self::shaped(operand, [operand.layout.size() / (rows * columns), rows, columns])
    }

    /// A contiguous operand, whose last axis is a column.
    pub(super) fn of_vectors(operand: &Operand<'a>) -> Self {
        let &rows = operand.layout.shape.last().expect("a vector has an axis");
        Self::shaped(operand, [operand.layout.size() / rows, rows, 1])
    }

    fn shaped(operand: &Operand<'a>, shape: [usize; 3]) -> Self {
        Self(Operand {
            layout: Layout { offset: operand.layout.offset, ..Layout::contiguous(&shape) },
            ..*operand
        })
    }

    /// Scratch memory for matrices that lie by columns.
    pub(super) fn by_columns(on: Launcher<'a>, dtype: Dtype, shape: [usize; 3]) -> Result<Self> {
        let [count, rows, columns] = shape;
        Ok(Self(temporary(on.scratch, dtype, &[count, columns, rows])?).transposed())
    }

    /// Scratch memory for a 32-bit word for each matrix, such as LAPACK's `info`.
    pub(super) fn statuses(&self, on: Launcher<'a>) -> Result<Self> {
        Self::by_columns(on, Dtype::I32, [self.count(), 1, 1])
    }

    pub(super) fn shape(&self) -> [usize; 3] {
        self.0.layout.shape[..].try_into().expect("it has three axes")
    }

    pub(super) fn count(&self) -> usize {
        self.shape()[0]
    }

    pub(super) fn size(&self) -> usize {
        self.0.layout.size()
    }

    pub(super) fn dtype(&self) -> Dtype {
        self.0.dtype
    }

    pub(super) fn lies_by_columns(&self) -> bool {
        self.0.layout.strides[1] < self.0.layout.strides[2]
    }

    pub(super) fn transposed(&self) -> Self {
        Self(Operand { layout: self.0.layout.pick([0, 2, 1]), ..self.0 })
    }

    /// The first rows and columns of each.
    pub(super) fn corner(&self, rows: usize, columns: usize) -> Self {
        let mut corner = self.clone();
        corner.0.layout.shape[1..].copy_from_slice(&[rows, columns]);
        corner
    }

    /// The address of one matrix.
    pub(super) fn at(&self, index: usize) -> Address {
        address(&self.0) + (index * self.0.layout.strides[0] as usize * self.dtype().size()) as u64
    }

    pub(super) fn argument(&self) -> arguments::Matrices {
        let strides = &self.0.layout.strides;
        arguments::Matrices {
            data: self.at(0),
            matrix_stride: strides[0],
            row_stride: strides[1],
            column_stride: strides[2],
        }
    }

    /// A table of the matrices' addresses, on the device.
    pub(super) fn addresses(&self, on: Launcher) -> Result<Address> {
        let table = on.workspace(self.count() * size_of::<Address>())?;
        let arguments = Addresses {
            out: table,
            first: self.at(0),
            stride: self.0.layout.strides[0],
            count: self.count(),
        };
        self.launch(on, c"addresses", self.count(), &arguments).map(|()| table)
    }

    /// The kernels for these elements, whose indices reach through these matrices and the `others`.
    pub(super) fn module(&self, others: &[&Matrices]) -> Module {
        let reach = others.iter().chain([&self]).map(|matrices| matrices.0.layout.span().len());
        module(self.dtype(), reach)
    }

    /// Runs a kernel that touches no larger array than this on at least `threads`.
    pub(super) fn launch(
        &self,
        on: Launcher,
        name: &'static CStr,
        threads: usize,
        arguments: &impl Argument,
    ) -> Result<()> {
        on.threads(&self.module(&[]), name, threads, arguments)
    }

    /// Marks the status of each matrix whose columns are not orthonormal. The `last` attempt fails only if they
    /// are far from that.
    pub(super) fn check_orthonormal(&self, on: Launcher, statuses: &Matrices, last: bool) -> Result<()> {
        let [count, rows, columns] = self.shape();
        let image = on.workspace(count * rows * self.dtype().size())?;
        // In units of the dtype's epsilon, and several times what rounding gives.
        let tolerance = (256 + 4 * (columns + rows.isqrt())) * if last { 8 } else { 1 };
        for (a, from) in [(self, 0), (&self.transposed(), image)] {
            let [_, rows, columns] = a.shape();
            let arguments = Probe {
                a: a.argument(),
                from,
                to: image,
                statuses: statuses.at(0),
                count: count * rows,
                columns,
                tolerance,
                rows: Divisor::new(rows),
            };
            a.launch(on, c"probe", 32 * count * rows, &arguments)?;
        }
        Ok(())
    }

    /// Copies a part of each matrix to others of the same shape.
    pub(super) fn copy(&self, on: Launcher, part: Part, to: &Matrices) -> Result<()> {
        Magnitudes::default().copy(on, self, part, Scaling::Unscaled, to)
    }
}

pub(super) fn module(dtype: Dtype, reach: impl IntoIterator<Item = usize>) -> Module {
    let is_complex = dtype == Dtype::C64;
    Module::new(if is_complex { File::LinalgComplex } else { File::Linalg }, reach)
        .of(dtype)
        .with("COMPLEX", is_complex)
}

/// The power of two near the largest element of each matrix, or of each column. The libraries overflow or lose
/// digits far from one.
#[derive(Default)]
pub(super) struct Magnitudes {
    exponents: Address,
    /// The columns of a matrix if each has its own, and else zero.
    stride: usize,
    /// Null, or a word for each matrix that is not zero if it is to be dithered.
    dithered: Address,
}

impl Magnitudes {
    /// Measures a part of `a` while it copies that.
    pub(super) fn new(
        on: Launcher,
        a: &Matrices,
        part: Part,
        each_column: bool,
        copy: &Matrices,
    ) -> Result<Self> {
        let stride = if each_column { a.shape()[2] } else { 0 };
        let exponents = temporary(on.scratch, Dtype::U32, &[a.count() * stride.max(1)])?;
        on.clear(&exponents)?;
        let magnitudes = Self { exponents: address(&exponents), stride, dithered: 0 };
        magnitudes.copy(on, a, part, Scaling::Measure, copy).map(|()| magnitudes)
    }

    /// Also gives a copy of `a` that lies by columns and is scaled to about one. Those matrices whose status
    /// in `doubtful` is not zero are dithered in their last bits.
    pub(super) fn normalise<'a>(
        on: Launcher<'a>,
        a: &Matrices,
        part: Part,
        each_column: bool,
        doubtful: Option<&Matrices>,
    ) -> Result<(Self, Matrices<'a>)> {
        let scaled = Matrices::by_columns(on, a.dtype(), a.shape())?;
        let dithered = doubtful.map_or(0, |statuses| statuses.at(0));
        let magnitudes = Self { dithered, ..Self::new(on, a, part, each_column, &scaled)? };
        magnitudes.copy(on, &scaled, Part::Whole, Scaling::Down, &scaled)?;
        Ok((magnitudes, scaled))
    }

    pub(super) fn copy(
        &self,
        on: Launcher,
        from: &Matrices,
        part: Part,
        scaling: Scaling,
        to: &Matrices,
    ) -> Result<()> {
        let [_, rows, columns] = to.shape();
        let by_columns = to.lies_by_columns();
        let [inner, outer] = if by_columns { [rows, columns] } else { [columns, rows] }.map(Divisor::new);
        let arguments = Convert {
            from: from.argument(),
            to: to.argument(),
            exponents: self.exponents,
            exponent_stride: self.stride,
            dithered: self.dithered,
            part: part as usize,
            scaling: scaling as usize,
            by_columns,
            count: to.size(),
            inner,
            outer,
        };
        on.threads(&to.module(&[from]), c"convert", to.size(), &arguments)
    }
}
