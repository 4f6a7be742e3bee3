//! A run, as `run-exp` and `fthost train` start it: from a granted plan to saved results.

mod context;
mod data_loader;
mod eval_only;
mod evaluator;
mod generation;
mod group_batch;
mod metric_names;
mod ranks;
mod reference;
mod resumable;
mod schedule;
mod stages;
mod start;
mod train_loop;

use fthost_config::Settings;
use fthost_data::Datasets;
use fthost_engine::Lora;
use fthost_files::OutputDir;
use fthost_model::ADAPTER_WEIGHTS;
use fthost_protocol::Outcome;
use fthost_types::{Error, Reason, Result};

pub use self::context::RunContext;
use self::generation::Generator;
use self::ranks::RankDriver;
use self::reference::{RefModelScoring, ReferenceScores};
use self::schedule::Schedule;
pub use self::start::RunStart;
use self::train_loop::Training;
use crate::checkpoint::{CheckpointManager, CheckpointWriter};
use crate::manifest::RunFingerprint;
use crate::model_files::{ModelFiles, RefModelFiles, TokenSource};
use crate::planning::storage;
use crate::process;

/// Refuses an evaluation that the run cannot do. This needs no file, so it comes before the model is read.
pub fn check_evaluation(settings: &Settings) -> Result<()> {
    if settings.evaluation.generates {
        generation::check_sampling(&settings.chat)?;
    }
    metric_names::check_best_metric(settings)
}

/// Every rank runs this. Rank 0 then trains or evaluates, and the other ranks follow its commands.
pub fn execute(
    run: RunContext,
    model_files: &ModelFiles,
    ref_model: Option<RefModelFiles>,
    mut start: RunStart,
) -> Result<Outcome> {
    let RunContext { worker, settings, plan, .. } = run;
    let sources = worker.resolver().sources(settings)?.refuse_ranking()?;
    let device = worker.commit_memory(plan, settings)?;
    if let Some(ref_model) = &ref_model {
        worker.outbox().notices(ref_model.check_tokens(model_files)?);
    }
    let mut lora = model_files.lora(settings)?;
    let (data, generator, writer) = tokenize(run, model_files, &mut lora, sources)?;
    process::release_code();

    let earlier_progress = start.resumable.as_ref().map(|resumable| resumable.progress(data.train.rows()));
    let schedule = Schedule::new(settings, data.train.rows(), earlier_progress.as_ref());
    let spec = &model_files.base.spec;
    let mut fingerprint = RunFingerprint::new(settings, spec, &data, schedule.total_steps, schedule.warmup_steps());
    fingerprint.add_vocabulary(&model_files.origin);
    fingerprint.add_merged_adapters(&model_files.base)?;
    // Loading a large model takes a while, so the checkpoint is checked before it, and again with the weights' hash.
    start.check_resumable(&fingerprint, settings, schedule.total_steps)?;
    worker.group.check_same_input("rows", data.train.totals.hash ^ data.eval.totals.hash.rotate_left(1))?;

    let mut reference = ReferenceScores::new(run, &data, start.resumable.as_ref())?;
    if let Some(ref_model) = ref_model {
        let scoring = RefModelScoring::new(run, &data, schedule.total_steps, earlier_progress.as_ref())?;
        scoring.execute(device, &ref_model, &mut reference, |weights_hash| {
            fingerprint.add_ref_model(&ref_model.files.base.spec, weights_hash);
            start.check_resumable(&fingerprint, settings, schedule.total_steps)
        })?;
    }
    let model = worker.load_model(device, model_files, storage(&settings.model))?;
    let engine = worker.start_engine(device, &model, model_files, &lora, plan)?;
    fingerprint.add_model(&model, &lora.layout);
    if let Some(head) = &lora.value_head {
        fingerprint.add_value_head(head);
    }
    start.check_resumable(&fingerprint, settings, schedule.total_steps)?;

    let mut driver = RankDriver::new(run, engine, &data, stages::create(run, &data, reference), generator);
    if !worker.group.is_leader() {
        driver.follow_leader()?;
        worker.outbox().notices(driver.engine.device().take_notices());
        return Ok(run.blank_outcome());
    }

    let output = match start.output.take() {
        Some(output) => output,
        None => create_output(run)?,
    };
    let outcome = if settings.trains() {
        let training = Training {
            run,
            train_rows: data.train.rows(),
            schedule: &schedule,
            fingerprint: &fingerprint,
            output: &output,
            writer: &writer,
        };
        training.execute(&mut driver, start)
    } else {
        eval_only::execute(run, &mut driver, &output)
    };
    worker.outbox().notices(driver.engine.device().take_notices());
    let outcome = outcome?;
    driver.finish()?;
    Ok(outcome)
}

/// Does all that needs the tokenizer, so that the tokenizer's memory is free again before the model loads. Only a
/// run that generates keeps it.
fn tokenize<'a>(
    run: RunContext<'a>,
    model_files: &ModelFiles,
    lora: &mut Lora,
    sources: fthost_data::Sources,
) -> Result<(Datasets, Option<Generator<'a>>, CheckpointWriter<'a>)> {
    let RunContext { worker, settings, report, .. } = run;
    let encoder = model_files.encoder(&settings.data, worker.outbox())?;
    let source = TokenSource { tokenizer: encoder.tokenizer(), encoder: Some(&encoder) };
    worker.outbox().notices(model_files.choose_tokens(lora, settings, source)?);
    if settings.export.dir.is_some() || settings.export.gguf.is_some() {
        run.notice("export_dir and export_gguf ignored: only `fthost export` exports".to_owned());
    }
    let vocab_size = model_files.base.spec.vocab_size();
    let mut data_notices = Vec::new();
    let data = sources.tokenize(&encoder, vocab_size, |text| {
        data_notices.push(text.clone());
        run.notice(text);
    })?;
    let generator = Generator::new(run, &encoder, model_files, &data_notices)?;
    let writer = CheckpointWriter::new(settings, report, model_files, &lora.layout, source)?;
    Ok((data, generator, writer))
}

/// Creates and locks `output_dir`. The folder was absent when the run began, so any result in it now is another run's.
fn create_output(RunContext { worker, settings, .. }: RunContext) -> Result<OutputDir> {
    let output = OutputDir::create(&worker.files, &settings.output.dir).map_err(|error| error.at("output_dir"))?;
    if settings.output.overwrite {
        return Ok(output);
    }
    if output.contains(ADAPTER_WEIGHTS) || CheckpointManager::read(&output)?.newest().is_some() {
        let remedy = "give each run its own output_dir";
        let message = format!("{}: was written to while this run started; {remedy}", output.folder);
        return Err(Error::invalid(Reason::OutputInUse, message));
    }
    Ok(output)
}
