//! What the ranks of a data parallel run exchange before they can all-reduce.

/// The id by which the ranks of one run find each other. One rank creates it, and gives its bytes to the others.
pub struct NcclUniqueId(pub Vec<u8>);
