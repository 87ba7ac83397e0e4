//! Reads a model's `tokenizer.json`.

use std::path::Path;

use kitoken::{Kitoken, Processing};

/// Leaves out the padding and truncation that the file may ask for: they belong to the batches it was trained on.
pub fn read(folder: &Path) -> Result<Kitoken, String> {
    let path = folder.join("tokenizer.json");
    let bytes = std::fs::read(&path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
    let mut definition = kitoken::convert::convert_tokenizers(bytes)
        .map_err(|cause| format!("{}: {cause:?}", path.display()))?;
    let changes_length =
        |step: &Processing| matches!(step, Processing::Pad { .. } | Processing::Truncate { .. });
    definition.config.processing.retain(|step| !changes_length(step));
    Kitoken::from_definition(definition).map_err(|cause| format!("{}: {cause:?}", path.display()))
}
