//! The calls for research: top-k, soft targets and snapshots.
