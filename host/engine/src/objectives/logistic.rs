//! The logistic function σ, in forms that neither overflow nor cancel.

pub(super) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// A loss at one point, with its derivative there.
#[derive(Clone, Copy)]
pub(super) struct LossAt {
    pub loss: f64,
    pub derivative: f64,
}

/// loss = -log σ(x)
pub(super) fn logistic_loss(x: f64) -> LossAt {
    LossAt { loss: (-x.abs()).exp().ln_1p() - x.min(0.0), derivative: -sigmoid(-x) }
}
