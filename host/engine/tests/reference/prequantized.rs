//! The tests of checkpoints that are stored quantized.
