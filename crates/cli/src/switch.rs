//! `unipool run`, `link` and `unlink`. They change how Python imports, so the Python package has them.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Arguments {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

/// Becomes the command of the Python on the path. It returns only if there is none.
pub(crate) fn hand_to_python(name: &str, arguments: Arguments) -> i32 {
    const PROGRAM: &str = "\
import importlib.util, sys
if not importlib.util.find_spec('unipool'):
    sys.exit(f'unipool {sys.argv[1]}: the Python package unipool is not installed for {sys.executable}')
from unipool._command import main
sys.exit(main())";
    let cause = Command::new("python3").args(["-P", "-c", PROGRAM, name]).args(arguments.words).exec();
    eprintln!("unipool {name}: cannot start python3: {cause}");
    127
}
