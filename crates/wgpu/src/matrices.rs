//! Cooperative matrices: those that a device has, and the factors that stand for a dtype in them.

use unipool_ir::Dtype;

/// The bytes of a cell of workgroup memory.
const CELL: usize = 16;

/// Matrices that a subgroup multiplies together, with sums in `float32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrices {
    /// M, N and K, each 8 or 16.
    pub shape: [u8; 3],
    /// That of the factors.
    pub dtype: Dtype,
    /// The fewest and the most threads of a subgroup.
    pub widths: (u8, u8),
}

/// How a shader multiplies with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Factors {
    pub matrices: Matrices,
    /// Whether a `float32` is the sum of two `bfloat16`, which keeps its range and more bits than TF32.
    pub split: bool,
}

impl Factors {
    pub(crate) fn shape(self) -> [usize; 3] {
        self.matrices.shape.map(usize::from)
    }

    /// The threads of a workgroup that has at least so many subgroups, whichever width the driver picks.
    pub(crate) fn threads(self, teams: usize) -> usize {
        teams * usize::from(self.matrices.widths.1.max(32))
    }

    /// The sums that a subgroup has registers for. Devices with small matrices have few.
    pub(crate) fn most_sums(self) -> usize {
        if self.shape()[..2] == [16, 16] { 64 * 64 } else { 32 * 32 }
    }

    fn planes(self) -> usize {
        1 + usize::from(self.split)
    }

    /// The values that a cell has room for.
    pub(crate) fn cell_terms(self) -> usize {
        CELL / self.matrices.dtype.size() / self.planes()
    }

    /// The cells that `factor_tile` takes for so many lines of this length.
    pub(crate) fn cells(self, lines: usize, length: usize) -> usize {
        lines * (length / self.cell_terms() + 1)
    }

    /// What `matrices.wgsl` needs to know, for so many teams and cells.
    pub(crate) fn constants(self, teams: usize, cells: usize) -> [(&'static str, usize); 10] {
        let ([m, n, k], narrowest) = (self.shape(), usize::from(self.matrices.widths.0));
        [
            ("MATRIX_M", m),
            ("MATRIX_N", n),
            ("MATRIX_K", k),
            ("PACK", CELL / self.matrices.dtype.size()),
            ("FRACTION_BITS", if self.matrices.dtype == Dtype::BF16 { 7 } else { 10 }),
            ("PLANES", self.planes()),
            ("PASSES", 2 * self.planes() - 1),
            ("TEAMS", teams),
            ("SPARE", (self.threads(teams) > teams * narrowest).into()),
            ("CELLS", cells),
        ]
    }

    pub(crate) fn code(self) -> [&'static str; 2] {
        let cells = match self.matrices.dtype {
            Dtype::F32 => include_str!("shaders/matrices/singles.wgsl"),
            _ => include_str!("shaders/matrices/halves.wgsl"),
        };
        [include_str!("shaders/matrices/matrices.wgsl"), cells]
    }
}

/// The cells that `sum_tile` takes for so many lines of this length.
pub(crate) fn sum_cells(lines: usize, length: usize) -> usize {
    lines * (length * size_of::<f32>() / CELL + 1)
}

/// The cells in so many bytes of workgroup memory, less one for a shader's other variables.
pub(crate) fn cells_in(bytes: usize) -> usize {
    bytes / CELL - 1
}
