//! Errors for bad arguments.

use unipool::{Error, ErrorKind};

pub(crate) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Value, message)
}

/// Returns an error with the message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        bool::then_some($condition, ()).ok_or_else(|| $crate::error::invalid(format!($($message)+)))?
    };
}
pub(crate) use ensure;

/// A shape as unipool's messages show it.
pub(crate) fn tuple(shape: &[usize]) -> String {
    format!("({})", Vec::from_iter(shape.iter().map(usize::to_string)).join(","))
}
