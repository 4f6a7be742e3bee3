//! Tasks that need no device: previewing data, and exporting a model. Each offers one plan: a sum of allowances.

mod export;
mod preview;

use fthost_config::{DEFAULT_CUTOFF_LEN, Settings};
use fthost_data::{Encoder, ROW_ALLOWANCE, ReadingCost, Tokenizer};
use fthost_hub::ModelSource;
use fthost_model::ModelSpec;
use fthost_protocol::{Event, FromWorker, Outcome, Task, ToWorker};
use fthost_types::{Bytes, Error, Offer, PROCESS_ALLOWANCE, PlanReport, Reason, Result};

use self::export::{Export, GgufNeeds};
use crate::context::JobContext;
use crate::link::unexpected_message;
use crate::model_files::{AdapterOrigin, ModelFiles, apply_rope_scaling};
use crate::process;

/// Does the task, and returns the last message for the broker.
pub fn perform(worker: &JobContext, settings: Settings) -> Result<FromWorker> {
    let JobContext { job, files, .. } = worker;
    let source = ModelSource::find(files, &settings.model, job.hub_models.as_deref(), worker.outbox())?;
    match job.task {
        Task::Data { rows, as_text } => preview_data(worker, &source, settings, rows, as_text),
        _ => export(worker, &source, settings),
    }
}

fn preview_data(
    worker: &JobContext,
    source: &ModelSource,
    mut settings: Settings,
    rows: u64,
    as_text: bool,
) -> Result<FromWorker> {
    let outbox = worker.outbox();
    if settings.data.datasets.is_empty() {
        let message = "dataset is missing; name one from dataset_info.json, or a file";
        return Err(Error::invalid(Reason::MissingKey, message));
    }
    // The preview shows the training rows, whatever else the config does.
    settings.train.do_train = Some(true);
    settings.data.eval_datasets = Vec::new();
    let mut spec = ModelSpec::read(&source.folder)?;
    outbox.notices(apply_rope_scaling(&mut spec, &settings, None)?);
    outbox.notices(spec.context_warning(settings.data.cutoff_len));
    let resolver = worker.resolver();
    let sources = resolver.sources(&settings)?.refuse_ranking()?;
    // The rows can be shown before an adapter that the config names has been trained.
    let origin = match AdapterOrigin::of_job(&resolver, &source.folder, &settings) {
        Err(error) if error.is_not_found() => AdapterOrigin::without_adapter(&source.folder, &settings)?,
        origin => origin?,
    };
    outbox.notices(origin.vocabulary.notices.clone());
    let ReadingCost { bytes: reading_bytes, note } = sources.reading_cost();
    let tokenizer_bytes = Tokenizer::allowance(&origin.tokenizer_folder, spec.vocab_size())?;
    with_memory(worker, tokenizer_bytes + reading_bytes, 1, note, || {
        let tokenizer = origin.load_tokenizer(&spec.model_type)?;
        let encoder = Encoder::new(tokenizer.into(), &origin.data_settings(&settings.data, None, outbox))?;
        let data = sources.tokenize(&encoder, origin.vocabulary.vocab_size(&spec), |text| outbox.notice(text))?;
        preview::send_rows(outbox, &data, &encoder, rows, as_text)?;
        outbox.event(Event::LengthHistogram(preview::length_histogram(&data, settings.data.cutoff_len)?));
        Ok(())
    })
}

fn export(worker: &JobContext, source: &ModelSource, mut settings: Settings) -> Result<FromWorker> {
    let Some(dir) = settings.export.dir.clone() else {
        return Err(Error::invalid(Reason::MissingKey, "export_dir is missing; name a folder for the model"));
    };
    // An export merges every adapter and trains nothing, even if it is given the config that trained.
    settings.model.merged.extend(settings.model.adapter.take());
    settings.train.do_train = Some(false);
    settings.evaluation.asked = true;
    // LLaMA-Factory's export takes the default `cutoff_len` to mean that there is none.
    if settings.data.cutoff_len == DEFAULT_CUTOFF_LEN {
        settings.model.forget_rope_target_len();
    }
    let read = || ModelFiles::read(&worker.resolver(), source.folder.clone(), &settings);
    // The first read finds faults in the configs before any weights are downloaded.
    let mut model_files = read()?;
    let gguf_needs = |model_files: &ModelFiles| {
        settings.export.gguf.map(|dtype| GgufNeeds::of(model_files, dtype, worker.job.threads)).transpose()
    };
    gguf_needs(&model_files)?;
    if source.is_on_hub() {
        source.fetch_processor(worker.outbox())?;
        source.fetch_weights(worker.outbox())?;
        // Two tables of a large model's tensors would not fit in memory together.
        drop(model_files);
        model_files = read()?;
    }
    model_files.require_weights()?;

    let mut needed = model_files.tokenizer_bytes + model_files.base.merging_bytes() + model_files.base.reading_bytes();
    let mut threads = 1;
    if let Some(gguf) = gguf_needs(&model_files)? {
        needed += gguf.bytes;
        threads = gguf.threads;
    }
    let export =
        Export { outbox: worker.outbox(), files: &worker.files, settings: &settings, model_files: &model_files };
    with_memory(worker, needed, threads, None, || export.write(&dir))
}

/// Asks the broker for the usual allowances and `extra_bytes` more, and does the `work` if that is granted.
fn with_memory(
    worker: &JobContext,
    extra_bytes: Bytes,
    threads: usize,
    dataset_note: Option<String>,
    work: impl FnOnce() -> Result<()>,
) -> Result<FromWorker> {
    let bytes = Bytes::mib((PROCESS_ALLOWANCE + ROW_ALLOWANCE + extra_bytes).ceil_mib());
    let offer = Offer { bytes, host_bytes: Bytes::ZERO, disk_bytes: Bytes::ZERO, cost: 1.0 };
    worker.outbox().send(&FromWorker::Offers(vec![offer], Bytes::MAX));
    let ToWorker::Decision { offer: granted, available, device } = worker.link.receive()? else {
        return Err(unexpected_message());
    };
    if granted.is_none() {
        return Ok(FromWorker::Planned(PlanReport {
            device,
            planned_bytes: bytes,
            leanest_bytes: bytes,
            available_bytes: available.device,
            dataset_note,
            ..PlanReport::default()
        }));
    }
    process::start_threads(threads)?;
    worker.outbox().send(&FromWorker::Committed);
    work()?;
    Ok(FromWorker::Finished(Outcome::default()))
}
