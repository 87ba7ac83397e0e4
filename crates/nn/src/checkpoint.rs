//! Reads checkpoints, and checks that they fit a model.

use std::path::{Path, PathBuf};

use unipool::{Array, Error, ErrorKind, Result, io};

use crate::Parameters;
use crate::error::{ensure, tuple};

/// The arrays in a safetensors file, an npz file, or a folder of `model*.safetensors` shards, as the Hugging Face
/// hub and mlx-lm lay them out. Their bytes are read when they are evaluated.
pub fn read_checkpoint(path: impl AsRef<Path>) -> Result<Parameters> {
    let path = path.as_ref();
    let mut parameters = Parameters::new();
    for file in if path.is_dir() { shards(path)? } else { vec![path.to_owned()] } {
        let is_npz = file.extension().is_some_and(|extension| extension == "npz");
        for (name, array) in if is_npz { io::load_npz(&file)? } else { io::load_safetensors(&file)?.0 } {
            ensure!(!parameters.contains_key(&name), "[load] {} has {name} twice.", path.display());
            parameters.insert(name, array);
        }
    }
    Ok(parameters)
}

fn shards(folder: &Path) -> Result<Vec<PathBuf>> {
    let unreadable =
        |cause| Error::new(ErrorKind::Runtime, format!("[load] Cannot read {}: {cause}.", folder.display()));
    let mut shards = Vec::new();
    for entry in folder.read_dir().map_err(unreadable)? {
        let name = entry.map_err(unreadable)?.file_name();
        if name.to_str().is_some_and(|name| name.starts_with("model") && name.ends_with(".safetensors")) {
            shards.push(folder.join(name));
        }
    }
    ensure!(!shards.is_empty(), "[load] {} has no model*.safetensors file.", folder.display());
    Ok(shards)
}

/// Refuses `given` unless each of its arrays can stand in for one of `own`; if `complete`, for all of them.
pub(crate) fn check_fit(op: &str, own: &Parameters, given: &Parameters, complete: bool) -> Result<()> {
    let only_in = |these: &Parameters, those: &Parameters| {
        Vec::from_iter(these.keys().filter(|name| !those.contains_key(*name)).cloned())
    };
    let misfit = |(name, new): (&String, &Array)| {
        let old = own.get(name)?;
        if old.shape() != new.shape() {
            return Some(format!("{name} is {}, not {}", tuple(new.shape()), tuple(old.shape())));
        }
        let same_kind = old.dtype() == new.dtype() || old.dtype().is_float() && new.dtype().is_float();
        (!same_kind).then(|| format!("{name} is {}, not {}", new.dtype(), old.dtype()))
    };
    let faults = [
        ("Missing", if complete { only_in(own, given) } else { Vec::new() }),
        ("Extra", only_in(given, own)),
        ("Misshapen", given.iter().filter_map(misfit).collect()),
    ];
    let listed = faults.iter().filter(|(_, names)| !names.is_empty());
    let listed: String = listed.map(|(fault, names)| format!(" {fault}: {}.", names.join("; "))).collect();
    ensure!(listed.is_empty(), "[{op}] The arrays do not fit the model.{listed}");
    Ok(())
}
