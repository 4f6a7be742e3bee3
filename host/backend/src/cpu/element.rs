//! The types in which numbers are stored, and conversions between them that the compiler vectorizes.

use crate::DType;

/// A type in which numbers are stored.
pub trait Element: Copy {
    const DTYPE: DType;

    fn to_f32(self) -> f32;

    /// Returns the bits of the nearest bf16, in the low half of a word.
    #[inline(always)]
    fn to_bf16_bits(self) -> u32 {
        let value = self.to_f32();
        let bits = self.to_f32().to_bits();
        if value.is_nan() { 0x7fc0 } else { bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16 }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bf16(u16);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct F16(u16);

impl Bf16 {
    /// Rounds to nearest, with ties to even.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        Self(value.to_bf16_bits() as u16)
    }
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }
}

impl Element for u32 {
    const DTYPE: DType = DType::U32;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self as f32
    }
}

impl Element for Bf16 {
    const DTYPE: DType = DType::Bf16;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn to_bf16_bits(self) -> u32 {
        u32::from(self.0)
    }
}

impl Element for F16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        let sign = u32::from(self.0 & 0x8000) << 16;
        let magnitude = u32::from(self.0 & 0x7fff);
        let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
        let rebias = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
        f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { (magnitude << 13) + (rebias << 23) })
    }
}

/// Packs two elements into one word, as bf16.
#[inline(always)]
pub fn pair<E: Element>(low: E, high: E) -> u32 {
    low.to_bf16_bits() | high.to_bf16_bits() << 16
}

/// Computes `into[i] = combine(a[i], b[i])`, for all of `a`. Whole groups are read before they are written, so that
/// even short slices vectorize: the compiler cannot tell that the slices are apart.
#[inline(always)]
pub fn zip_map<A: Copy, T: Copy + Default>(into: &mut [T], a: &[A], b: &[A], combine: impl Fn(A, A) -> T) {
    const GROUP: usize = 16;
    let (groups, rest) = into[..a.len()].as_chunks_mut::<GROUP>();
    let (a_groups, a_rest) = a.as_chunks::<GROUP>();
    let (b_groups, b_rest) = b[..a.len()].as_chunks::<GROUP>();
    for ((into, a), b) in groups.iter_mut().zip(a_groups).zip(b_groups) {
        let mut group = [T::default(); GROUP];
        for i in 0..GROUP {
            group[i] = combine(a[i], b[i]);
        }
        *into = group;
        // This keeps the compiler from vectorizing across groups, which would take gathers.
        std::hint::black_box(());
    }
    for ((into, a), b) in rest.iter_mut().zip(a_rest).zip(b_rest) {
        *into = combine(*a, *b);
    }
}

/// Evaluates `$body` with `$E` as the [`Element`] of a matrix of floats.
macro_rules! with_element {
    ($view:expr, $E:ident => $body:expr) => {
        match $view.dtype() {
            $crate::DType::Bf16 => {
                type $E = $crate::cpu::element::Bf16;
                $body
            }
            $crate::DType::F16 => {
                type $E = $crate::cpu::element::F16;
                $body
            }
            _ => {
                type $E = f32;
                $body
            }
        }
    };
}
pub(super) use with_element;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversions_agree_with_the_half_crate_on_every_value() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for bits in 0..=u16::MAX {
            assert!(same(F16(bits).to_f32(), half::f16::from_bits(bits).to_f32()), "{bits:#x}");
            for low in [0, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(u32::from(bits) << 16 | low);
                assert!(same(Bf16::from_f32(value).to_f32(), half::bf16::from_f32(value).to_f32()));
            }
        }
    }
}
