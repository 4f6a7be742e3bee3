//! Finds and writes the blocks that models mark with a pair of tags, such as `<think>` and `</think>`.

/// The two tags, each with the newlines that a template writes beside it.
#[derive(Clone, Copy, PartialEq)]
pub struct TagPair {
    pub open: &'static str,
    pub close: &'static str,
}

pub struct TaggedBlock<'a> {
    pub with_tags: &'a str,
    pub inner: &'a str,
}

impl TagPair {
    /// Returns the first block in `text` that is both opened and closed.
    pub fn find_in(self, text: &str) -> Option<TaggedBlock<'_>> {
        let from_open = &text[text.find(self.open)?..];
        let after_open = &from_open[self.open.len()..];
        let inner_len = after_open.find(self.close)?;
        Some(TaggedBlock {
            with_tags: &from_open[..self.open.len() + inner_len + self.close.len()],
            inner: &after_open[..inner_len],
        })
    }

    /// Whether `text` has either tag, with or without its newlines.
    pub fn any_in(self, text: &str) -> bool {
        text.contains(self.open.trim()) || text.contains(self.close.trim())
    }

    pub fn wrap(self, inner: &str) -> String {
        [self.open, inner, self.close].concat()
    }
}
