//! Encodes a document, as pre-training does: its text and an EOS, all of which is trained.

use fthost_types::Result;

use super::Encoder;
use crate::example::{Example, Truncation};
use crate::tokenizer::{IdSink, collect_into};

impl Encoder {
    fn document_end(&self) -> Result<u32> {
        match self.named_template().and_then(|template| template.document_end) {
            Some(name) => self.required_token(name),
            None => self.required_eos(),
        }
    }

    /// Hands a document's ids to `sink`, a piece at a time. Unless it is to be packed, it is truncated to one row.
    pub(crate) fn encode_document(&self, text: &str, sink: IdSink) -> Result<Truncation> {
        let is_packed = self.settings.packing.is_some();
        let mut budget = if is_packed { usize::MAX } else { self.settings.row_len() };
        let mut truncation = Truncation::None;
        let sink = &mut |ids: &[u32]| {
            let kept = &ids[..ids.len().min(budget)];
            budget -= kept.len();
            if kept.len() < ids.len() {
                truncation = Truncation::Reply;
            }
            sink(kept)
        };
        let end = self.document_end()?;
        let text = self.tokenizer.text_before(text, end);
        // Packing puts BOS at the start of each block, and not of each document.
        match self.document_bos() {
            Some(bos) if !is_packed => self.tokenizer.encode_after(bos, self.tokenizer.strip_bos(text), sink)?,
            _ => self.tokenizer.encode(text, sink)?,
        }
        sink(&[end])?;
        Ok(truncation)
    }

    /// Encodes a whole document in memory.
    pub(crate) fn document_example(&self, text: &str) -> Result<(Example, Truncation)> {
        let mut ids = Vec::new();
        let truncation = self.encode_document(text, &mut collect_into(&mut ids))?;
        Ok((self.label_document(&ids), truncation))
    }

    /// Returns the BOS token, if every row of documents begins with it.
    pub(crate) fn document_bos(&self) -> Option<u32> {
        if self.tokenizer.documents_begin_with_bos { self.tokenizer.bos } else { None }
    }

    /// Makes each id its own label. The pad token is masked, unless it also ends documents.
    pub(crate) fn label_document(&self, ids: &[u32]) -> Example {
        let masked_pad = self.tokenizer.pad.filter(|pad| self.document_end() != Ok(*pad));
        let labels = ids.iter().map(|&id| (Some(id) != masked_pad).then_some(id)).collect();
        Example { ids: ids.to_vec(), labels, parts: Vec::new() }
    }
}
