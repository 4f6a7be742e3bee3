//! A size in bytes, and how sizes are parsed and shown.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// An amount of memory or disk space, in bytes. Addition and subtraction saturate instead of overflowing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const MAX: Self = Self(u64::MAX);
    pub const ZERO: Self = Self(0);

    /// Returns a size of `count` MiB.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(MIB))
    }

    /// Returns this size in MiB, rounded up.
    pub const fn ceil_mib(self) -> u64 {
        self.0.div_ceil(MIB)
    }
}

impl From<usize> for Bytes {
    fn from(count: usize) -> Self {
        Self(count as u64)
    }
}

impl Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Bytes {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, Add::add)
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_size::parse_size(text.trim())
            .map(Self)
            .map_err(|_| format!("{text:?} is not a size; write it like 512MiB or 24GiB"))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_units_of = |unit: u64| self.0 as f64 / unit as f64;
        let text = match self.0 {
            count @ 0..1024 => format!("{count} B"),
            1024..MIB => format!("{:.0} KiB", in_units_of(1024)),
            count if count >= 10 * GIB => format!("{:.2} GiB", in_units_of(GIB)),
            count if count % MIB == 0 => format!("{} MiB", count / MIB),
            _ => format!("{:.1} MiB", in_units_of(MIB)),
        };
        f.pad(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, count) in [("512MiB", 512 * MIB), (" 1.5 gib", 3 * GIB / 2), ("2GB", 2_000_000_000), ("77", 77)] {
            assert_eq!(text.parse(), Ok(Bytes(count)));
        }
        for text in ["", "lots", "-1GiB", "99999999999999999999999GiB"] {
            assert!(text.parse::<Bytes>().unwrap_err().contains("512MiB"), "{text}");
        }
    }
}
