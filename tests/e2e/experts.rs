//! The tests of mixtures of experts.
