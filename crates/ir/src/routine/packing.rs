//! How quantized weights are stored.

use serde::{Deserialize, Serialize};

use crate::{Dtype, Error, Result, Spec, bail, ensure};

/// What the codes of quantized weights mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// `scale * code + bias`, with 1 to 6 or 8 bits and groups of 32, 64 or 128.
    Affine,
    /// E2M1 floats in groups of 32, times a power of two: an E8M0 byte.
    Mxfp4,
    /// E4M3 floats in groups of 32, times a power of two: an E8M0 byte.
    Mxfp8,
    /// E2M1 floats in groups of 16, times an E4M3 float.
    Nvfp4,
}

impl std::fmt::Display for Mode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&crate::variant_name(self))
    }
}

impl std::str::FromStr for Mode {
    type Err = Error;

    #[inline]
    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "affine" => Self::Affine,
            "mxfp4" => Self::Mxfp4,
            "mxfp8" => Self::Mxfp8,
            "nvfp4" => Self::Nvfp4,
            _ => bail!("[quantize] The mode is affine, mxfp4, mxfp8 or nvfp4, not {name:?}."),
        })
    }
}

/// A mode with a group size and a number of bits that it allows. A row's codes form one little-endian
/// stream of bits in `uint32` words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Format {
    mode: Mode,
    group_size: usize,
    bits: usize,
}

impl Format {
    /// `None` is the mode's default; for affine, groups of 64 and 4 bits.
    #[inline]
    pub fn new(mode: Mode, group_size: Option<usize>, bits: Option<usize>) -> Result<Self> {
        let (groups, widths): (&[usize], &[usize]) = match mode {
            Mode::Affine => (&[64, 32, 128], &[4, 1, 2, 3, 5, 6, 8]),
            Mode::Mxfp4 => (&[32], &[4]),
            Mode::Mxfp8 => (&[32], &[8]),
            Mode::Nvfp4 => (&[16], &[4]),
        };
        let (group_size, bits) = (group_size.unwrap_or(groups[0]), bits.unwrap_or(widths[0]));
        ensure!(
            groups.contains(&group_size),
            "[quantize] {mode} takes group sizes {groups:?}, not {group_size}."
        );
        ensure!(widths.contains(&bits), "[quantize] {mode} takes {widths:?} bits, not {bits}.");
        Ok(Self { mode, group_size, bits })
    }

    /// What the codes mean.
    #[inline]
    pub fn mode(self) -> Mode {
        self.mode
    }

    /// The number of neighbours that share a scale.
    #[inline]
    pub fn group_size(self) -> usize {
        self.group_size
    }

    /// The width of a code.
    #[inline]
    pub fn bits(self) -> usize {
        self.bits
    }

    /// The columns of the product of `x` with these weights of `rank`, if a kernel can take them.
    pub(super) fn columns(self, x: &Spec, weights: &[&Spec], rank: usize) -> Option<usize> {
        Self::new(self.mode, Some(self.group_size), Some(self.bits)).ok()?;
        let [packed, per_group @ ..] = weights else { return None };
        let (&depth, (&words, lines)) = (x.shape.last()?, packed.shape.split_last()?);
        let (count, dtype) = if self.mode == Mode::Affine { (2, x.dtype) } else { (1, Dtype::U8) };
        let groups = depth / self.group_size;
        let has_groups =
            |part: &&Spec| part.dtype == dtype && part.shape.split_last() == Some((&groups, lines));
        let fits = (x.dtype == Dtype::F32 || x.dtype.is_half())
            && depth.is_multiple_of(self.group_size)
            && (packed.dtype, packed.shape.len()) == (Dtype::U32, rank)
            && words == groups * (self.group_size * self.bits / 32)
            && per_group.len() == count
            && per_group.iter().all(has_groups);
        lines.last().copied().filter(|_| fits)
    }
}
