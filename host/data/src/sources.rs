//! All the datasets that a config names. A run and a guest's trainer both open and read their rows through this module.

use std::ops::Range;

use fthost_config::{DataSettings, Interleaving, RowKind, StoppingRule};
use fthost_files::Files;
use fthost_types::{Bytes, Result, Split};
use rand_mt::Mt;

use crate::column_mapping::{ColumnMapping, RowContent, RowResult};
use crate::dataset_info::ranking_in_another_stage;
use crate::encoder::Encoder;
use crate::formats::ReadingCost;
use crate::mixing::{self, RowOrder};
use crate::selection::Hub;
use crate::source::{Reader, Source};
use crate::stats::RowStats;
use crate::{OWN_TEMPLATE_ALLOWANCE, catalog};

/// One value for the training rows, and one for the evaluation rows.
#[derive(Default)]
pub(crate) struct PerSplit<T> {
    pub train: T,
    pub eval: T,
}

impl<T> PerSplit<T> {
    pub fn try_new(new: impl Fn() -> Result<T>) -> Result<Self> {
        Ok(Self { train: new()?, eval: new()? })
    }

    pub fn get(&self, split: Split) -> &T {
        match split {
            Split::Train => &self.train,
            Split::Eval => &self.eval,
        }
    }

    pub fn get_mut(&mut self, split: Split) -> &mut T {
        match split {
            Split::Train => &mut self.train,
            Split::Eval => &mut self.eval,
        }
    }
}

/// A config's datasets, whose files have been found but not yet read.
pub struct Sources<'a> {
    pub(crate) settings: &'a DataSettings,
    train: Vec<Source>,
    eval: Vec<Source>,
    /// Whether a run only predicts the rows of `eval`, and measures no loss on them.
    only_predicts: bool,
    /// The numbers that each dataset's rows have in their split, dropped ones included. Reading fills this in.
    pub(crate) row_ranges: PerSplit<Vec<Range<u64>>>,
}

/// One row, as [`Sources::read`] hands it out.
pub(crate) struct SourceRow<'a> {
    /// This says whether `dataset` or `eval_dataset` names the row's dataset. `val_size` has not been applied yet.
    pub split: Split,
    /// The index of the row's dataset in [`Sources::mappings`].
    pub dataset: usize,
    pub json: &'a str,
    /// A dropped row has no content.
    pub content: Option<RowContent>,
}

impl<'a> Sources<'a> {
    /// Unless the run `trains`, `dataset` is opened only for the rows that `val_size` takes from it.
    pub fn open(files: &Files, settings: &'a DataSettings, hub: Hub, trains: bool) -> Result<Self> {
        let open_all = |names: &[String]| -> Result<Vec<Source>> {
            names.iter().map(|name| catalog::open(files, settings, hub, name)).collect()
        };
        let train = if trains || settings.holdout.is_some() { open_all(&settings.datasets)? } else { Vec::new() };
        let eval = open_all(&settings.eval_datasets)?;
        Ok(Self { settings, train, eval, only_predicts: false, row_ranges: PerSplit::default() })
    }

    /// Says whether the run only predicts the rows of `eval_dataset`. A chat among them then needs no reply.
    pub fn only_predicting(self, only_predicts: bool) -> Self {
        Self { only_predicts: only_predicts && self.settings.row_kind() == RowKind::Chat, ..self }
    }

    fn all(&self) -> impl Iterator<Item = &Source> {
        self.train.iter().chain(&self.eval)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.train.is_empty() && self.eval.is_empty()
    }

    pub(crate) fn has_train_datasets(&self) -> bool {
        !self.train.is_empty()
    }

    /// Whether `num_samples` draws any dataset's rows. The draw then depends on which datasets are read before it.
    pub fn draws_samples(&self) -> bool {
        self.all().any(Source::has_num_samples)
    }

    /// Returns the memory that reading the datasets takes besides [`ROW_ALLOWANCE`](crate::ROW_ALLOWANCE): for large
    /// Parquet pages and Arrow record batches, and for the model's own chat template.
    pub fn reading_cost(&self) -> ReadingCost {
        let mut cost = self.all().map(Source::reading_cost).max().unwrap_or_default();
        cost.bytes += Self::cost_without_files(self.settings).bytes;
        cost
    }

    /// Returns the part of [`reading_cost`](Self::reading_cost) that is known before the files are downloaded.
    pub fn cost_without_files(settings: &DataSettings) -> ReadingCost {
        let has_rows = !settings.datasets.is_empty() || !settings.eval_datasets.is_empty();
        let may_use_own_template = has_rows && settings.row_kind() != RowKind::Document && settings.template.is_none();
        let bytes = if may_use_own_template { OWN_TEMPLATE_ALLOWANCE } else { Bytes::ZERO };
        ReadingCost { bytes, note: None }
    }

    /// Refuses ranking datasets in a run whose stage does not read pairs.
    pub fn refuse_ranking(self) -> Result<Self> {
        if self.settings.row_kind() != RowKind::Pair
            && let Some(Source { name, .. }) = self.all().find(|source| source.mapping.rejected.is_some())
        {
            return Err(ranking_in_another_stage().at(name));
        }
        Ok(self)
    }

    /// Calls `on_row` with every row of the training datasets, and then of the evaluation datasets. After each dataset,
    /// `notify` hears what was dropped, truncated or left out. `on_row` may drop a row, as [`Source::read`] describes.
    pub(crate) fn read(
        &mut self,
        reader: Reader,
        encoder: &Encoder,
        notify: &mut impl FnMut(String),
        mut on_row: impl FnMut(SourceRow) -> RowResult<RowStats>,
    ) -> Result<()> {
        let settings = self.settings;
        // One generator draws for the `num_samples` of all the datasets, so their order matters.
        let mut rng = Mt::new(settings.seed as u32);
        let train = self.train.iter_mut().map(|source| (Split::Train, source));
        let eval = self.eval.iter_mut().map(|source| (Split::Eval, source));
        for (dataset, (split, source)) in train.chain(eval).enumerate() {
            let reader = if self.only_predicts && split == Split::Eval { Reader::Prediction } else { reader };
            let stats = source.read(settings, reader, encoder, &mut rng, |json, content| {
                on_row(SourceRow { split, dataset, json, content })
            })?;
            let ranges = self.row_ranges.get_mut(split);
            let start = ranges.last().map_or(0, |rows| rows.end);
            ranges.push(start..start + stats.rows());
            stats.report(&source.name, settings, notify)?;
        }
        Ok(())
    }

    /// Returns how a split's datasets are interleaved, if they are. LLaMA-Factory also interleaves the evaluation
    /// datasets, unless they are evaluated apart. `interleave_probs` applies to them if it has a number for each.
    pub(crate) fn interleaving(&self, split: Split) -> Option<&'a Interleaving> {
        let interleaving = self.settings.interleaving.as_ref()?;
        let datasets = self.of_split(split).len();
        let has_probability_for_each = interleaving.probabilities.as_ref().is_none_or(|each| each.len() == datasets);
        let stays_apart = split == Split::Eval && self.settings.evaluates_each_dataset;
        (datasets > 1 && has_probability_for_each && !stays_apart).then_some(interleaving)
    }

    fn of_split(&self, split: Split) -> &[Source] {
        match split {
            Split::Train => &self.train,
            Split::Eval => &self.eval,
        }
    }

    /// Returns the order of a split's rows, once they have been read. `notify` hears of rows left out or repeated.
    pub(crate) fn row_order(&self, split: Split, notify: &mut impl FnMut(String)) -> Result<RowOrder> {
        let ranges = self.row_ranges.get(split);
        let Some(interleaving) = self.interleaving(split) else {
            return Ok(RowOrder::Concatenated { rows: ranges.last().map_or(0, |rows| rows.end) });
        };
        let (order, taken) = mixing::interleave(ranges, interleaving, self.settings.seed)?;
        for ((Source { name, .. }, rows), taken) in self.of_split(split).iter().zip(ranges).zip(taken) {
            let rows = rows.end - rows.start;
            if taken < rows {
                notify(format!("{name}: mix_strategy takes only the first {taken} of its {rows} rows"));
            } else if taken > rows {
                notify(format!("{name}: mix_strategy repeats its {rows} rows to make {taken}"));
            }
        }
        if interleaving.rule == StoppingRule::AllExhausted && self.settings.holdout.is_some() {
            let found = "val_size is taken after mix_strategy has repeated rows, so a held-out row may also be trained";
            notify(format!("{found}; name separate rows with eval_dataset"));
        }
        Ok(order)
    }

    /// Returns each dataset's column mapping, as [`read`](Self::read) has decided it.
    pub(crate) fn mappings(&self) -> Vec<ColumnMapping> {
        self.all().map(|source| source.mapping.clone()).collect()
    }
}
