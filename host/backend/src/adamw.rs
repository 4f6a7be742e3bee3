//! The arguments of the optimizer step, and the scalars that every backend derives from them.

use crate::Buf;

/// One AdamW optimizer step over one flat buffer of parameters.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub values: Buf,
    pub grads: Buf,
    pub first_moments: Buf,
    pub second_moments: Buf,
    /// One f32: the squared norm of all the gradients.
    pub squared_norm: Buf,
    /// The norm that the gradients are clipped to.
    pub max_norm: Option<f32>,
    /// The number of this step, counted from one.
    pub step: u64,
    pub learning_rate: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
}

/// The scalars that the tuned kernels use, computed once in f64. `elementwise.cu` declares the same layout.
#[repr(C)]
pub(crate) struct AdamWCoefficients {
    pub decay: f32,
    pub step_size: f32,
    pub sqrt_bias_correction: f32,
    pub epsilon: f32,
    pub betas: [f32; 2],
    /// The weight of the new gradient in each moment.
    pub one_minus_betas: [f32; 2],
}

impl AdamW {
    pub(crate) fn coefficients(&self) -> AdamWCoefficients {
        let [first, second] = self.bias_corrections();
        AdamWCoefficients {
            decay: (1.0 - self.learning_rate * self.weight_decay) as f32,
            step_size: (self.learning_rate / first) as f32,
            sqrt_bias_correction: second.sqrt() as f32,
            epsilon: self.epsilon as f32,
            betas: self.betas.map(|beta| beta as f32),
            one_minus_betas: self.betas.map(|beta| (1.0 - beta) as f32),
        }
    }

    /// Returns `1 - βᵗ` for each moment.
    pub(crate) fn bias_corrections(&self) -> [f64; 2] {
        self.betas.map(|beta| 1.0 - beta.powf(self.step as f64))
    }

    /// Returns the factor that clips the gradients, or `None` if their norm is not finite.
    pub(crate) fn clip_factor(&self, squared_norm: f32) -> Option<f32> {
        let factor = self.max_norm.map_or(1.0, |max| (max / (squared_norm.sqrt() + 1e-6)).min(1.0));
        squared_norm.is_finite().then_some(factor)
    }
}
