//! Scalar functions and reductions, written so that the compiler vectorizes them.

/// The number of independent partial results in a reduction. Fixing it fixes the order of the sum.
const LANES: usize = 16;

/// Returns eˣ to about one unit in the last place. Below -80 it is zero, which keeps slow subnormal numbers out of the
/// GEMMs that follow, and above 88 it stops growing. A NaN stays a NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // This is ln 2 in two parts, of which the first multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let bounded = if x > 88.0 { 88.0 } else { x };
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, ROUND);
    let n = ROUND - shifted;
    let r = n.mul_add(LN_2[1], n.mul_add(LN_2[0], bounded));
    let series = SERIES.into_iter().fold(1.0 / 5040.0, |sum: f32, next| sum.mul_add(r, next));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -80.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Returns tanh(x) with an absolute error of about 1e-7.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { exp(x).ln_1p() }
}

#[inline(always)]
fn reduce(values: &[f32], start: f32, map: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for group in groups {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], map(group[lane]));
        }
    }
    // Without this barrier the compiler narrows the loop above to suit the sum below.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    rest.iter().fold(lanes[0], |result, value| combine(result, map(*value)))
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    sum_of(values, |value| value)
}

#[inline(always)]
pub fn sum_of(values: &[f32], map: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, map, |a, b| a + b)
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |value| value, |a, b| if a > b { a } else { b })
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_groups, a_rest) = a.as_chunks::<LANES>();
    let (b_groups, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (a, b) in a_groups.iter().zip(b_groups) {
        for lane in 0..LANES {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    a_rest.iter().zip(b_rest).fold(sum(&lanes), |sum, (a, b)| sum + a * b)
}

/// Computes `values = factor · values`.
#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

/// Computes `sums = keep · sums + scale · x`.
#[inline(always)]
pub fn axpby(sums: &mut [f32], keep: f32, scale: f32, x: &[f32]) {
    sums.iter_mut().zip(x).for_each(|(sum, x)| *sum = keep * *sum + scale * x);
}

/// A softmax's denominator, which is `sum · exp(max)`, accumulated a piece at a time.
#[derive(Clone, Copy)]
pub struct OnlineSoftmax {
    pub max: f32,
    pub sum: f32,
}

impl OnlineSoftmax {
    pub const EMPTY: Self = Self { max: f32::NEG_INFINITY, sum: 0.0 };

    /// Adds `scale · scores` to the denominator, and replaces the scores with their exponentials relative to the new
    /// maximum. It returns the factor that rescales earlier exponentials to that maximum.
    #[inline(always)]
    pub fn update(&mut self, scores: &mut [f32], scale: f32) -> f32 {
        let highest = self.max.max(scale * max(scores));
        for score in scores.iter_mut() {
            *score = exp(*score * scale - highest);
        }
        let rescale = exp(self.max - highest);
        *self = Self { max: highest, sum: self.sum * rescale + sum(scores) };
        rescale
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_range_and_safe_beyond() {
        for step in -80_000..88_000 {
            let x = step as f32 / 1000.0;
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
        }
        assert_eq!([exp(-81.0), exp(f32::NEG_INFINITY), exp(1e30)], [0.0, 0.0, exp(88.0)]);
        assert!(exp(f32::NAN).is_nan());
    }
}
