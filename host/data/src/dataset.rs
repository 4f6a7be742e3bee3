use std::ops::Range;

use fthost_config::{DataSettings, RowKind};
use fthost_files::Files;
use fthost_types::{Bytes, Error, Result};
use rand_mt::Mt;

use crate::example::Losses;
use crate::shape::Content;
use crate::source::Source;
use crate::store::TokenWriter;
use crate::table::Table;
use crate::{
    Encoder, Example, Hub, OWN_TEMPLATE_ALLOWANCE, ReadingCost, Row, TokenFile, bad_dataset, catalog, holdout, packing,
};

/// A config's datasets, found but not yet read.
pub struct Sources<'a> {
    pub(crate) settings: &'a DataSettings,
    pub(crate) train: Vec<Source>,
    pub(crate) eval: Vec<Source>,
}

/// The rows as they are trained and evaluated. Either may have none, if the config names none.
pub struct Datasets {
    pub train: TokenFile,
    pub eval: TokenFile,
    /// Where `val_size` has shuffled rows that are not packed: for each as it was read, one more than its place in `train`.
    places: Option<Table<1>>,
}

impl Datasets {
    /// The rows of `train`.
    pub fn in_file_order(&self) -> impl Iterator<Item = Result<Row>> {
        let place = |index| {
            self.places.as_ref().map_or(Ok(Some(index)), |places| places.get(index).map(|[place]| place.checked_sub(1)))
        };
        let indices = 0..self.places.as_ref().map_or(self.train.rows(), Table::len);
        indices.filter_map(move |index| place(index).transpose()).map(|index| self.train.row(index?))
    }
}

struct Reader<'a, N> {
    settings: &'a DataSettings,
    encoder: &'a Encoder,
    vocab_size: usize,
    /// For `num_samples`.
    random: Mt,
    notify: N,
}

impl<'a> Sources<'a> {
    /// Unless the run `trains`, `dataset` is opened only for the rows that `val_size` takes from it.
    pub fn open(files: &Files, settings: &'a DataSettings, hub: Hub, trains: bool) -> Result<Self> {
        let open = |names: &[String]| {
            names.iter().map(|name| catalog::open(files, settings, hub, name)).collect::<Result<_>>()
        };
        let train = open(if trains || settings.holdout.is_some() { &settings.datasets } else { &[] })?;
        Ok(Self { settings, train, eval: open(&settings.eval_datasets)? })
    }

    /// The memory that reading them takes besides the usual allowance: for large pages and record batches, and for the
    /// model's own template.
    pub fn reading_cost(&self) -> ReadingCost {
        let mut cost = self.train.iter().chain(&self.eval).map(Source::reading_cost).max().unwrap_or_default();
        cost.bytes += Self::cost_without_files(self.settings).bytes;
        cost
    }

    /// The part of [`reading_cost`](Self::reading_cost) that is known when the files are not there yet.
    pub fn cost_without_files(settings: &DataSettings) -> ReadingCost {
        let has_rows = !settings.datasets.is_empty() || !settings.eval_datasets.is_empty();
        let may_use_own_template = has_rows && settings.row_kind() == RowKind::Chat && settings.template.is_none();
        ReadingCost { bytes: if may_use_own_template { OWN_TEMPLATE_ALLOWANCE } else { Bytes::ZERO }, note: None }
    }

    /// Refuses those that only a trainer reads.
    pub fn for_run(self) -> Result<Self> {
        match self.train.iter().chain(&self.eval).find(|source| source.shape.rejected.is_some()) {
            Some(Source { name, .. }) => {
                let remedy = "read it with a trainer's `examples`, as examples/dpo does";
                Err(Error::unsupported(format!(
                    "{name}: is a ranking dataset, which a run does not train on; {remedy}"
                )))
            }
            None => Ok(self),
        }
    }

    /// Tokenizes every row, holds some out, and packs them. It says through `notify` what was dropped or cut.
    pub fn tokenize(
        mut self,
        encoder: &Encoder,
        vocab_size: usize,
        mut notify: impl FnMut(String),
    ) -> Result<Datasets> {
        encoder.take_notices().into_iter().for_each(&mut notify);
        let settings = self.settings;
        let random = Mt::new(self.settings.seed as u32);
        let reader = &mut Reader { settings, encoder, vocab_size, random, notify };
        let mut train = reader.read(&mut self.train)?;
        let mut eval = reader.read(&mut self.eval)?;
        let mut places = None;
        if let Some(holdout) = settings.holdout {
            let [kept, held] = holdout::split(&train.index, holdout, settings.seed)?;
            if settings.packing.is_none() {
                let (origins, _) = holdout::order(train.rows(), holdout, settings.seed)?;
                let table = places.insert(Table::zeroed(train.rows())?);
                let mut count = 0;
                for index in kept.clone().filter(|index| train.row(*index).is_ok_and(|row| row.tokens > 0)) {
                    count += 1;
                    table.set(origins.get(index)?[0], [count])?;
                }
            }
            (train, eval) = (reader.arrange(&train, kept)?, reader.arrange(&train, held)?);
        } else if settings.packing.is_some() {
            train = reader.arrange(&train, 0..train.rows())?;
            eval = reader.arrange(&eval, 0..eval.rows())?;
        }
        for (found, wanted, purpose) in
            [(&train, !self.train.is_empty(), "train on"), (&eval, settings.has_eval_rows(), "evaluate")]
        {
            if wanted && found.totals.trained == 0 {
                let remedy = match settings.row_kind() {
                    RowKind::Document if found.rows() == 0 => {
                        "the documents do not fill one block; lower cutoff_len, or set `packing: false`"
                    }
                    RowKind::Document => "check the documents",
                    RowKind::Chat => "check the replies, and raise cutoff_len",
                };
                return Err(bad_dataset(format!("no row has a token to {purpose}; {remedy}")));
            }
        }
        Ok(Datasets { train, eval, places })
    }
}

impl<N: FnMut(String)> Reader<'_, N> {
    fn read(&mut self, sources: &mut [Source]) -> Result<TokenFile> {
        let mut writer = TokenWriter::new()?;
        let settings = self.settings;
        for source in sources {
            let mut untrained = 0;
            let mut random = self.random.clone();
            let mut tally = source.read(settings, self.encoder, &mut random, |_, content| {
                let is_kept = content.is_some();
                let trained_before = writer.totals.trained;
                let losses =
                    content.map_or_else(|| Ok(Losses::default()), |content| self.encode(content, &mut writer))?;
                untrained += u64::from(is_kept && writer.totals.trained == trained_before);
                // A dropped row keeps its place until rows have been held out and packed, as in LLaMA-Factory.
                if is_kept || settings.holdout.is_some() || settings.packing.is_some() {
                    writer.end_row()?;
                }
                Ok(losses)
            })?;
            tally.untrained = untrained;
            self.random = random;
            tally.report(&source.name, settings.cutoff_len, &mut self.notify)?;
        }
        writer.finish()
    }

    fn encode(&self, content: Content, writer: &mut TokenWriter) -> Result<Losses> {
        let mut write = |example: &Example| {
            let past =
                example.ids.iter().chain(example.labels.iter().flatten()).find(|id| **id as usize >= self.vocab_size);
            if let Some(id) = past {
                let size = self.vocab_size;
                let cause = "its tokenizer does not match its weights";
                return Err(bad_dataset(format!("has the token {id}, past the model's {size}: {cause}")));
            }
            writer.extend(example, false)
        };
        match content {
            Content::Chat(chat, _) => {
                self.encoder.encode(chat).and_then(|(example, losses)| write(&example).map(|()| losses))
            }
            Content::Document(text) => self
                .encoder
                .encode_document(&text, &mut |ids| write(&self.encoder.trained_whole(ids)))
                .map(Losses::from),
        }
    }

    /// Copies `rows` without those that were dropped, and packs them if the config says so.
    fn arrange(&mut self, all: &TokenFile, rows: Range<u64>) -> Result<TokenFile> {
        let mut writer = TokenWriter::new()?;
        let mut left_over = 0;
        for batch in packing::batches(rows, self.settings.packing) {
            let mut batch = batch.map(|index| all.row(index)).collect::<Result<Vec<_>>>()?;
            batch.retain(|row| row.tokens > 0);
            match (self.settings.packing, self.settings.row_kind()) {
                (None, _) => batch.into_iter().try_for_each(|row| writer.push(&all.read(row)?))?,
                (Some(_), RowKind::Chat) => packing::write_packs(all, &batch, self.settings.row_len(), &mut writer)?,
                (Some(_), RowKind::Document) => {
                    left_over += packing::write_blocks(all, &batch, self.encoder, &mut writer)?
                }
            }
        }
        if left_over > 0 && writer.totals.rows > 0 {
            let rows = writer.totals.rows;
            let len = self.settings.row_len();
            (self.notify)(format!(
                "packing made {rows} blocks of {len} tokens, and left out {left_over} that filled none"
            ));
        }
        writer.finish()
    }
}
