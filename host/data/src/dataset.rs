use std::ops::{ControlFlow, Range};

use fthost_config::{DataSettings, Stage};
use fthost_files::{Files, InputFile};
use fthost_protocol::{Error, Result};

use crate::alpaca::{Columns, Record};
use crate::example::Cut;
use crate::store::TokenWriter;
use crate::{Encoder, Example, TokenFile, bad_dataset, catalog, holdout, packing, rows};

/// A config's datasets, found and open but not yet read.
pub struct Sources<'a> {
    settings: &'a DataSettings,
    train: Vec<(InputFile, Columns)>,
    eval: Vec<(InputFile, Columns)>,
}

/// The rows as they are trained and evaluated. Either may have none, if the config names none.
pub struct Datasets {
    pub train: TokenFile,
    pub eval: TokenFile,
}

/// What became of one file's rows.
#[derive(Default)]
pub(crate) struct Tally {
    kept: u64,
    dropped: u64,
    first_dropped: Option<String>,
    untrained: u64,
    cut: u64,
    cut_in_prompt: u64,
    overlooked: Option<String>,
}

struct Reader<'a, N> {
    settings: &'a DataSettings,
    encoder: &'a Encoder,
    vocab_size: usize,
    notify: N,
}

impl<'a> Sources<'a> {
    /// Unless the run `trains`, `dataset` is opened only for the rows that `val_size` takes from it.
    pub fn open(files: &Files, settings: &'a DataSettings, trains: bool) -> Result<Self> {
        let open =
            |names: &[String]| names.iter().map(|name| catalog::open(files, settings, name)).collect::<Result<_>>();
        let train = open(if trains || settings.holdout.is_some() { &settings.datasets } else { &[] })?;
        let sources = Self { settings, train, eval: open(&settings.eval_datasets)? };
        match sources.train.iter().chain(&sources.eval).find(|(_, columns)| columns.rejected.is_some()) {
            Some((input, _)) => {
                let remedy = "read it with a trainer's `examples`, as examples/dpo does";
                Err(Error::unsupported(format!(
                    "{}: is a ranking dataset, which a run does not train on; {remedy}",
                    input.name
                )))
            }
            None => Ok(sources),
        }
    }

    /// Tokenizes every row, holds some out, and packs them. It says through `notify` what was dropped or cut.
    pub fn tokenize(self, encoder: &Encoder, vocab_size: usize, notify: impl FnMut(String)) -> Result<Datasets> {
        let (settings, reader) = (self.settings, &mut Reader { settings: self.settings, encoder, vocab_size, notify });
        let (mut train, mut eval) = (reader.read(&self.train)?, reader.read(&self.eval)?);
        if let Some(holdout) = settings.holdout {
            let [kept, held] = holdout::split(&train.index, holdout, settings.seed)?;
            (train, eval) = (reader.arrange(&train, kept)?, reader.arrange(&train, held)?);
        } else if settings.packing.is_some() {
            (train, eval) = (reader.arrange(&train, 0..train.rows())?, reader.arrange(&eval, 0..eval.rows())?);
        }
        for (found, wanted, purpose) in
            [(&train, !self.train.is_empty(), "train on"), (&eval, settings.has_eval_rows(), "evaluate")]
        {
            if wanted && found.totals.trained == 0 {
                let remedy = match settings.stage {
                    Stage::Pt if found.rows() == 0 => {
                        "the documents do not fill one block; lower cutoff_len, or set `packing: false`"
                    }
                    Stage::Pt => "check the documents",
                    Stage::Sft => "check the replies, and raise cutoff_len",
                };
                return Err(bad_dataset(format!("no row has a token to {purpose}; {remedy}")));
            }
        }
        Ok(Datasets { train, eval })
    }
}

impl<N: FnMut(String)> Reader<'_, N> {
    fn read(&mut self, files: &[(InputFile, Columns)]) -> Result<TokenFile> {
        let (mut writer, settings) = (TokenWriter::new()?, self.settings);
        for (input, columns) in files {
            let mut tally = Tally::default();
            rows::for_each(input, |number, text| {
                let record = Record::parse(text)?;
                let trained_before = writer.totals.trained;
                let kept = tally.count(number, &record, columns, self.encode(&record, columns, &mut writer)?);
                tally.untrained += u64::from(kept && writer.totals.trained == trained_before);
                // A dropped row keeps its place until rows have been held out and packed, as in LLaMA-Factory.
                if kept || settings.holdout.is_some() || settings.packing.is_some() {
                    writer.end_row()?;
                }
                Ok(if settings.max_samples == Some(number) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            })?;
            tally.report(&input.name, settings.cutoff_len, &mut self.notify)?;
        }
        writer.finish()
    }

    /// Writes the record's tokens, or says why it has none.
    fn encode(&self, record: &Record, columns: &Columns, writer: &mut TokenWriter) -> Result<Result<Cut, String>> {
        let mut write = |example: &Example| {
            let past =
                example.ids.iter().chain(example.labels.iter().flatten()).find(|id| **id as usize >= self.vocab_size);
            if let Some(id) = past {
                let (size, cause) = (self.vocab_size, "its tokenizer does not match its weights");
                return Err(bad_dataset(format!("has the token {id}, past the model's {size}: {cause}")));
            }
            writer.extend(example, false)
        };
        if self.settings.stage == Stage::Sft {
            return match record.conversation(columns)? {
                Ok(conversation) => {
                    self.encoder.encode(&conversation).and_then(|(example, cut)| write(&example).map(|()| Ok(cut)))
                }
                Err(why) => Ok(Err(why)),
            };
        }
        let text = match record.document(columns)? {
            Ok(text) => text,
            Err(why) => return Ok(Err(why)),
        };
        self.encoder.encode_document(&text, &mut |ids| write(&self.encoder.trained_whole(ids))).map(Ok)
    }

    /// Copies `rows` without those that were dropped, and packs them if the config says so.
    fn arrange(&mut self, all: &TokenFile, rows: Range<u64>) -> Result<TokenFile> {
        let (mut writer, mut left_over) = (TokenWriter::new()?, 0);
        for batch in packing::batches(rows, self.settings.packing) {
            let mut batch = batch.map(|index| all.row(index)).collect::<Result<Vec<_>>>()?;
            batch.retain(|row| row.tokens > 0);
            match (self.settings.packing, self.settings.stage) {
                (None, _) => batch.into_iter().try_for_each(|row| writer.push(&all.read(row)?))?,
                (Some(_), Stage::Sft) => packing::write_packs(all, &batch, self.settings.row_len(), &mut writer)?,
                (Some(_), Stage::Pt) => left_over += packing::write_blocks(all, &batch, self.encoder, &mut writer)?,
            }
        }
        if left_over > 0 && writer.totals.rows > 0 {
            let (rows, len) = (writer.totals.rows, self.settings.row_len());
            (self.notify)(format!(
                "packing made {rows} blocks of {len} tokens, and left out {left_over} that filled none"
            ));
        }
        writer.finish()
    }
}

impl Tally {
    /// Returns whether the row is kept.
    pub fn count(&mut self, number: u64, record: &Record, columns: &Columns, outcome: Result<Cut, String>) -> bool {
        self.overlooked = self.overlooked.take().or_else(|| record.overlooked(columns).map(String::from));
        match &outcome {
            Ok(cut) => {
                self.kept += 1;
                self.cut += u64::from(*cut != Cut::Nothing);
                self.cut_in_prompt += u64::from(*cut == Cut::Prompt);
            }
            Err(why) => {
                self.dropped += 1;
                self.first_dropped.get_or_insert_with(|| format!("row {number}: {why}"));
            }
        }
        outcome.is_ok()
    }

    pub fn report(self, file: &str, cutoff_len: usize, notify: &mut impl FnMut(String)) -> Result<()> {
        let Self { kept, dropped, cut, cut_in_prompt, .. } = self;
        match self.first_dropped {
            None if kept == 0 => return Err(bad_dataset(format!("{file}: has no rows"))),
            Some(first) if kept == 0 => {
                let remedy = "name the right columns in dataset_info.json";
                return Err(bad_dataset(format!("{file}: all {dropped} rows were dropped; {first}; {remedy}")));
            }
            Some(first) => {
                notify(format!("{file}: dropped {dropped} of {} rows; the first is {first}", kept + dropped))
            }
            None => {}
        }
        if cut > 0 {
            let prompts =
                if cut_in_prompt > 0 { format!("; {cut_in_prompt} lost the end of a prompt") } else { String::new() };
            notify(format!("{file}: cutoff_len {cutoff_len} cut {cut} of {kept} rows{prompts}"));
        }
        if self.untrained > 0 {
            notify(format!("{file}: {} of {kept} rows have no token to train on", self.untrained));
        }
        if let Some(column) = self.overlooked {
            notify(format!(
                "{file}: the column {column:?} is not read; dataset_info.json and the stage decide which columns are"
            ));
        }
        Ok(())
    }
}
