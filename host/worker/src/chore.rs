//! Work that needs no arena: showing data, and exporting. It has one plan, made of allowances.

use fthost_config::Settings;
use fthost_data::{Encoder, ROW_ALLOWANCE, Tokenizer};
use fthost_files::Files;
use fthost_model::ModelSpec;
use fthost_protocol::{Event, FromWorker, Job, Outcome, Task, ToWorker};
use fthost_types::{Bytes, Error, Offer, PROCESS_ALLOWANCE, PlanReport, Reason, Result};

use crate::adapter_origin::AdapterOrigin;
use crate::datasets::DatasetResolver;
use crate::export::Export;
use crate::link::{Link, out_of_turn};
use crate::{ModelFiles, preview, process};
use fthost_hub::ModelSource;

pub struct OneShotTask<'a> {
    pub link: &'a Link,
    pub job: &'a Job,
    pub files: &'a Files,
}

impl OneShotTask<'_> {
    pub fn perform(&self, settings: Settings) -> Result<FromWorker> {
        let source = ModelSource::find(self.files, &settings.model, self.job.hub_models.as_deref(), &self.link.outbox)?;
        match self.job.task {
            Task::Data { rows, as_text } => self.show_data(source, settings, rows, as_text),
            _ => self.export(source, settings),
        }
    }

    fn show_data(&self, source: ModelSource, mut settings: Settings, rows: u64, as_text: bool) -> Result<FromWorker> {
        let Self { link: Link { outbox, .. }, job, files } = *self;
        if settings.data.datasets.is_empty() {
            return Err(Error::invalid(
                Reason::MissingKey,
                "dataset is missing; name one from dataset_info.json, or a file",
            ));
        }
        settings.train.do_train = Some(true);
        settings.data.eval_datasets = Vec::new();
        let config = ModelSpec::read(&source.folder)?;
        outbox.notices(config.context_warning(settings.data.cutoff_len));
        let library = DatasetResolver { files, job, outbox };
        let sources = library.sources(&settings)?.for_run()?;
        // The rows can be shown before an adapter that the config names has been trained.
        let origin = match AdapterOrigin::of_job(|path| library.adapter(path), &source.folder, &settings) {
            Err(error) if error.is_not_found() => AdapterOrigin::without_adapter(&source.folder),
            origin => origin?,
        };
        let reading = sources.reading_cost();
        let tokenizer_bytes = Tokenizer::allowance(&origin.tokenizer_folder, config.vocab_size())?;
        self.within(tokenizer_bytes + reading.bytes, reading.note, || {
            let tokenizer = Tokenizer::load(&origin.tokenizer_folder, &config.model_type)?;
            let encoder = Encoder::new(tokenizer.into(), &origin.data_settings(&settings.data, None, outbox))?;
            let data = sources.tokenize(&encoder, config.vocab_size(), |text| outbox.notice(text))?;
            preview::rows(outbox, &data, &encoder, rows, as_text)?;
            preview::lengths(&data, settings.data.cutoff_len).map(|lengths| outbox.event(Event::Lengths(lengths)))
        })
    }

    fn export(&self, source: ModelSource, mut settings: Settings) -> Result<FromWorker> {
        let Self { link, job, files } = *self;
        let missing = || Error::invalid(Reason::MissingKey, "export_dir is missing; name a folder for the model");
        let dir = settings.export.dir.clone().ok_or_else(missing)?;
        settings.model.merged.extend(settings.model.adapter.take());
        // An export trains nothing, even if it is given the config that trained.
        settings.train.do_train = Some(false);
        settings.evaluation.asked = true;
        let library = DatasetResolver { files, job, outbox: &link.outbox };
        let read = || ModelFiles::read(|path| library.adapter(path), source.folder.clone(), &settings);
        let mut blueprint = read()?;
        if source.is_on_hub() {
            source.fetch_weights(&link.outbox)?;
            blueprint = read()?;
        }
        blueprint.missing_weights.clone().map_or(Ok(()), Err)?;
        // GGUF has the vocabulary again.
        let tokenizers = Bytes(blueprint.tokenizer_bytes.0 * if settings.export.gguf.is_some() { 2 } else { 1 });
        self.within(tokenizers + blueprint.model.merging_bytes(), None, || {
            Export { link, files, settings: &settings, blueprint: &blueprint }.write(&dir)
        })
    }

    /// Asks for so much besides the usual allowances, and then does the `work`.
    fn within(
        &self,
        more: Bytes,
        dataset_note: Option<String>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<FromWorker> {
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
                dataset_note,
                ..PlanReport::default()
            };
            return Ok(FromWorker::Planned(plan));
        }
        process::start_threads(1)?;
        self.link.outbox.send(&FromWorker::Committed);
        work().map(|()| FromWorker::Finished(Outcome::default()))
    }
}
