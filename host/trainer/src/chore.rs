//! Work that needs no arena: showing data, and exporting. It has one plan, made of allowances.

use fthost_config::Settings;
use fthost_data::{Datasets, Encoder, ROW_ALLOWANCE, TokenFile, Tokenizer};
use fthost_files::Files;
use fthost_model::DecoderConfig;
use fthost_protocol::{
    Bytes, Error, Event, FromWorker, Job, Lengths, Offer, Outcome, PROCESS_ALLOWANCE, PlanReport, Result, ShownRow,
    Task, ToWorker,
};

use crate::datasets::Library;
use crate::export::Export;
use crate::hub::ModelSource;
use crate::link::{Link, out_of_turn};
use crate::{Blueprint, process};

const BANDS: usize = 8;

pub struct Chore<'a> {
    pub link: &'a Link,
    pub job: &'a Job,
    pub files: &'a Files,
}

impl Chore<'_> {
    pub fn perform(&self, mut settings: Settings) -> Result<FromWorker> {
        let Self { link, job, files } = *self;
        let source = ModelSource::find(files, &settings.model, job.hub_models.as_deref(), &link.outbox)?;
        let missing = |message| Error::invalid("missing-key", message);
        if let Task::Data { rows, as_text } = job.task {
            if settings.data.datasets.is_empty() {
                return Err(missing("dataset is missing; name one from dataset_info.json, or a file"));
            }
            (settings.train.do_train, settings.data.eval_datasets) = (Some(true), Vec::new());
            let (config, library) =
                (DecoderConfig::read(&source.folder)?, Library { files, job, outbox: &link.outbox });
            let sources = library.sources(&settings)?.for_run()?;
            return self.within(
                Tokenizer::allowance(&source.folder, config.vocab_size())? + sources.extra_bytes(),
                || {
                    let encoder =
                        Encoder::new(Tokenizer::load(&source.folder, &config.model_type)?.into(), &settings.data)?;
                    let data = sources.tokenize(&encoder, config.vocab_size(), |text| link.outbox.notice(text))?;
                    self.show(&data, &encoder, rows, as_text)?;
                    lengths(&data, settings.data.cutoff_len).map(|lengths| link.outbox.event(Event::Lengths(lengths)))
                },
            );
        }

        let dir =
            settings.export.dir.clone().ok_or_else(|| missing("export_dir is missing; name a folder for the model"))?;
        settings.model.merged.extend(settings.model.adapter.take());
        let mut blueprint = Blueprint::read(files, source.folder.clone(), &settings)?;
        if blueprint.missing_weights.is_some() {
            source.fetch_weights(&link.outbox)?;
            blueprint = Blueprint::read(files, source.folder, &settings)?;
        }
        blueprint.missing_weights.clone().map_or(Ok(()), Err)?;
        // GGUF has the vocabulary again.
        let tokenizers = Bytes(blueprint.tokenizer_bytes.0 * if settings.export.gguf.is_some() { 2 } else { 1 });
        self.within(tokenizers + blueprint.model.merging_bytes(), || {
            Export { link, files, settings: &settings, blueprint: &blueprint }.write(&dir)
        })
    }

    /// Asks for so much besides the usual allowances, and then does the `work`.
    fn within(&self, more: Bytes, work: impl FnOnce() -> Result<()>) -> Result<FromWorker> {
        let bytes = Bytes::mib((PROCESS_ALLOWANCE + ROW_ALLOWANCE + more).ceil_mib());
        let offer = Offer { bytes, host_bytes: Bytes::ZERO, disk_bytes: Bytes::ZERO, cost: 1.0 };
        self.link.outbox.send(&FromWorker::Offers(vec![offer], Bytes::MAX));
        let ToWorker::Decision { offer, room, device } = self.link.receive()? else { return Err(out_of_turn()) };
        if offer.is_none() {
            let plan = PlanReport {
                device,
                planned_bytes: bytes,
                leanest_bytes: bytes,
                available_bytes: room.device,
                ..PlanReport::default()
            };
            return Ok(FromWorker::Planned(plan));
        }
        process::start_threads(1)?;
        self.link.outbox.send(&FromWorker::Committed);
        work().map(|()| FromWorker::Finished(Outcome::default()))
    }

    fn show(&self, data: &Datasets, encoder: &Encoder, count: u64, as_text: bool) -> Result<()> {
        for row in data.in_file_order().take(count.try_into().unwrap_or(usize::MAX)) {
            let example = data.train.read(row?)?;
            let shown = if as_text {
                let (mut stretches, mut done) = (Vec::new(), 0);
                for run in example.labels.chunk_by(|a, b| a.is_some() == b.is_some()) {
                    let text =
                        encoder.tokenizer().decode_after(&example.ids[..done], &example.ids[done..][..run.len()])?;
                    stretches.push((text, run[0].is_some()));
                    done += run.len();
                }
                ShownRow::Text { tokens: done, stretches }
            } else {
                let labels = example.labels.iter().map(|label| label.map_or(-100, i64::from)).collect();
                ShownRow::Ids { input_ids: example.ids, labels }
            };
            self.link.outbox.event(Event::Row(shown));
        }
        Ok(())
    }
}

fn lengths(Datasets { train, eval, .. }: &Datasets, cutoff_len: usize) -> Result<Lengths> {
    let each = |file: &TokenFile, index| file.row(index).map(|row| row.tokens);
    let longest = (0..train.rows()).try_fold(1, |most, index| each(train, index).map(|len| len.max(most)))?;
    let width = longest.div_ceil(BANDS);
    let mut bands: Vec<_> = (1..=longest.div_ceil(width)).map(|band| ((band * width).min(cutoff_len), 0)).collect();
    (0..train.rows())
        .try_for_each(|index| each(train, index).map(|len| bands[len.saturating_sub(1) / width].1 += 1))?;
    Ok(Lengths {
        rows: train.rows(),
        tokens: train.totals.tokens,
        trained: train.totals.trained,
        held_out: eval.rows(),
        bands,
    })
}
