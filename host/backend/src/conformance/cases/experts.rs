//! The conformance cases of mixtures of experts.

use super::Entry;

pub(super) const CASES: &[Entry] = &[];
