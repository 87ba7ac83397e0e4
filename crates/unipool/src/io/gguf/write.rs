//! Writes a GGUF file.

use std::io::{self, Write};

use rustc_hash::{FxHashMap, FxHashSet};
use unipool_ir::{Dtype, Result, Shape, ensure, error};

use super::blocks::{Affine, GROUP};
use super::{
    ALIGNMENT_KEY, DEFAULT_ALIGNMENT, GgufValue, LIST, MAGIC, MAX_NESTING, STRING, TENSOR_TYPES, VALUE_TYPES,
    code_of, companions,
};
use crate::io::{MAX_HEADER, Output, write_elements};
use crate::{Array, ops};

/// Writes a GGUF file. Packed weights with `float16` scales and biases in groups of 32, as
/// [`load_gguf`](super::load_gguf) gives them, become one Q4_0, Q4_1 or Q8_0 tensor.
pub fn save_gguf<'a>(
    output: impl Into<Output<'a>>,
    arrays: &[(String, Array)],
    metadata: &[(String, GgufValue)],
) -> Result<()> {
    let tensors = tensors(arrays)?;
    let mut header = [MAGIC, 3u32.to_le_bytes()].concat();
    header.extend([tensors.len(), metadata.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
    let mut alignment = DEFAULT_ALIGNMENT as usize;
    for (key, value) in metadata {
        put_text(&mut header, key);
        put_value(&mut header, key, value, 0)?;
        if let (ALIGNMENT_KEY, GgufValue::Array(value)) = (key.as_str(), value) {
            alignment = value.item::<u32>()? as usize;
            ensure!(
                alignment.is_power_of_two() && alignment <= 1 << 20,
                "[save_gguf] The alignment {alignment} is invalid."
            );
        }
    }
    let mut offset = 0;
    for tensor in &tensors {
        put_text(&mut header, tensor.name);
        header.extend((tensor.shape.len() as u32).to_le_bytes());
        header.extend(tensor.shape.iter().rev().flat_map(|&length| (length as u64).to_le_bytes()));
        header.extend(tensor.code.to_le_bytes().into_iter().chain((offset as u64).to_le_bytes()));
        offset += tensor.bytes().next_multiple_of(alignment);
    }
    ensure!(header.len() as u64 <= MAX_HEADER, "[save_gguf] The header would pass {MAX_HEADER} bytes.");
    header.resize(header.len().next_multiple_of(alignment), 0);
    crate::eval(arrays.iter().map(|(_, array)| array))?;
    output.into().write(|writer| {
        writer.write_all(&header)?;
        tensors.iter().try_for_each(|tensor| {
            tensor.write(writer)?;
            writer.write_all(&vec![0; tensor.bytes().next_multiple_of(alignment) - tensor.bytes()])
        })
    })
}

fn put_text(header: &mut Vec<u8>, text: &str) {
    header.extend((text.len() as u64).to_le_bytes().into_iter().chain(text.bytes()));
}

fn put_value(header: &mut Vec<u8>, key: &str, value: &GgufValue, depth: usize) -> Result<()> {
    let is_single =
        matches!(value, GgufValue::String(_)) || matches!(value, GgufValue::Array(a) if a.ndim() == 0);
    ensure!(
        depth == 0 || !is_single,
        "[save_gguf] A list in {key:?} must hold only texts, or only vectors and lists."
    );
    ensure!(depth <= MAX_NESTING, "[save_gguf] The metadata {key:?} is nested more than {MAX_NESTING} deep.");
    let mut put_type = |code: u32, length: Option<usize>| {
        // A list within a list has been announced by that.
        let list = length.filter(|_| depth == 0).map(|_| LIST);
        header.extend(list.into_iter().chain([code]).flat_map(u32::to_le_bytes));
        header.extend(length.into_iter().flat_map(|length| (length as u64).to_le_bytes()));
    };
    match value {
        GgufValue::String(text) => {
            put_type(STRING, None);
            put_text(header, text);
        }
        GgufValue::Strings(texts) => {
            put_type(STRING, Some(texts.len()));
            texts.iter().for_each(|text| put_text(header, text));
        }
        GgufValue::List(items) => {
            put_type(LIST, Some(items.len()));
            items.iter().try_for_each(|item| put_value(header, key, item, depth + 1))?;
        }
        GgufValue::Array(array) => {
            let dtype = array.dtype();
            let code = code_of(&VALUE_TYPES, dtype)
                .ok_or_else(|| error!(Value, "[save_gguf] The metadata {key:?} cannot be of {dtype}."))?;
            if array.ndim() > 1 {
                return Err(error!(Runtime, "[save_gguf] The metadata {key:?} has more than one axis."));
            }
            put_type(code, array.shape().first().copied());
            header.extend(array.read_contiguous()?.as_bytes().unwrap_or_default());
        }
    }
    Ok(())
}

struct Tensor<'a> {
    name: &'a str,
    shape: Shape,
    code: u32,
    elements: &'a Array,
    /// For packed weights: their type, scales and biases.
    quantized: Option<(Affine, [&'a Array; 2])>,
}

fn tensors(arrays: &[(String, Array)]) -> Result<Vec<Tensor<'_>>> {
    let by_name: FxHashMap<&str, &Array> =
        arrays.iter().map(|(name, array)| (name.as_str(), array)).collect();
    ensure!(by_name.len() == arrays.len(), "[save_gguf] Two arrays have the same name.");
    let packed = arrays.iter().filter(|(_, array)| array.dtype() == Dtype::U32);
    let absorbed: FxHashSet<String> = packed.flat_map(|(name, _)| companions(name)).collect();
    let tensors = arrays.iter().filter(|(name, _)| !absorbed.contains(name)).map(|(name, elements)| {
        let unsupported =
            || error!(Runtime, "[save_gguf] GGUF has no tensor type for {name:?}, which is {elements:?}.");
        if let Some(code) = code_of(&TENSOR_TYPES, elements.dtype()) {
            return Ok(Tensor { name, shape: elements.shape().into(), code, elements, quantized: None });
        }
        let [scales, biases] = companions(name).map(|name| by_name.get(name.as_str()).copied());
        let (scales, biases) = scales.zip(biases).ok_or_else(unsupported)?;
        let kind = affine_kind(elements, scales, biases)?.ok_or_else(unsupported)?;
        let mut shape = Shape::from(scales.shape());
        shape.last_mut().into_iter().for_each(|groups| *groups *= GROUP);
        Ok(Tensor { name, shape, code: kind as u32, elements, quantized: Some((kind, [scales, biases])) })
    });
    tensors.collect()
}

/// The smallest type that holds these packed weights exactly.
fn affine_kind(packed: &Array, scales: &Array, biases: &Array) -> Result<Option<Affine>> {
    let (Some((&words, rows)), Some((&groups, scale_rows))) =
        (packed.shape().split_last(), scales.shape().split_last())
    else {
        return Ok(None);
    };
    if packed.dtype() != Dtype::U32
        || scales.dtype() != Dtype::F16
        || scales.spec() != biases.spec()
        || rows != scale_rows
    {
        return Ok(None);
    }
    for kind in [Affine::Q4_0, Affine::Q4_1, Affine::Q8_0]
        .into_iter()
        .filter(|kind| 4 * words == groups * kind.packed_bytes())
    {
        let implied = ops::multiply(scales, kind.implied_bias(1.0).to_f32())?;
        if kind == Affine::Q4_1 || ops::array_equal(&implied, biases, true)?.item()? {
            return Ok(Some(kind));
        }
    }
    Ok(None)
}

impl Tensor<'_> {
    fn bytes(&self) -> usize {
        self.quantized
            .map_or(self.elements.nbytes(), |(kind, [scales, _])| scales.size() * kind.block_bytes())
    }

    fn write(&self, writer: &mut dyn Write) -> io::Result<()> {
        let Some((kind, [scales, biases])) = self.quantized else {
            return write_elements(writer, self.elements);
        };
        let [packed, scales, biases] =
            [self.elements, scales, biases].map(|array| array.read_contiguous().map_err(io::Error::other));
        let views = [packed?, scales?, biases?];
        let [packed, scales, biases] = views.each_ref().map(|view| view.as_bytes().unwrap_or_default());
        let mut block = Vec::new();
        for ((packed, scale), bias) in
            packed.chunks(kind.packed_bytes()).zip(scales.chunks(2)).zip(biases.chunks(2))
        {
            block.clear();
            block.extend(scale.iter().chain(if kind == Affine::Q4_1 { bias } else { &[] }));
            block.extend(kind.pack(packed));
            writer.write_all(&block)?;
        }
        Ok(())
    }
}
