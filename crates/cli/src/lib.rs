//! The `unipool` command, as a library so that the Python package can install it too.
#![forbid(unsafe_code)]

mod info;

use std::ffi::OsString;
use std::io::Write;

use clap::Parser;

/// Lazy arrays in one memory pool that CPU and GPU share.
#[derive(Parser)]
#[command(name = "unipool", bin_name = "unipool", version)]
enum Command {
    /// List the processors, and their measured bandwidth beside published figures.
    Info {
        /// Also give the decode rates for weights of this size, such as 4.5GB or 700MB.
        #[arg(long, value_name = "SIZE", value_parser = info::parse_size)]
        model_size: Option<f64>,
    },
}

/// Runs the command with `arguments`, the program's name first, and returns its exit status.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> i32 {
    let report = match Command::try_parse_from(arguments) {
        Ok(Command::Info { model_size }) => info::report(model_size),
        Err(usage) => {
            _ = usage.print();
            return usage.exit_code();
        }
    };
    match report {
        // A closed pipe is the reader's choice, not a reason to panic.
        Ok(text) => i32::from(std::io::stdout().write_all(text.as_bytes()).is_err()),
        Err(error) => {
            eprintln!("unipool: {error}");
            1
        }
    }
}
