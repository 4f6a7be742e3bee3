//! Datasets of pairs, of feedback and of token ids.
