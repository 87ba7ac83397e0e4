//! Reads a GGUF file.

use std::io::{BufReader, Read};

use unipool_ir::{Dtype, MAX_RANK, Result, Shape, Spec, bf16, f16};

use super::blocks::{Affine, GROUP};
use super::expanded::Expanded;
use super::{
    ALIGNMENT_KEY, DEFAULT_ALIGNMENT, GgufValue, LIST, MAGIC, MAX_NESTING, STRING, TENSOR_TYPES, TYPE_NAMES,
    VALUE_TYPES, companions, dtype_of,
};
use crate::Array;
use crate::io::{Input, Named, Reader};

/// How many blocks one thread decodes at a time.
const BATCH: usize = 8192;

/// As [`load_gguf`](super::load_gguf), but only what this file holds, even if it is one of several shards.
pub fn load_gguf_shard(input: impl Into<Input>) -> Result<(Named<Array>, Named<GgufValue>)> {
    Shard::read(&Reader::open(input.into())?).map(|shard| (shard.arrays, shard.metadata))
}

/// The contents of one file.
#[derive(Default)]
pub(super) struct Shard {
    pub(super) arrays: Named<Array>,
    pub(super) metadata: Named<GgufValue>,
    /// Fewer than the arrays, if some stay packed.
    pub(super) tensors: u64,
}

impl Shard {
    pub(super) fn read(file: &Reader) -> Result<Self> {
        let mut header = Header { buffered: BufReader::new(file.clone()), file, position: 0 };
        if header.number::<[u8; 4]>()? != MAGIC {
            return Err(file.error("it is not a GGUF file."));
        }
        match header.number::<u32>()? {
            2 | 3 => {}
            version if version.swap_bytes() < 1 << 16 && version > 0 => {
                return Err(
                    file.error("it is a big-endian GGUF file, and only little-endian ones can be read.")
                );
            }
            version => return Err(file.error(format!("GGUF version {version} is not supported."))),
        }
        let (tensors, entries) = (header.count(24)?, header.count(13)?);
        let metadata =
            (0..entries).map(|_| Ok((header.text()?, header.value()?))).collect::<Result<Named<_>>>()?;
        let table = (0..tensors).map(|_| header.tensor()).collect::<Result<Vec<_>>>()?;
        let alignment = match metadata.iter().find(|(key, _)| key == ALIGNMENT_KEY) {
            Some((_, GgufValue::Array(value))) => value.item::<u32>().map_or(0, u64::from),
            _ => DEFAULT_ALIGNMENT,
        };
        let start = header
            .position
            .checked_next_multiple_of(alignment)
            .ok_or_else(|| file.error("its alignment is invalid."))?;
        let mut arrays = Vec::new();
        for mut tensor in table {
            tensor.offset = tensor.offset.saturating_add(start);
            arrays.extend(tensor.load(file)?);
        }
        Ok(Self { arrays, metadata, tensors })
    }
}

struct Header<'a> {
    file: &'a Reader,
    buffered: BufReader<Reader>,
    position: u64,
}

impl Header<'_> {
    fn bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        self.file.require_header(self.position, length)?;
        self.position += length;
        let mut bytes = vec![0; length as usize];
        self.buffered.read_exact(&mut bytes).map(|()| bytes).map_err(|cause| self.file.error(cause))
    }

    fn number<T: bytemuck::Pod>(&mut self) -> Result<T> {
        Ok(bytemuck::pod_read_unaligned(&self.bytes(size_of::<T>() as u64)?))
    }

    /// A number of items, which must fit in the file if each takes `least_bytes`.
    fn count(&mut self, least_bytes: u64) -> Result<u64> {
        let count = self.number::<u64>()?;
        self.file.require_header(self.position, count.saturating_mul(least_bytes)).map(|()| count)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.count(1)?;
        Ok(String::from_utf8_lossy(&self.bytes(length)?).into_owned())
    }

    fn value(&mut self) -> Result<GgufValue> {
        match self.number()? {
            STRING => self.text().map(GgufValue::String),
            LIST => self.list(0),
            code => self.numbers(code, None),
        }
    }

    fn list(&mut self, depth: usize) -> Result<GgufValue> {
        let code = self.number()?;
        let length = self.count(if matches!(code, STRING | LIST) { 8 } else { 1 })?;
        match code {
            STRING => (0..length).map(|_| self.text()).collect::<Result<_>>().map(GgufValue::Strings),
            LIST if depth == MAX_NESTING => {
                Err(self.file.error(format!("its metadata is nested more than {MAX_NESTING} deep.")))
            }
            LIST => (0..length).map(|_| self.list(depth + 1)).collect::<Result<_>>().map(GgufValue::List),
            _ => self.numbers(code, Some(length as usize)),
        }
    }

    fn numbers(&mut self, code: u32, length: Option<usize>) -> Result<GgufValue> {
        let unknown = || self.file.error(format!("its metadata has the unknown type {code}."));
        let dtype = dtype_of(&VALUE_TYPES, code).ok_or_else(unknown)?;
        let bytes = self.bytes((length.unwrap_or(1) * dtype.size()) as u64)?;
        Array::from_bytes(&bytes, length.as_slice(), dtype).map(GgufValue::Array)
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let (name, rank) = (self.text()?, self.number::<u32>()?);
        if rank as usize > MAX_RANK {
            return Err(self.file.error(format!("{name:?} claims {rank} axes.")));
        }
        let mut shape = (0..rank).map(|_| Ok(self.number::<u64>()? as usize)).collect::<Result<Shape>>()?;
        shape.reverse();
        self.file.validate(&Spec::new(&shape, Dtype::U8))?;
        Ok(Tensor { name, shape, code: self.number()?, offset: self.number()? })
    }
}

struct Tensor {
    name: String,
    shape: Shape,
    code: u32,
    offset: u64,
}

impl Tensor {
    fn load(self, file: &Reader) -> Result<Named<Array>> {
        if let Some(dtype) = dtype_of(&TENSOR_TYPES, self.code) {
            return Ok(vec![(self.name, file.array(self.offset, Spec { shape: self.shape, dtype })?)]);
        }
        if let Some(kind) = Affine::from_code(self.code) {
            let block = (GROUP, kind.block_bytes());
            let packed =
                self.decoded(file, block, (kind.packed_bytes() / 4, Dtype::U32), move |block, out| {
                    kind.unpack(block, out)
                })?;
            let scales =
                self.decoded(file, block, (1, Dtype::F16), |block, out| out.copy_from_slice(&block[..2]))?;
            let biases = self.decoded(file, block, (1, Dtype::F16), move |block, out| {
                out.copy_from_slice(&kind.bias(block).to_le_bytes())
            })?;
            let [scales_name, biases_name] = companions(&self.name);
            return Ok(vec![(self.name, packed), (scales_name, scales), (biases_name, biases)]);
        }
        let Some(type_name) = TYPE_NAMES.split(' ').nth(self.code as usize) else {
            return Err(file.error(format!("{:?} has the unknown tensor type {}.", self.name, self.code)));
        };
        let unsupported =
            || file.error(format!("{:?} has the unsupported tensor type {type_name}.", self.name));
        let kind = Expanded::named(type_name).ok_or_else(unsupported)?;
        let expanded = self.decoded(
            file,
            (kind.weights, kind.block_bytes),
            (kind.weights, kind.dtype),
            move |block, out| {
                for (i, weight) in out.chunks_exact_mut(2).enumerate() {
                    let value = (kind.weight)(block, i);
                    weight.copy_from_slice(&match kind.dtype {
                        Dtype::BF16 => bf16::from_f32(value).to_le_bytes(),
                        _ => f16::from_f32(value).to_le_bytes(),
                    });
                }
            },
        )?;
        Ok(vec![(self.name, expanded)])
    }

    /// An array with `elements` of `dtype`, made by `decode`, for each block of the tensor.
    fn decoded(
        &self,
        file: &Reader,
        (weights, block_bytes): (usize, usize),
        (elements, dtype): (usize, Dtype),
        decode: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static,
    ) -> Result<Array> {
        let mut spec = Spec::new(&self.shape, dtype);
        let (blocks, offset, out_bytes) = (spec.size() / weights, self.offset, elements * dtype.size());
        let row = spec.shape.last_mut().filter(|row| row.is_multiple_of(weights));
        let row =
            row.ok_or_else(|| file.error(format!("the rows of {:?} are not whole blocks.", self.name)))?;
        *row = *row / weights * elements;
        file.require(offset, (blocks * block_bytes) as u64)?;
        file.computed(spec, move |file, target| {
            unipool_cpu::parallel_each(
                target.chunks_mut(BATCH * out_bytes).enumerate(),
                |(number, target)| {
                    let mut stored = vec![0; target.len() / out_bytes * block_bytes];
                    file.read_at(offset + (number * BATCH * block_bytes) as u64, &mut stored)?;
                    stored
                        .chunks(block_bytes)
                        .zip(target.chunks_mut(out_bytes))
                        .for_each(|(block, out)| decode(block, out));
                    Ok(())
                },
            )
        })
    }
}
