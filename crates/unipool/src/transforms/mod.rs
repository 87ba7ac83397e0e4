//! Function transforms.

pub(crate) struct CustomRules;
