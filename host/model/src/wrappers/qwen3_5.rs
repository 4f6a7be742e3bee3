//! The multimodal models of Qwen3.5.

use super::wrapper::Wrapper;

pub(super) const WRAPPERS: &[Wrapper] = &[];
