//! Executes a job's program: it runs a guest, trains a config, or only checks that a config fits.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fthost_broker::{Broker, Device, Options};
use fthost_config::{Document, MAX_CONFIG, Settings};
use fthost_protocol::BackendKind;
use fthost_sandbox::Experiment;
use fthost_server::api::Kind;
use fthost_server::job_protocol::{JobSpec, PROGRAM_FILE};
use fthost_types::{Error, ErrorCode, Grants, Reason, Result};
use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;

use super::metrics_recorder::{self, MetricsRecorder};
use crate::commands::{run, train};
use crate::display::Display;
use crate::interrupt::{Interrupt, Interrupts};

/// Executes the program on a broker of its own, and returns the job's exit code.
pub async fn execute(
    spec: &JobSpec,
    display: &Display,
    recorder: &Arc<MetricsRecorder>,
    compiled: Arc<AtomicBool>,
    stop_receiver: UnboundedReceiver<Interrupt>,
) -> Result<u8> {
    let mut interrupts = Interrupts::new(None)?.with_stop_requests(stop_receiver);
    let broker = Broker::new(Options {
        devices: interrupts.guard(find_devices(spec)).await??,
        default_world_size: spec.devices.len(),
        slurm: None,
        memory: Some(spec.memory),
        host_memory: Some(spec.gpu_workers_memory),
        grants: Grants::Only(spec.grants.clone()),
        hub_models: Some(spec.hub_models.clone()),
        backend: BackendKind::Native,
        threads: spec.threads,
        observer: recorder.clone(),
    })?;
    if spec.kind == Kind::Guest {
        let experiment = Experiment {
            guest: PROGRAM_FILE.into(),
            arguments: spec.arguments.clone(),
            grants: spec.grants.clone(),
            guest_memory: spec.guest_memory,
            cache: Some(spec.cache.clone()),
            compiled,
            has_stdin: false,
            broker,
        };
        return run::supervise(experiment, display, &mut interrupts).await;
    }

    let file = File::open(PROGRAM_FILE).map_err(|cause| Error::io("the config", &cause))?;
    let config = fthost_files::read_text(file, "the config", MAX_CONFIG)?;
    if spec.plan_only {
        check_fits(&broker, &config, &mut interrupts).await?;
    } else {
        train_or_resume(spec, &broker, &config, display, &mut interrupts).await?;
    }
    Ok(0)
}

/// Looks up the devices that the server named. Planning needs no particular GPU.
async fn find_devices(spec: &JobSpec) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for name in &spec.devices {
        if name.starts_with("cpu") {
            devices.push(Device::Cpu);
        } else if let Ok(choice) = name.parse()
            && !spec.plan_only
        {
            let (gpus, _explanation) = Device::choose(choice).await?;
            devices.extend(gpus);
        } else {
            devices.push(Device::AnyGpu);
        }
    }
    Ok(devices)
}

/// Plans the config, and fails if it is invalid or does not fit the job's budget.
async fn check_fits(broker: &Broker, config: &str, interrupts: &mut Interrupts) -> Result<()> {
    // The job has no devices yet, so the broker's stand-ins replace any that the config names.
    let world_size = Settings::parse(config)?.devices.map_or(usize::MAX, |names| names.len());
    let mut config = Document::parse(config)?;
    let names: Vec<_> = broker.usage().into_iter().map(|(name, _)| name).take(world_size).collect();
    config.set(&format!("device={}", names.join(",")))?;
    let plan = interrupts.guard_and_close(broker, broker.plan(config.to_string())).await?;
    match &plan.obstacle {
        Some(obstacle) => Err(Error::new(ErrorCode::OverBudget, Reason::NeverFits, obstacle)),
        None if plan.fits => Ok(()),
        None => Err(Error::over_budget(plan)),
    }
}

/// Trains the config. A job that has been restarted tries each of [`overrides_to_try`] until one can start.
async fn train_or_resume(
    spec: &JobSpec,
    broker: &Broker,
    config: &str,
    display: &Display,
    interrupts: &mut Interrupts,
) -> Result<()> {
    let mut result = Ok(());
    for overrides in overrides_to_try() {
        let mut config = Document::parse(config)?;
        for assignment in &overrides {
            config.set(assignment)?;
        }
        result = train::supervise(broker, config.to_string(), display, interrupts, spec.json).await;
        let could_not_start =
            result.as_ref().is_err_and(|error| matches!(error.reason, Reason::NotFound | Reason::OutputExists));
        if !(spec.resumes && could_not_start) {
            break;
        }
    }
    result
}

/// Returns the ways to start a config, as lists of overrides, with the best first.
fn overrides_to_try() -> Vec<Vec<String>> {
    let overwrite = || "overwrite_output_dir=true".to_owned();
    let mut attempts = Vec::new();
    if let Some(path) = metrics_recorder::last_checkpoint() {
        // Resume from the last checkpoint of an earlier start, or from a later one if that has been pruned.
        attempts.push(vec![overwrite(), format!("resume_from_checkpoint={}", json!(path))]);
        attempts.push(vec![overwrite(), "resume_from_checkpoint=true".to_owned()]);
    }
    // Without a checkpoint, start as the first start did, and then again over any result which that start left.
    attempts.push(Vec::new());
    attempts.push(vec![overwrite()]);
    attempts
}
