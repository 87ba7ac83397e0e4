//! NumPy's format for one array: a magic string, a Python dictionary and the elements.

use std::fmt;
use std::io::{self, Read, Write};

use unipool_ir::{Dtype, Result, Shape, Spec};

use super::{Input, Output, Reader, write_elements};
use crate::{Array, ops};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
const MAX_HEADER: usize = 1 << 16;

/// The array in an npy file.
pub fn load_npy(input: impl Into<Input>) -> Result<Array> {
    let mut reader = Reader::open(input.into())?;
    let header = Header::read(&mut reader).map_err(|cause| reader.error(cause))?;
    header.array_at(&reader, reader.position)
}

/// Writes an npy file. NumPy has no `bfloat16`, so that is stored as raw pairs of bytes.
pub fn save_npy<'a>(output: impl Into<Output<'a>>, array: &Array) -> Result<()> {
    array.eval()?;
    output.into().write(|writer| write(writer, array))
}

fn type_code(dtype: Dtype) -> String {
    let kind = match dtype {
        Dtype::Bool => 'b',
        Dtype::BF16 => 'V',
        Dtype::C64 => 'c',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    format!("{kind}{}", dtype.size())
}

pub(super) fn write(writer: &mut dyn Write, array: &Array) -> io::Result<()> {
    let order = if array.dtype().size() == 1 { '|' } else { '<' };
    let shape: String = array.shape().iter().map(|length| format!("{length}, ")).collect();
    let text = format!(
        "{{'descr': '{order}{}', 'fortran_order': False, 'shape': ({shape}), }}",
        type_code(array.dtype())
    );
    // Padded so that the elements start at a multiple of 64.
    let preamble = MAGIC.len() + 4;
    let length = (preamble + text.len() + 1).next_multiple_of(64) - preamble;
    writer.write_all(&[&MAGIC[..], &[1, 0], &(length as u16).to_le_bytes()].concat())?;
    writeln!(writer, "{text:<0$}", length - 1)?;
    write_elements(writer, array)
}

/// Why a header gives no array.
pub(super) enum Refusal {
    /// It is sound, but no dtype holds what it describes, which this names.
    Foreign(String),
    Invalid(String),
}

impl From<String> for Refusal {
    fn from(cause: String) -> Self {
        Self::Invalid(cause)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign(contents) => write!(f, "it holds {contents}, for which there is no dtype."),
            Self::Invalid(cause) => f.write_str(cause),
        }
    }
}

/// The refusal of a type code that is no dtype's.
fn foreign(code: &str) -> Refusal {
    let bits = code.get(1..).and_then(|bytes| bytes.parse::<u8>().ok()).map(|bytes| 8 * u32::from(bytes));
    Refusal::Foreign(match (code.chars().next(), bits) {
        (Some('U' | 'S'), _) => "strings".into(),
        (Some('O'), _) => "Python objects".into(),
        (Some('M'), _) => "datetime64".into(),
        (Some('m'), _) => "timedelta64".into(),
        (Some('V'), _) => "raw bytes".into(),
        (Some('f'), Some(bits)) => format!("float{bits}"),
        (Some('c'), Some(bits)) => format!("complex{bits}"),
        _ => return Refusal::Invalid(format!("its dtype {code:?} is unknown.")),
    })
}

pub(super) struct Header {
    /// As stored: for Fortran order, with the axes reversed.
    pub(super) spec: Spec,
    /// The bytes before the elements.
    pub(super) length: u64,
    big_endian: bool,
    fortran_order: bool,
}

impl Header {
    pub(super) fn read(reader: &mut dyn Read) -> Result<Self, Refusal> {
        let mut take = |length: usize| {
            let mut bytes = vec![0; length];
            reader
                .read_exact(&mut bytes)
                .map(|()| bytes)
                .map_err(|cause| format!("its header is truncated ({cause})."))
        };
        let width = match take(MAGIC.len() + 2)?.strip_prefix(MAGIC) {
            Some([1, _]) => 2,
            Some([2 | 3, _]) => 4,
            Some(version) => return Err(format!("npy version {} is unknown.", version[0]).into()),
            None => return Err("it is not an npy file.".to_owned().into()),
        };
        let length = take(width)?.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
        if length > MAX_HEADER {
            return Err(format!("its header claims {length} bytes, and the limit is {MAX_HEADER}.").into());
        }
        let text = String::from_utf8_lossy(&take(length)?).replace(char::is_whitespace, "").replace('"', "'");
        Self::parse(&text, (MAGIC.len() + 2 + width + length) as u64)
    }

    /// `text` has no white space, and only single quotes.
    fn parse(text: &str, length: u64) -> Result<Self, Refusal> {
        let field = |key: &str, opening: &str, closing: &[char]| {
            let value =
                text.split_once(&format!("'{key}':{opening}")).and_then(|(_, rest)| rest.split_once(closing));
            value.map(|(value, _)| value).ok_or_else(|| format!("its header has no valid '{key}'."))
        };
        if text.contains("'descr':[") {
            return Err(Refusal::Foreign("records".into()));
        }
        let descr = field("descr", "'", &['\''])?;
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        let dtype = Dtype::ALL.into_iter().find(|&dtype| type_code(dtype) == code);
        let dtype = dtype.ok_or_else(|| foreign(code))?;
        let fortran_order = match field("fortran_order", "", &[',', '}'])? {
            "True" => true,
            "False" => false,
            other => return Err(format!("its 'fortran_order' is {other:?}.").into()),
        };
        let lengths = field("shape", "(", &[')'])?.split_terminator(',');
        let shape: Result<Shape, _> =
            lengths.map(|length| length.trim_end_matches('L').parse::<usize>()).collect();
        let mut shape = shape.map_err(|cause| format!("its shape is invalid ({cause})."))?;
        if fortran_order {
            shape.reverse();
        }
        Ok(Self { spec: Spec { shape, dtype }, length, big_endian: descr.starts_with('>'), fortran_order })
    }

    /// The array whose elements start at `offset`.
    pub(super) fn array_at(&self, reader: &Reader, offset: u64) -> Result<Array> {
        let stored = reader.array(offset, self.spec.clone())?;
        if !self.big_endian {
            return self.oriented(stored);
        }
        self.array_from(reader, move |reader, target| reader.read_at(offset, target))
    }

    /// The array whose elements, as stored, `read` gives.
    pub(super) fn array_from(
        &self,
        reader: &Reader,
        read: impl Fn(&Reader, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Array> {
        let word = if self.spec.dtype == Dtype::C64 { 4 } else { self.spec.dtype.size() };
        let swap = self.big_endian;
        self.oriented(reader.computed(self.spec.clone(), move |reader, target| {
            read(reader, target)?;
            if swap {
                target.chunks_exact_mut(word).for_each(<[u8]>::reverse);
            }
            Ok(())
        })?)
    }

    fn oriented(&self, stored: Array) -> Result<Array> {
        if self.fortran_order { ops::transpose(&stored, ..) } else { Ok(stored) }
    }
}
