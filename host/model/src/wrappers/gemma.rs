//! The multimodal models of Gemma 3 and Gemma 4.

use super::wrapper::Wrapper;

pub(super) const WRAPPERS: &[Wrapper] = &[];
