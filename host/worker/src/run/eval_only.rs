//! A run with `do_eval` alone. It writes its metrics, and leaves any adapter in `output_dir` as it is.

use fthost_files::OutputDir;
use fthost_model::ADAPTER_WEIGHTS;
use fthost_protocol::{Event, LogEntry, Outcome};
use fthost_types::{Error, ErrorCode, Reason, Result};

use super::context::RunContext;
use super::ranks::RankDriver;
use crate::metrics::Results;

pub fn execute(run: RunContext, driver: &mut RankDriver, output: &OutputDir) -> Result<Outcome> {
    let RunContext { worker, settings, .. } = run;
    let Some(entry) = driver.evaluate(0, 0.0)? else {
        return Err(Error::new(ErrorCode::Cancelled, Reason::Cancelled, "the evaluation was stopped before its end"));
    };
    worker.outbox().event(Event::Log(LogEntry::Eval(entry.clone())));
    let outcome = Outcome { eval_loss: Some(entry.eval_loss), metrics: entry.scores(), ..run.blank_outcome() };

    let evaluated_output = settings.model.adapter.as_ref().is_some_and(|path| output.is_at(&worker.files, path));
    let holds_other_adapter = output.contains(ADAPTER_WEIGHTS) && !evaluated_output;
    if holds_other_adapter {
        let dir = &outcome.output_dir;
        let fate = if settings.output.overwrite { "are replaced" } else { "stay as they are" };
        run.notice(format!(
            "the adapter in {dir} was not the one evaluated, and the figures there {fate}; \
             to evaluate it, set `adapter_name_or_path: {dir}`"
        ));
        if !settings.output.overwrite {
            return Ok(outcome);
        }
    }
    worker.link.uninterrupted(|| {
        let staging = output.stage(None)?;
        let mut results = if holds_other_adapter { Results::default() } else { Results::read(output) };
        results.set_evaluation(&entry);
        results.write(&staging)?;
        staging.publish()
    })?;
    Ok(outcome)
}
