//! The definition of the norms, the rotation and the scale of the heads of the queries and the keys.

use candle_core::{DType, Tensor};

use super::{Candle, Computed, rms_norm};
use crate::{HeadNorm, QkNormRope, QueryScale, RopeAngles, RopeStyle, Rotation};

impl Candle {
    pub(super) fn angles(&self, op: &RopeAngles) -> Computed {
        let tables = self.get(op.frequencies)?;
        let frequencies = match op.table_of_token {
            Some(table_of_token) => tables.index_select(&self.get(table_of_token)?.flatten_all()?, 0)?,
            None => tables.narrow(0, 0, 1)?,
        };
        let angles = self.get(op.positions)?.to_dtype(DType::F32)?.broadcast_mul(&frequencies)?;
        Tensor::cat(&[angles.cos()?, angles.sin()?], 1)? * f64::from(op.magnitude)
    }

    pub(super) fn norm_and_rotate(&self, op: &QkNormRope, qk: &Tensor) -> Computed {
        let heads = qk.reshape((op.qk.rows, (), op.head_dim))?;
        let queries = (0..op.query_heads, op.norms.map(|norms| norms.q), op.query_scale);
        let keys = (op.query_heads..heads.dim(1)?, op.norms.map(|norms| norms.k), None);
        let mut parts = Vec::new();
        for (range, norm, scale) in [queries, keys].into_iter().filter(|(range, ..)| !range.is_empty()) {
            let mut part = heads.narrow(1, range.start, range.len())?;
            if let Some(norm) = norm {
                part = self.norm_heads(&part, norm)?;
            }
            if let Some(rotation) = op.rotation {
                part = self.rotate(&part, rotation)?;
            }
            if let Some(scale) = scale {
                part = part.broadcast_mul(&self.query_factors(scale)?.unsqueeze(2)?)?;
            }
            parts.push(part);
        }
        Tensor::cat(&parts, 1)?.flatten_from(1)
    }

    /// Returns the factor of each token's queries, as `[tokens, 1]`.
    fn query_factors(&self, QueryScale { positions, beta, period }: QueryScale) -> Computed {
        let positions = self.get(positions)?;
        let whole_periods = positions.broadcast_div(&Tensor::new(period, positions.device())?)?;
        (whole_periods.to_dtype(DType::F32)? + 1.0)?.log()?.affine(beta.into(), 1.0)
    }

    fn norm_heads(&self, heads: &Tensor, norm: HeadNorm) -> Computed {
        rms_norm(&heads.flatten_to(1)?, &self.get(norm.weight)?, norm.eps)?.reshape(heads.shape())
    }

    /// Rotates `heads`, which is `[tokens, heads, head_dim]`.
    fn rotate(&self, heads: &Tensor, Rotation { angles, style }: Rotation) -> Computed {
        let pairs = angles.cols / 2;
        let (shape, axis) = if style == RopeStyle::RotateHalf { ((2, pairs), 2) } else { ((pairs, 2), 3) };
        let rotating = heads.narrow(2, 0, angles.cols)?.reshape((angles.rows, (), shape.0, shape.1))?;
        let a = rotating.get_on_dim(axis, 0)?;
        let b = rotating.get_on_dim(axis, 1)?;
        let cos_sin = self.get(angles)?.unsqueeze(1)?.chunk(2, 2)?;
        let cos = &cos_sin[0];
        let sin = &cos_sin[1];
        let first = (a.broadcast_mul(cos)? - b.broadcast_mul(sin)?)?;
        let second = (b.broadcast_mul(cos)? + a.broadcast_mul(sin)?)?;
        let rotated = Tensor::stack(&[first, second], axis)?.flatten_from(2)?;
        let unrotated_cols = heads.dim(2)? - angles.cols;
        if unrotated_cols == 0 {
            return Ok(rotated);
        }
        Tensor::cat(&[rotated, heads.narrow(2, angles.cols, unrotated_cols)?], 2)
    }
}
