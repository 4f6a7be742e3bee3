//! The result of encoding a row: its token ids and labels, and a report of what encoding left out.

use fthost_types::WeightedExample;

use crate::omission::Omissions;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Example {
    pub ids: Vec<u32>,
    /// The label of each token, not shifted. A token that is not trained has none.
    pub labels: Vec<Option<u32>>,
    /// The lengths of the examples that were packed into this one. Only a token file fills this in.
    pub parts: Vec<usize>,
}

impl From<Example> for WeightedExample {
    /// Gives each trained token the weight one. The first token gets zero, because nothing predicts it.
    fn from(Example { ids, labels, .. }: Example) -> Self {
        let weight = |(position, label): (usize, &Option<u32>)| if position > 0 && label.is_some() { 1.0 } else { 0.0 };
        Self { weights: labels.iter().enumerate().map(weight).collect(), tokens: ids }
    }
}

impl Example {
    pub(crate) fn has_label(&self) -> bool {
        self.labels.iter().any(Option::is_some)
    }

    pub(crate) fn has_labels_other_than_ids(&self) -> bool {
        self.ids.iter().zip(&self.labels).any(|(id, label)| label.is_some_and(|label| label != *id))
    }

    /// Returns the first id or label that is `limit` or more.
    pub(crate) fn first_id_from(&self, limit: usize) -> Option<u32> {
        self.ids.iter().chain(self.labels.iter().flatten()).copied().find(|id| *id as usize >= limit)
    }

    /// Appends `ids`. They are their own labels if `is_trained`, and are masked otherwise.
    pub(crate) fn extend(&mut self, ids: &[u32], is_trained: bool) {
        self.ids.extend(ids);
        self.labels.extend(ids.iter().map(|id| is_trained.then_some(*id)));
    }
}

/// Two examples with the same prompt and different last replies, as DPO needs them.
pub(crate) struct PreferencePair {
    pub chosen: Example,
    pub rejected: Example,
}

/// What `cutoff_len` took away from a row, from the least harmful to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Truncation {
    #[default]
    None,
    /// The end of a reply or of a document is lost, or whole turns are.
    Reply,
    /// The end of a prompt is lost, and with it the assistant's header.
    Prompt,
}

/// How a row's tokens differ from all that the row holds.
#[derive(Default)]
pub(crate) struct EncodingReport {
    pub truncation: Truncation,
    pub omissions: Omissions,
}

impl From<Truncation> for EncodingReport {
    fn from(truncation: Truncation) -> Self {
        Self { truncation, ..Self::default() }
    }
}
