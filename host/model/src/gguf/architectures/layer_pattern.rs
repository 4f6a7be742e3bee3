//! The order of a model's layers, for the architectures in which llama.cpp can only repeat a pattern.

use fthost_types::Result;

use crate::gguf::description::{AttentionLayer, Description};

impl<'a> Description<'a> {
    /// Returns n, if exactly every n-th layer has full attention. Without any such layer, n is past the last layer.
    pub(super) fn full_attention_period(&self) -> Result<usize> {
        let is_full = |layer: Option<AttentionLayer>| layer.is_some_and(|layer| layer.attention.window.is_none());
        let are_full: Vec<_> = self.attention_layers().into_iter().map(is_full).collect();
        let period = are_full.iter().take_while(|is_full| !**is_full).count() + 1;
        if !(1..).zip(are_full).all(|(number, is_full)| is_full == (number % period == 0)) {
            return Err(self.unsupported("layer_types in which full attention does not come at a fixed interval"));
        }
        Ok(period)
    }

    /// Returns the first layer that has a sliding window, and that window.
    pub(super) fn first_sliding_layer(&self) -> Option<(AttentionLayer<'a>, usize)> {
        self.attention_layers().into_iter().flatten().find_map(|layer| Some((layer, layer.attention.window?)))
    }

    pub(super) fn first_full_layer(&self) -> Option<AttentionLayer<'a>> {
        self.attention_layers().into_iter().flatten().find(|layer| layer.attention.window.is_none())
    }
}
