use std::process::ExitCode;

use fthost_config::Settings;
use fthost_files::Files;
use fthost_protocol::{FromWorker, Job, Task, ToWorker};
use fthost_types::{Bytes, DeviceKind, Error, Offload, PlanReport, Reason, Result};

use crate::chore::OneShotTask;
use crate::datasets::DatasetResolver;
use crate::inspect::inspect;
use crate::link::{Gauge, Link, out_of_turn};
use crate::resume::Start;
use crate::run::Run;
use crate::session::Host;
use crate::team::ProcessGroup;
use crate::{ModelFiles, Planner, devices, process};
use fthost_hub::ModelSource;

/// The whole life of a worker process. With a request for the hub as its argument, it is another worker's download
/// process instead.
pub fn worker_main(arguments: &[String], gauge: Gauge) -> ExitCode {
    fthost_files::survive_file_size_limits();
    process::hear_warnings();
    process::return_large_blocks();
    let Ok(link) = Link::open() else { return ExitCode::FAILURE };
    let outbox = link.outbox.clone();
    std::panic::set_hook(Box::new(move |panic| {
        outbox.abort(Error::failed(Reason::Internal, format!("the worker met a fault in fthost: {panic}")))
    }));

    let result = match arguments {
        [request] => {
            process::lift_file_size_limit();
            fthost_hub::serve_download(request, &link.outbox)
        }
        _ => converse(&link, &gauge),
    };
    result.map_or_else(|error| link.outbox.abort(error), |()| ExitCode::SUCCESS)
}

fn converse(link: &Link, gauge: &Gauge) -> Result<()> {
    match link.receive()? {
        ToWorker::Inspect(inspection) => link.outbox.send(&FromWorker::Findings(inspect(inspection))),
        ToWorker::Job(job) => {
            link.outbox.start_heartbeat(gauge.clone())?;
            let last = serve(link, &job)?;
            link.outbox.heartbeat(gauge);
            link.outbox.send(&last);
            // The broker takes its last look at our memory, and then ends us.
            link.receive()?;
        }
        _ => return Err(out_of_turn()),
    }
    Ok(())
}

/// Returns the conversation's last message.
fn serve(link: &Link, job: &Job) -> Result<FromWorker> {
    let parse = if job.task == Task::Trainer { Settings::for_trainer } else { Settings::parse };
    let files = Files::new(job.grants.clone());
    let settings = parse(&job.config)?.on_devices(job.devices);
    let team = &ProcessGroup::new(link, job.rank_info);
    link.outbox.notices(settings.notices.clone());
    check_landmark(job, &files)?;
    if let Task::Data { .. } | Task::Export = job.task {
        return OneShotTask { link, job, files: &files }.perform(settings);
    }
    // A run that does not fit hears of that before any fault of its `output_dir`.
    let start =
        if job.task == Task::Train && team.leads() { Start::find(&files, &settings) } else { Ok(Start::default()) };
    let earlier = start.as_ref().ok().and_then(|start| Some(start.resumed.as_ref()?.record.strategy));
    // The leader reads first, so that it alone downloads.
    let read = || read_blueprint(link, job, &files, &settings, start.as_ref().err());
    let read_first = team.leads().then(read).transpose()?;
    let earlier = team.broadcast(earlier)?;
    let blueprint = read_first.map_or_else(read, Ok)?;

    let mut planner = Planner::new(&blueprint, &settings, job.device_kind, job.threads)?;
    let uses_disk = job.device_kind == DeviceKind::Cpu && settings.model.offload != Offload::None;
    let (free_disk, warning) = if uses_disk { devices::free_disk()? } else { (Bytes::MAX, None) };
    link.outbox.notices(planner.notice().into_iter().chain(warning));
    let candidates = planner.candidates(job.ceiling, earlier)?;
    link.outbox.send(&FromWorker::Offers(candidates.iter().map(|candidate| candidate.offer).collect(), free_disk));
    let ToWorker::Decision { offer, room, device } = link.receive()? else { return Err(out_of_turn()) };
    let plan = PlanReport { device, ..planner.report(&candidates, offer, room)? };
    drop(planner);

    let (Task::Train | Task::Trainer, Some(granted)) = (job.task, offer) else { return Ok(FromWorker::Planned(plan)) };
    blueprint.missing_weights.clone().map_or(Ok(()), Err)?;
    let start = start?;
    let candidate = &candidates[granted];
    let files = &files;
    let plan = &plan;
    if job.dry_run {
        return Ok(FromWorker::Planned(plan.clone()));
    } else if job.task == Task::Trainer {
        return Host { link, team, job, files, granted: candidate, plan }.serve(settings, blueprint);
    }
    let run = Run { link, team, job, files, settings: &settings, blueprint: &blueprint, candidate, plan };
    run.execute(start).map(FromWorker::Finished)
}

/// Results on a node's own disk would be lost to the user.
fn check_landmark(job: &Job, files: &Files) -> Result<()> {
    match &job.shared_folder {
        Some(expected @ (folder, _)) if files.nearest_folder_inode(folder).as_ref() != Some(expected) => {
            let remedy = "put output_dir on a file system that all nodes share";
            Err(Error::invalid(Reason::NotFound, format!("cannot see the folder {}; {remedy}", folder.display())))
        }
        _ => Ok(()),
    }
}

/// Downloads data and weights only for a run that may fit and has no other `fault`.
/// Their headers then have the last word on the plan.
fn read_blueprint(
    link: &Link,
    job: &Job,
    files: &Files,
    settings: &Settings,
    fault: Option<&Error>,
) -> Result<ModelFiles> {
    let source = ModelSource::find(files, &settings.model, job.hub_models.as_deref(), &link.outbox)?;
    let library = DatasetResolver { files, job, outbox: &link.outbox };
    let read = || {
        let blueprint = ModelFiles::read(|path| library.adapter(path), source.folder.clone(), settings)?;
        Ok::<_, Error>(ModelFiles { reading: library.reading_cost(settings), ..blueprint })
    };
    let blueprint = read()?;
    if job.task == Task::Plan
        || Planner::new(&blueprint, settings, job.device_kind, job.threads)?.leanest()?.offer.bytes > job.ceiling
    {
        return Ok(blueprint);
    }
    fault.cloned().map_or(Ok(()), Err)?;
    let reading = library.sources(settings)?.reading_cost();
    if !source.is_on_hub() {
        return Ok(ModelFiles { reading, ..blueprint });
    }
    source.fetch_weights(&link.outbox)?;
    read()
}
