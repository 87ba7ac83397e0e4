//! Checks, on any machine, that a shader would serve on Apple silicon.

use naga::back::msl;
use unipool_ir::{Dtype, Result, error};

use crate::device::MAX_BINDINGS;
use crate::pipeline::{Needs, Source, validate, workgroup_bytes};
use crate::profile::Profile;

/// Translates the shader to Metal's language, unless it has `float64` or matrices that no Mac is asked for.
pub(crate) fn check_metal(source: &Source) -> Result<()> {
    let steps =
        if let Source::Generated(shader) = source { &shader.variant.program.instructions[..] } else { &[] };
    let bound = source.bindings().iter().map(|binding| binding.dtype);
    let is_foreign = source.matrices().is_some_and(|kind| !Profile::APPLE.matrices.contains(&Some(kind)));
    if is_foreign || steps.iter().map(|step| step.dtype).chain(bound).any(|dtype| dtype == Dtype::F64) {
        return Ok(());
    }
    let (module, info) = validate(&source.text(&Profile::APPLE))?;
    let fault =
        |cause: &dyn std::fmt::Display| Err(error!(Runtime, "[wgpu] A shader does not suit Metal: {cause}"));
    let (buffers, bytes) = (Needs::of(&module).bindings, workgroup_bytes(&module, &info));
    if buffers > MAX_BINDINGS || bytes > Profile::APPLE.workgroup_bytes {
        return fault(&format!("it has {buffers} buffers and {bytes} bytes of threadgroup memory"));
    }
    // The first version with matrices, which every Apple silicon Mac has.
    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    match msl::write_string(&module, &info, &options, &Default::default()) {
        Ok((text, _)) if text.contains("double") => fault(&"it uses float64"),
        Ok((_, written)) => {
            written.entry_point_names[0].as_ref().map_or_else(|cause| fault(cause), |_| Ok(()))
        }
        Err(cause) => fault(&cause),
    }
}
