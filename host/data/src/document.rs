//! Stage `pt`: a document is its text and an EOS, and all of it is trained.

use fthost_types::Result;

use crate::example::Truncation;
use crate::tokenizer::{IdSink, collect};
use crate::{Encoder, Example};

impl Encoder {
    fn document_end(&self) -> Result<u32> {
        self.named_template()
            .and_then(|template| template.document_end)
            .map_or_else(|| self.eos(), |name| self.token(name))
    }

    /// Hands a document's ids to `sink`, a piece at a time. Unless it is to be packed, it is cut to one row.
    pub(crate) fn encode_document(&self, text: &str, sink: IdSink) -> Result<Truncation> {
        let mut budget = self.settings.packing.map_or(self.settings.row_len(), |_| usize::MAX);
        let mut truncation = Truncation::None;
        let sink = &mut |ids: &[u32]| {
            let kept = &ids[..ids.len().min(budget)];
            budget -= kept.len();
            truncation = if kept.len() < ids.len() { Truncation::Reply } else { truncation };
            sink(kept)
        };
        match self.document_bos().filter(|_| self.settings.packing.is_none()) {
            Some(bos) => self.tokenizer.encode_after(bos, self.tokenizer.strip_bos(text), sink)?,
            None => self.tokenizer.encode(text, sink)?,
        }
        sink(&[self.document_end()?])?;
        Ok(truncation)
    }

    pub(crate) fn document_example(&self, text: &str) -> Result<(Example, Truncation)> {
        let mut all = Vec::new();
        let truncation = self.encode_document(text, &mut collect(&mut all))?;
        Ok((self.label_document(&all), truncation))
    }

    /// What every row begins with, if anything.
    pub(crate) fn document_bos(&self) -> Option<u32> {
        self.tokenizer.bos.filter(|_| self.tokenizer.documents_begin_with_bos)
    }

    /// The pad token is not trained, unless it also ends documents.
    pub(crate) fn label_document(&self, ids: &[u32]) -> Example {
        let pad = self.tokenizer.pad.filter(|pad| self.document_end() != Ok(*pad));
        let labels = ids.iter().map(|id| Some(*id).filter(|id| Some(*id) != pad)).collect();
        Example { ids: ids.to_vec(), labels, parts: Vec::new() }
    }
}
