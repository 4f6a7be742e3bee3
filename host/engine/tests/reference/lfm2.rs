//! The tests of LFM2.
