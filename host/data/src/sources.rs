//! All the datasets that a config names. A run and a guest's trainer both open and read their rows through this module.

use fthost_config::{DataSettings, RowKind};
use fthost_files::Files;
use fthost_types::{Bytes, Error, Result, Split};
use rand_mt::Mt;

use crate::column_mapping::{ColumnMapping, RowContent};
use crate::encoder::Encoder;
use crate::formats::ReadingCost;
use crate::selection::Hub;
use crate::source::Source;
use crate::stats::RowStats;
use crate::{OWN_TEMPLATE_ALLOWANCE, catalog};

/// A config's datasets, whose files have been found but not yet read.
pub struct Sources<'a> {
    pub(crate) settings: &'a DataSettings,
    train: Vec<Source>,
    eval: Vec<Source>,
}

/// One row, as [`Sources::read`] hands it out.
pub(crate) struct SourceRow<'a> {
    /// This says whether `dataset` or `eval_dataset` names the row's dataset. `val_size` has not been applied yet.
    pub split: Split,
    /// The index of the row's dataset in [`Sources::into_mappings`].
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
        Ok(Self { settings, train, eval })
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
        let may_use_own_template = has_rows && settings.row_kind() == RowKind::Chat && settings.template.is_none();
        let bytes = if may_use_own_template { OWN_TEMPLATE_ALLOWANCE } else { Bytes::ZERO };
        ReadingCost { bytes, note: None }
    }

    /// Refuses ranking datasets, whose preference pairs only a guest's trainer can use.
    pub fn refuse_ranking(self) -> Result<Self> {
        if let Some(Source { name, .. }) = self.all().find(|source| source.mapping.rejected.is_some()) {
            let remedy = "read it with a trainer's `examples`, as examples/dpo does";
            let message = format!("{name}: is a ranking dataset, which a run does not train on; {remedy}");
            return Err(Error::unsupported(message));
        }
        Ok(self)
    }

    /// Calls `on_row` with every row of the training datasets, and then of the evaluation datasets. After each dataset,
    /// `notify` hears what was dropped, truncated or left out.
    pub(crate) fn read(
        &mut self,
        encoder: &Encoder,
        notify: &mut impl FnMut(String),
        mut on_row: impl FnMut(SourceRow) -> Result<RowStats>,
    ) -> Result<()> {
        let settings = self.settings;
        // One generator draws for the `num_samples` of all the datasets, so their order matters.
        let mut rng = Mt::new(settings.seed as u32);
        let train = self.train.iter_mut().map(|source| (Split::Train, source));
        let eval = self.eval.iter_mut().map(|source| (Split::Eval, source));
        for (dataset, (split, source)) in train.chain(eval).enumerate() {
            let stats = source.read(settings, encoder, &mut rng, |json, content| {
                on_row(SourceRow { split, dataset, json, content })
            })?;
            stats.report(&source.name, settings.cutoff_len, notify)?;
        }
        Ok(())
    }

    /// Returns each dataset's column mapping, as [`read`](Self::read) has decided it.
    pub(crate) fn into_mappings(self) -> Vec<ColumnMapping> {
        self.train.into_iter().chain(self.eval).map(|source| source.mapping).collect()
    }
}
