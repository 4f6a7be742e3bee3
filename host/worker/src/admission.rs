//! Admission: the worker offers its plans, the broker grants one or refuses, and a driver takes over.

use fthost_config::Settings;
use fthost_engine::{Plan, ProcessGroup};
use fthost_files::Files;
use fthost_hub::ModelSource;
use fthost_protocol::{FromWorker, Job, Task, ToWorker};
use fthost_types::{Bytes, DeviceKind, Error, Offload, PlanReport, Reason, Result, Strategy};

use crate::context::{JobContext, OpenDevice};
use crate::link::{Link, unexpected_message};
use crate::model_files::{ModelFiles, RefModelFiles};
use crate::planning::PlanInputs;
use crate::run::{self, RunContext, RunStart};
use crate::{devices, one_shot, precision, trainer};

/// Does the whole job, and returns the last message for the broker.
pub fn perform_job(link: &Link, job: &Job, open_device: OpenDevice) -> Result<FromWorker> {
    let parse = if job.task == Task::Trainer { Settings::for_trainer } else { Settings::parse };
    let mut settings = parse(&job.config)?.with_world_size(job.devices);
    if job.is_chat {
        settings.model.forget_rope_target_len();
    }
    let files = Files::new(job.grants.clone());
    let context = &JobContext { link, job, files, group: ProcessGroup::new(job.rank_info, link), open_device };
    context.outbox().notices(settings.notices.clone());
    check_shared_folder(context)?;
    if let Task::Data { .. } | Task::Export = job.task {
        return one_shot::perform(context, settings);
    }
    run::check_evaluation(&settings)?;

    // A fault of `output_dir` is held back, because a run that does not fit should hear of that first.
    let is_leader = context.group.is_leader();
    let has_output = job.task == Task::Train && is_leader;
    let start = if has_output { RunStart::find(&context.files, &settings) } else { Ok(RunStart::default()) };
    let read = || fetch_model_files(context, &settings, start.as_ref().err());
    // Rank 0 reads before the broadcast and the other ranks after it, so that rank 0 alone downloads.
    let read_by_leader = is_leader.then(read).transpose()?;
    let earlier_strategy = context.group.broadcast(start.as_ref().ok().and_then(RunStart::earlier_strategy))?;
    let (model_files, ref_model) = read_by_leader.map_or_else(read, Ok)?;
    settings.model.precision = precision::choose(job, &settings, &model_files)?;

    let inputs = PlanInputs::new(job, &settings, &model_files)?.with_ref_model(ref_model.as_ref());
    let (granted, report) = negotiate_plan(context, &settings, inputs, earlier_strategy)?;
    let (Task::Train | Task::Trainer, Some(plan)) = (job.task, granted) else {
        return Ok(FromWorker::Planned(report));
    };
    model_files.require_weights()?;
    if let Some(ref_model) = &ref_model {
        ref_model.require_weights()?;
    }
    let start = start?;
    if job.dry_run {
        Ok(FromWorker::Planned(report))
    } else if job.task == Task::Trainer {
        let Err(error) = trainer::serve(context, settings, model_files, &plan, &report);
        Err(error)
    } else {
        let run = RunContext { worker: context, settings: &settings, plan: &plan, report: &report };
        run::execute(run, &model_files, ref_model, start).map(FromWorker::Finished)
    }
}

/// Offers the plans to the broker. Returns the granted plan, if any, and a report on it or else on the leanest plan.
fn negotiate_plan(
    context: &JobContext,
    settings: &Settings,
    inputs: PlanInputs,
    earlier_strategy: Option<Strategy>,
) -> Result<(Option<Plan>, PlanReport)> {
    let mut planner = inputs.planner()?;
    let offloads_to_disk = context.job.device_kind == DeviceKind::Cpu && settings.model.offload != Offload::None;
    let (free_disk, tmpfs_warning) = if offloads_to_disk { devices::free_disk()? } else { (Bytes::MAX, None) };
    context.outbox().notices(inputs.notices());
    context.outbox().notices(tmpfs_warning);
    context.outbox().notices(precision::f32_on_gpu_notice(context.job, settings));

    let plans = planner.frontier(context.job.max_device_bytes, earlier_strategy)?;
    context.outbox().send(&FromWorker::Offers(plans.iter().map(|plan| plan.offer).collect(), free_disk));
    let ToWorker::Decision { offer, available, device } = context.link.receive()? else {
        return Err(unexpected_message());
    };
    let granted = offer.map(|index| &plans[index]);
    let report = PlanReport { device, ..inputs.report(&planner, granted, &plans[0], available)? };
    Ok((granted.cloned(), report))
}

/// Refuses a node that does not see the broker's `output_dir`. The user would never find results on its own disk.
fn check_shared_folder(context: &JobContext) -> Result<()> {
    let Some(expected @ (folder, _)) = &context.job.shared_folder else { return Ok(()) };
    if context.files.nearest_folder_inode(folder).as_ref() == Some(expected) {
        return Ok(());
    }
    let remedy = "put output_dir on a file system that all nodes share";
    Err(Error::invalid(Reason::NotFound, format!("cannot see the folder {}; {remedy}", folder.display())))
}

/// Finds the files of the model and of any `ref_model`. Datasets and weights are downloaded only for a job that may fit
/// and has no `other_fault`. The files are then read again, since their headers have the last word on the plan.
fn fetch_model_files(
    context: &JobContext,
    settings: &Settings,
    other_fault: Option<&Error>,
) -> Result<(ModelFiles, Option<RefModelFiles>)> {
    let JobContext { job, files, .. } = context;
    let source = ModelSource::find(files, &settings.model, job.hub_models.as_deref(), context.outbox())?;
    let resolver = context.resolver();
    let read = || -> Result<_> {
        let model_files = ModelFiles::read(&resolver, source.folder.clone(), settings)?;
        Ok(ModelFiles { reading_cost: resolver.reading_cost(settings), ..model_files })
    };
    let mut model_files = read()?;
    let ref_model = RefModelFiles::find(&resolver, settings, &model_files)?;
    let may_fit = || -> Result<bool> {
        let mut settings = settings.clone();
        settings.model.precision = precision::choose(job, &settings, &model_files)?;
        let inputs = PlanInputs::new(job, &settings, &model_files)?.with_ref_model(ref_model.as_ref());
        Ok(inputs.leanest()?.bytes <= job.max_device_bytes)
    };
    if job.task == Task::Plan || !may_fit()? {
        return Ok((model_files, ref_model));
    }
    if let Some(fault) = other_fault {
        return Err(fault.clone());
    }
    model_files.reading_cost = resolver.sources(settings)?.reading_cost();
    if source.is_on_hub() {
        // Two tables of a large model's tensors would not fit in memory together.
        drop(model_files);
        source.fetch_weights(context.outbox())?;
        model_files = read()?;
    }
    let ref_model = ref_model.map(|ref_model| ref_model.fetch_weights(&resolver)).transpose()?;
    Ok((model_files, ref_model))
}
