//! The tests of Gemma.
