//! The conformance cases of the gated delta rule.

use super::Entry;

pub(super) const CASES: &[Entry] = &[];
