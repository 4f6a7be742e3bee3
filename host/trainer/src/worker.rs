use std::process::ExitCode;

use fthost_config::Settings;
use fthost_data::Sources;
use fthost_files::Files;
use fthost_protocol::{Error, FromWorker, Job, PlanReport, Result, Task, ToWorker};

use crate::hub::ModelSource;
use crate::inspect::inspect;
use crate::link::Link;
use crate::resume::Start;
use crate::run::Run;
use crate::session::Host;
use crate::{Blueprint, Planner, download, process};

/// The whole life of a worker process. With a model, a revision and files as its arguments, it is
/// another worker's downloader instead.
pub fn worker_main(arguments: &[String]) -> ExitCode {
    process::survive_file_size_limits();
    let Ok(link) = Link::open() else { return ExitCode::FAILURE };
    let outbox = link.outbox.clone();
    std::panic::set_hook(Box::new(move |panic| {
        outbox
            .send(&FromWorker::Failed(Error::failed("internal", format!("the worker met a fault in fthost: {panic}"))));
        std::process::exit(1);
    }));

    let result = match arguments {
        [model, revision, files @ ..] => download::serve(model, revision, files, &link.outbox),
        _ => serve(&link).map(|last| {
            link.outbox.send(&last);
            if matches!(last, FromWorker::Finished(_)) {
                // The broker takes its last look at our memory, and then ends us.
                let _ = link.receive();
            }
        }),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            link.outbox.send(&FromWorker::Failed(error));
            ExitCode::FAILURE
        }
    }
}

fn out_of_turn() -> Error {
    Error::failed("internal", "the broker spoke out of turn")
}

/// Returns the conversation's last message.
fn serve(link: &Link) -> Result<FromWorker> {
    let job = match link.receive()? {
        ToWorker::Job(job) => job,
        ToWorker::Inspect(inspection) => return Ok(FromWorker::Findings(inspect(inspection))),
        _ => return Err(out_of_turn()),
    };
    let parse = if job.task == Task::Serve { Settings::for_trainer } else { Settings::parse };
    let (files, settings) = (Files::new(job.grants.clone()), parse(&job.config)?);
    settings.notices.iter().for_each(|notice| link.outbox.notice(notice.clone()));
    fthost_data::check_template(settings.data.template.as_deref())?;
    // A run that does not fit hears of that before any fault of its `output_dir`.
    let start = if job.task == Task::Train { Start::find(&files, &settings) } else { Ok(Start::default()) };
    let blueprint = read_blueprint(link, &job, &files, &settings, start.as_ref().err())?;

    let mut planner = Planner::new(&blueprint, &settings, job.target, job.threads)?;
    planner.notice().into_iter().for_each(|notice| link.outbox.notice(notice));
    let earlier = start.as_ref().ok().and_then(|start| Some(start.resumed.as_ref()?.record.strategy));
    let candidates = planner.candidates(job.ceiling, earlier)?;
    link.outbox.send(&FromWorker::Offers(candidates.iter().map(|candidate| candidate.offer).collect()));
    let ToWorker::Decision { offer, available, device } = link.receive()? else { return Err(out_of_turn()) };
    let plan = PlanReport { device, ..planner.report(&candidates, offer, available)? };
    drop(planner);

    let (Task::Train | Task::Serve, Some(granted)) = (job.task, offer) else { return Ok(FromWorker::Planned(plan)) };
    if let Some(error) = &blueprint.missing_weights {
        return Err(error.clone());
    }
    let candidate = &candidates[granted];
    if job.task == Task::Serve {
        return Host { link, job: &job, files: &files, granted: candidate, plan: &plan }.serve(settings, blueprint);
    }
    let run =
        Run { link, job: &job, files: &files, settings: &settings, blueprint: &blueprint, candidate, plan: &plan };
    run.execute(start?).map(FromWorker::Finished)
}

/// Downloads weights only for a run that may fit and has no other `fault`.
/// Their headers then have the last word on the plan.
fn read_blueprint(
    link: &Link,
    job: &Job,
    files: &Files,
    settings: &Settings,
    fault: Option<&Error>,
) -> Result<Blueprint> {
    let source = ModelSource::find(files, &settings.model, job.hub_models.as_deref(), &link.outbox)?;
    let read = || Blueprint::read(files, source.folder.clone(), settings);
    let blueprint = read()?;
    if job.task == Task::Plan
        || blueprint.missing_weights.is_none()
        || Planner::new(&blueprint, settings, job.target, job.threads)?.leanest()?.offer.bytes > job.ceiling
    {
        return Ok(blueprint);
    }
    fault.cloned().map_or(Ok(()), Err)?;
    if job.task == Task::Train {
        Sources::open(files, &settings.data, settings.trains())?;
    }
    source.fetch_weights(&link.outbox)?;
    read()
}
