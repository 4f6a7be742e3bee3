//! A run that evaluates or predicts, and does not train. It leaves any adapter in `output_dir` as it is.

use fthost_files::OutputDir;
use fthost_model::ADAPTER_WEIGHTS;
use fthost_protocol::{Event, LogEntry, Outcome};
use fthost_types::{Error, ErrorCode, Reason, Result};

use super::context::RunContext;
use super::evaluator::Evaluator;
use super::ranks::RankDriver;
use crate::metrics::{PREDICTIONS_FILE, Results};
use crate::process;

pub fn execute(run: RunContext, driver: &mut RankDriver, output: &OutputDir) -> Result<Outcome> {
    let RunContext { worker, settings, .. } = run;
    let dir = settings.output.dir.display();
    let evaluates_output = settings.model.adapter.as_ref().is_some_and(|path| output.is_at(&worker.files, path));
    let holds_other_adapter = output.contains(ADAPTER_WEIGHTS) && !evaluates_output;
    let may_write = !holds_other_adapter || settings.output.overwrite;
    if settings.evaluation.predicts && !may_write {
        let message = format!(
            "{dir}: holds an adapter that is not the one to predict with; choose another output_dir, or set \
             `adapter_name_or_path: {dir}` to predict with that adapter"
        );
        return Err(Error::invalid(Reason::OutputExists, message));
    }

    let mut evaluator = Evaluator::new(run);
    let mut results = if holds_other_adapter { Results::default() } else { Results::read(output) };
    let mut outcome = run.blank_outcome();
    if settings.evaluation.asked {
        let entry = evaluator.evaluate(driver, 0, 0.0)?.ok_or_else(|| stopped("evaluation"))?;
        results.set_evaluation(&entry);
        outcome.eval_loss = Some(entry.eval_loss);
        outcome.metrics = entry.scores();
        worker.outbox().event(Event::Log(LogEntry::Eval(entry)));
    }
    let mut predictions = None;
    if settings.evaluation.predicts {
        let predictions = predictions.insert(evaluator.predict(driver, 0)?.ok_or_else(|| stopped("prediction"))?);
        results.prediction = Some(predictions.results());
        outcome.metrics.extend(predictions.scores());
        outcome.predictions = Some(output.display_path(PREDICTIONS_FILE));
    }

    if holds_other_adapter {
        let fate = if may_write { "are replaced" } else { "stay as they are" };
        run.notice(format!(
            "the adapter in {dir} was not the one evaluated, and the figures there {fate}; \
             to evaluate it, set `adapter_name_or_path: {dir}`"
        ));
    }
    if may_write {
        worker.link.uninterrupted(|| {
            let staging = output.stage(None)?;
            results.write(&staging)?;
            if let Some(predictions) = &predictions {
                predictions.write(&staging)?;
            }
            staging.publish()
        })?;
    }
    Ok(Outcome { peak_bytes: process::peak_resident(), ..outcome })
}

fn stopped(work: &str) -> Error {
    Error::new(ErrorCode::Cancelled, Reason::Cancelled, format!("the {work} was stopped before its end"))
}
