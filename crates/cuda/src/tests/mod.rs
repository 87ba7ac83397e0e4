//! Checks that the kernels compile, which needs NVRTC but no GPU, and with a GPU what Python cannot reach.
//!
//! NVRTC is looked for on the system's library path and in the Python environments `VIRTUAL_ENV` and
//! `.venv`. Without it the tests pass with a note, unless `UNIPOOL_TEST_STRICT=1`.

mod compile;
mod launches;
mod layers;
mod rig;

use std::path::PathBuf;
use std::{env, fs};

fn find_libraries() {
    let children =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let environments =
        env::var_os("VIRTUAL_ENV").map(PathBuf::from).into_iter().chain(["../../.venv".into()]);
    let packages = environments
        .flat_map(|root| children(root.join("lib")))
        .flat_map(|python| children(python.join("site-packages/nvidia")));
    crate::add_library_dirs(packages.map(|package| package.join("lib")));
}
