//! The tests of Qwen3.5.
