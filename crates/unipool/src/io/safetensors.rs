//! The safetensors format: the length of a JSON header, that header and the elements.

use std::collections::BTreeMap;

use safetensors::Dtype as Stored;
use safetensors::tensor::{Metadata, TensorInfo};
use unipool_ir::{Dtype, Result, Spec, ensure, error};

use super::{Input, Named, Output, Reader, write_elements};
use crate::Array;

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// In the order of [`Dtype::ALL`].
const STORED: [Stored; 14] = {
    use Stored::*;
    [BOOL, U8, U16, U32, U64, I8, I16, I32, I64, F16, F32, F64, BF16, C64]
};

/// The arrays and the metadata in a safetensors file. Floats of up to 8 bits come as their bytes.
pub fn load_safetensors(input: impl Into<Input>) -> Result<(Named<Array>, BTreeMap<String, String>)> {
    let mut reader = Reader::open(input.into())?;
    let length = reader.take_number::<u64>()?;
    if length > MAX_HEADER {
        return Err(
            reader.error(format!("it is not a safetensors file: its header would be {length} bytes."))
        );
    }
    let header = serde_json::from_slice::<Metadata>(&reader.take_bytes(length)?);
    let header = header.map_err(|cause| reader.error(format!("its header is invalid ({cause}).")))?;
    reader.require(reader.position, header.data_len() as u64)?;
    let load = |(name, info): (String, &TensorInfo)| {
        let spec = match STORED.iter().position(|&stored| stored == info.dtype) {
            Some(place) => Spec::new(&info.shape, Dtype::ALL[place]),
            None if info.dtype.bitsize() <= 8 => as_bytes(info),
            None => return Err(reader.error(format!("{name:?} has the unsupported dtype {}.", info.dtype))),
        };
        Ok((name, reader.array(reader.position + info.data_offsets.0 as u64, spec)?))
    };
    let infos =
        header.offset_keys().into_iter().filter_map(|name| header.info(&name).map(|info| (name, info)));
    Ok((infos.map(load).collect::<Result<_>>()?, header.metadata().clone().into_iter().flatten().collect()))
}

/// The bytes of each row, or one vector of them all if rows end within a byte.
fn as_bytes(info: &TensorInfo) -> Spec {
    let mut spec = Spec::new(&info.shape, Dtype::U8);
    if let Some(row) = spec.shape.last_mut() {
        let bits = *row as u128 * info.dtype.bitsize() as u128;
        if !bits.is_multiple_of(8) {
            return Spec::new(&[info.data_offsets.1 - info.data_offsets.0], Dtype::U8);
        }
        *row = (bits / 8) as usize;
    }
    spec
}

/// Writes a safetensors file.
pub fn save_safetensors<'a>(
    output: impl Into<Output<'a>>,
    arrays: &[(String, Array)],
    metadata: &BTreeMap<String, String>,
) -> Result<()> {
    // Widest first, which leaves every array aligned for mapping.
    let mut arrays: Vec<_> = arrays.iter().collect();
    arrays.sort_by_key(|(name, array)| (std::cmp::Reverse(array.dtype().size()), name));
    let (mut header, mut end) = (serde_json::Map::new(), 0);
    if !metadata.is_empty() {
        header.insert("__metadata__".to_owned(), serde_json::json!(metadata));
    }
    for (name, array) in &arrays {
        let data_offsets = (end, end + array.nbytes());
        let info =
            TensorInfo { dtype: STORED[array.dtype() as usize], shape: array.shape().to_vec(), data_offsets };
        let is_new = header.insert(name.clone(), serde_json::json!(info)).is_none();
        ensure!(is_new && name != "__metadata__", "[save_safetensors] The name {name:?} is taken.");
        end = data_offsets.1;
    }
    let mut text =
        serde_json::to_vec(&header).map_err(|cause| error!(Value, "[save_safetensors] {cause}"))?;
    text.resize(text.len().next_multiple_of(8), b' ');
    ensure!(text.len() as u64 <= MAX_HEADER, "[save_safetensors] The header would pass {MAX_HEADER} bytes.");
    crate::eval(arrays.iter().map(|(_, array)| array))?;
    output.into().write(|writer| {
        writer.write_all(&(text.len() as u64).to_le_bytes())?;
        writer.write_all(&text)?;
        arrays.iter().try_for_each(|(_, array)| write_elements(writer, array))
    })
}
