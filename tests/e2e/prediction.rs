//! Evaluation by generation.
