//! Norms and rotary embeddings as single nodes.

#[derive(Clone, Copy)]
pub(crate) enum Shortcut {
    Norm(Norm),
    Rotation(Rotation),
}

/// A norm of the last axis, from `x`, any weight and any bias. It fuses with its neighbours.
#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub(crate) centred: bool,
    pub(crate) weighted: bool,
    pub(crate) biased: bool,
    pub(crate) eps: f64,
}

/// The rotation of `x [B, .., 1, D]`, from that, the rates and perhaps integer offsets, one or `B`.
#[derive(Clone, Copy)]
pub(crate) struct Rotation {
    pub(crate) traditional: bool,
    /// Whether it has the period of each pair, rather than the signed rate of each feature.
    pub(crate) periods: bool,
    /// What multiplies the offsets, or without them the position itself.
    pub(crate) factor: f32,
}

impl Shortcut {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Norm(Norm { centred: false, .. }) => "rms_norm",
            Self::Norm(_) => "layer_norm",
            Self::Rotation(_) => "rope",
        }
    }
}
