//! The `unipool` command.

fn main() {
    std::process::exit(unipool_cli::run(std::env::args_os()));
}
