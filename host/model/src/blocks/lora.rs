//! LoRA's part of a linear layer: low = scale · dropout(x)·Aᵀ, and y += low·Bᵀ.
//!
//! `low` is the low-rank activation, of shape `[tokens, rank]`, and `d_low` is the gradient for dropout(x)·Aᵀ.

use std::ops::Range;

use fthost_backend::{Buf, Device, Dropout, Result};

use crate::params::{FusedLora, FusedModule, add_grad};

/// Rows of the fused A that one product can serve, because they have the same input and the same scale.
struct Group {
    ranks: Range<usize>,
    scale: f32,
    mask: Option<Dropout>,
    a_grad: Option<Buf>, // [ranks, in]
}

impl Group {
    /// Returns one group for this one and `next`, if their gradients lie together too.
    fn merged(&self, next: &Self) -> Option<Self> {
        if self.mask.is_some() || next.mask.is_some() || self.scale != next.scale {
            return None;
        }
        let a_grad = match (self.a_grad, next.a_grad) {
            (None, None) => None,
            (own, following) => Some(own?.joined(following?)?),
        };
        Some(Self { ranks: self.ranks.start..next.ranks.end, a_grad, ..*self })
    }
}

/// Pushes dropout(x), or returns `x` itself if there is no mask.
pub(super) fn push_dropped(device: &mut Device, x: Buf, mask: Option<Dropout>) -> Result<Buf> {
    let Some(mask) = mask else { return Ok(x) };
    let dropped = device.push_like(x)?;
    device.dropout(dropped, x, mask, false)?;
    Ok(dropped)
}

/// Computes dx += dropout(`unmasked`), which is the backward of [`push_dropped`].
pub(super) fn add_through_mask(device: &mut Device, dx: Buf, unmasked: Buf, mask: Option<Dropout>) -> Result {
    match mask {
        Some(mask) => device.dropout(dx, unmasked, mask, true),
        None => device.add(dx, unmasked),
    }
}

/// Returns the module's dropout mask. It has one only if the pass has `dropout_seeds`.
pub(super) fn mask_of(module: &FusedModule, dropout_seeds: Option<Buf>) -> Option<Dropout> {
    let weights = &module.weights;
    let seeds = dropout_seeds.filter(|_| weights.dropout > 0.0)?;
    Some(Dropout { rate: weights.dropout, seeds, salt: weights.salt })
}

/// The LoRA of one linear layer during one pass.
pub(super) struct LoraPass<'a> {
    pub fused: &'a FusedLora,
    /// One group usually covers all the modules. Under dropout, each module has its own mask, and so its own group.
    groups: Vec<Group>,
}

impl<'a> LoraPass<'a> {
    /// There is dropout only if the pass has `dropout_seeds`.
    pub fn new(fused: &'a FusedLora, dropout_seeds: Option<Buf>) -> Self {
        let mut groups: Vec<Group> = Vec::new();
        for module in &fused.modules {
            let weights = &module.weights;
            let mask = mask_of(module, dropout_seeds);
            let group = Group { ranks: module.ranks.clone(), scale: weights.scale, mask, a_grad: weights.a.grad };
            if let Some(last) = groups.last_mut()
                && let Some(merged) = last.merged(&group)
            {
                *last = merged;
            } else {
                groups.push(group);
            }
        }
        Self { fused, groups }
    }

    /// Pushes a buffer for low, or for its gradient.
    pub fn push_low(&self, device: &mut Device, tokens: usize) -> Result<Buf> {
        device.push([tokens, self.fused.a.rows()], self.fused.a.dtype())
    }

    /// Writes `low`.
    pub fn project_down(&self, device: &mut Device, x: Buf, low: Buf) -> Result {
        for group in &self.groups {
            device.scope(|device| {
                let dropped = push_dropped(device, x, group.mask)?;
                self.project_group_down(device, group, dropped, low)
            })?;
        }
        Ok(())
    }

    fn project_group_down(&self, device: &mut Device, group: &Group, dropped: Buf, low: Buf) -> Result {
        let a = self.fused.a.slice(group.ranks.clone());
        device.matmul(low.columns(group.ranks.clone()), group.scale, &[(dropped.n(), a.t())], &[])
    }

    /// Whether d_low·A must go through dropout's masks on its way to dx.
    pub fn has_masks(&self) -> bool {
        self.groups.iter().any(|group| group.mask.is_some())
    }

    /// Computes dx += dropout(d_low·A), a group at a time.
    pub fn add_masked_input_grad(&self, device: &mut Device, d_low: Buf, dx: Buf) -> Result {
        device.scope(|device| {
            let unmasked = device.push_like(dx)?;
            for group in &self.groups {
                let term = (d_low.columns(group.ranks.clone()).n(), self.fused.a.slice(group.ranks.clone()).n());
                device.matmul(unmasked, 1.0, &[term], &[])?;
                add_through_mask(device, dx, unmasked, group.mask)?;
            }
            Ok(())
        })
    }

    /// Computes dA += d_lowᵀ·dropout(x). It also writes `missing_low`, for a caller whose forward has not kept low.
    pub fn add_a_grad(&self, device: &mut Device, x: Buf, d_low: Buf, missing_low: Option<Buf>) -> Result {
        for group in &self.groups {
            device.scope(|device| {
                let dropped = push_dropped(device, x, group.mask)?;
                if let Some(low) = missing_low {
                    self.project_group_down(device, group, dropped, low)?;
                }
                add_grad(device, group.a_grad, d_low.columns(group.ranks.clone()).t(), dropped.n())
            })?;
        }
        Ok(())
    }
}
