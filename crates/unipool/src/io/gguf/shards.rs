//! A model that is split over several files, such as `model-00002-of-00005.gguf`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;
use unipool_ir::Result;

use super::GgufValue;
use super::read::Shard;
use crate::Array;
use crate::io::{Input, Named, Reader};

const NUMBER: &str = "split.no";
const COUNT: &str = "split.count";
const TENSORS: &str = "split.tensors.count";

/// The arrays and the metadata in a GGUF file. If it is a shard, those of all shards, which must lie beside it.
///
/// A Q4_0, Q4_1 or Q8_0 tensor `x.weight` stays quantized, as MLX's packed `x.weight`, `x.scales` and
/// `x.biases` in groups of 32. MXFP4 and NVFP4 are expanded to `bfloat16`, and the other types to `float16`.
pub fn load_gguf(input: impl Into<Input>) -> Result<(Named<Array>, Named<GgufValue>)> {
    let input = input.into();
    let (path, is_mapped) = match &input {
        Input::Path(path) => (path.clone(), false),
        Input::Mapped(path) => (path.clone(), true),
        Input::Bytes(_) => (PathBuf::new(), false),
    };
    let file = Reader::open(input)?;
    let given = Shard::read(&file)?;
    let [number, count, tensors] = given.split();
    let (number, count) = (number.unwrap_or(0), count.unwrap_or(0));
    let stem = stem(&path, number, count);
    // Shards that were joined may have kept the keys of the first.
    if count <= 1 || stem.is_none() && tensors.is_some_and(|all| given.tensors >= all) {
        return Ok((given.arrays, given.metadata));
    }
    let Some(stem) = stem else {
        return Err(file.error(format!(
            "it is shard {} of {count}, and the others can be found only from a path that ends in {:?}.",
            number.saturating_add(1),
            ending(number, count)
        )));
    };
    let (mut whole, mut keys) =
        (Shard::default(), FxHashSet::from_iter([NUMBER, COUNT, TENSORS].map(String::from)));
    for place in 0..count {
        let mut path = stem.to_owned();
        path.push(ending(place, count));
        let input = if is_mapped { Input::Mapped(path.into()) } else { Input::Path(path.into()) };
        let sibling = Reader::open(input).map_err(|cause| {
            file.error(format!("it is one of {count} shards, and all are needed. {cause}"))
        })?;
        let shard = Shard::read(&sibling)?;
        if shard.split() != [Some(place), Some(count), tensors] {
            return Err(sibling.error(format!("it is not shard {} of this model.", place + 1)));
        }
        whole.arrays.extend(shard.arrays);
        whole.metadata.extend(shard.metadata.into_iter().filter(|(key, _)| keys.insert(key.clone())));
        whole.tensors += shard.tensors;
    }
    let mut names = FxHashSet::default();
    if let Some((name, _)) = whole.arrays.iter().find(|(name, _)| !names.insert(name)) {
        return Err(file.error(format!("two of its shards hold {name:?}.")));
    }
    match tensors.filter(|&all| all != whole.tensors) {
        Some(all) => Err(file.error(format!("its shards hold {} tensors, not {all}.", whole.tensors))),
        None => Ok((whole.arrays, whole.metadata)),
    }
}

impl Shard {
    /// What it says of its place, the number of shards and the tensors in them all.
    fn split(&self) -> [Option<u64>; 3] {
        [NUMBER, COUNT, TENSORS].map(|wanted| match self.metadata.iter().find(|(key, _)| key == wanted) {
            Some((_, GgufValue::Array(value))) => value.item().ok(),
            _ => None,
        })
    }
}

fn ending(number: u64, count: u64) -> String {
    format!("-{:05}-of-{count:05}.gguf", number.saturating_add(1))
}

/// What the paths of all shards start with.
fn stem(path: &Path, number: u64, count: u64) -> Option<&OsStr> {
    path.as_os_str().as_bytes().strip_suffix(ending(number, count).as_bytes()).map(OsStr::from_bytes)
}
