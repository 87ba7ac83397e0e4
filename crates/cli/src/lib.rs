//! The unipool command.
