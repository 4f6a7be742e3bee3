//! The limits that a machine puts on memory.
