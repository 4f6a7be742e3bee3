//! The tests of GGUF exports.
