//! The one error type, cheap to clone because a failed array hands it to all its dependents.

use std::fmt;
use std::sync::Arc;

/// What went wrong, in the terms of Python's exception types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad shape, axis, dtype or other argument.
    Value,
    /// An axis that the array lacks. As in NumPy, Python sees both a value and an index error.
    Axis,
    /// An index outside its axis.
    Index,
    /// An allocation failed.
    Memory,
    /// Anything else that fails while running: a singular matrix, a bad file, a lost device.
    Runtime,
}

/// An error that names the operation and the cause.
#[derive(Clone, Debug)]
pub struct Error(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    kind: ErrorKind,
    message: String,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

/// The result of anything in unipool that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of `kind` that prints as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Inner { kind, message: message.into(), source: None }))
    }

    /// Carries a caller's own error through a transform; it comes back as [`source`].
    ///
    /// [`source`]: std::error::Error::source
    #[cold]
    pub fn external(source: impl std::error::Error + Send + Sync + 'static) -> Self {
        let message = source.to_string();
        Self(Arc::new(Inner { kind: ErrorKind::Runtime, message, source: Some(Box::new(source)) }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Builds an [`Error`]: `error!(Index, "[take] index {index} is out of range")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`ErrorKind::Value`] error.
#[macro_export]
macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::error!(Value, $($message)+))
    };
}

/// Returns an [`ErrorKind::Value`] error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($message)+);
        }
    };
}
