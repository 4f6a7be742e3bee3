//! Versions of CUDA, and architectures of GPUs.

use std::fmt;

/// A version of CUDA, or of a library that is numbered after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    pub major: i32,
    pub minor: i32,
}

impl Version {
    /// The oldest version that has every call that fthost makes.
    pub const OLDEST: Self = Self::new(12, 0);

    pub const fn new(major: i32, minor: i32) -> Self {
        Self { major, minor }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A GPU's compute capability as one number, which is 86 for `sm_86`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Architecture(pub i32);

impl Architecture {
    /// The oldest architecture that has bf16 and its tensor-core instructions.
    pub const OLDEST: Self = Self(80);

    pub fn of_capability([major, minor]: [i32; 2]) -> Self {
        Self(10 * major + minor)
    }

    /// The first architecture with the same major version. Its cubins run on all the others.
    pub(super) fn first_of_major(self) -> Self {
        Self(self.0 / 10 * 10)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}
