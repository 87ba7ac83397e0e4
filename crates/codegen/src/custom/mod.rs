//! Turns users' own kernels into whole programs for a real compiler.
//!
//! A user writes the body of a function. An [`Instance`] adds what a call decides, and gives a [`Program`] with a
//! signature and an entry point. Metal's language is C++14, so away from a Mac `metal` only rewrites a few of its
//! tokens, and the headers in `library` stand in for its standard library.

mod arguments;
mod diagnostics;
mod metal;
mod program;

pub use arguments::{Arguments, Parameter};
pub use diagnostics::compile_error;
pub use program::{FIBER_STACK, Instance, Program, Target};
