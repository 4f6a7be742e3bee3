//! Whole runs in this process, on the tiny Llama of `tests/reference`. The test plays the broker.

mod checkpoints;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use fthost_backend::{Cpu, Device, Kernels};
use fthost_engine::Plan;
use fthost_protocol::{BackendKind, Event, FromWorker, Job, Outcome, Task, ToWorker};
use fthost_types::{AvailableMemory, Bytes, DeviceKind, Grants, RankInfo, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::admission::perform_job;
use crate::link::{Link, Outbox};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn open_cpu(job: &Job, plan: &Plan, _: &Outbox) -> Result<Box<Device>> {
    Ok(Box::new(Cpu::device(plan.layout, job.threads, Kernels::fastest()).unwrap()))
}

#[derive(Debug)]
struct FinishedRun {
    outcome: Outcome,
    notices: Vec<String>,
}

/// A temporary folder with an `output_dir` in it.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn output(&self, relative: &str) -> PathBuf {
        self.0.path().join("output").join(relative)
    }

    fn read(&self, relative: &str) -> Vec<u8> {
        fs::read(self.output(relative)).unwrap()
    }

    fn json(&self, relative: &str) -> Value {
        serde_json::from_slice(&self.read(relative)).unwrap()
    }

    /// The steps of the checkpoints in `output_dir`, in ascending order.
    fn checkpoint_steps(&self) -> Vec<u64> {
        let paths = fs::read_dir(self.output("")).unwrap().map(|entry| entry.unwrap().path());
        let mut steps: Vec<_> = paths.filter_map(|path| crate::checkpoint::checkpoint_step(&path)).collect();
        steps.sort_unstable();
        steps
    }

    /// Trains in the leanest plan, with `changes` to a config of 8 steps. An epoch has 3 steps.
    fn train(&self, changes: Value) -> Result<FinishedRun> {
        let reference = repository().join("tests/reference/llama");
        let mut config = json!({
            "model_name_or_path": reference.join("model"), "dataset_dir": reference.join("data"), "dataset": "tiny",
            "template": "chatml", "cutoff_len": 256, "do_train": true, "output_dir": self.output(""),
            "per_device_train_batch_size": 2, "max_steps": 8, "learning_rate": 1e-2, "lora_dropout": 0.1,
            "logging_steps": 1,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let job = Job {
            is_chat: false,
            follows_stored_precision: false,
            device_kind: DeviceKind::Cpu,
            task: Task::Train,
            config: config.to_string(),
            grants: Grants::Everything,
            hub_models: Some(Vec::new()),
            backend: BackendKind::Native,
            threads: 1,
            max_device_bytes: Bytes::MAX,
            rank_info: RankInfo { rank: 0, world_size: 1 },
            devices: 1,
            dry_run: false,
            shared_folder: None,
        };

        let (to_worker, inbox) = mpsc::channel();
        let (from_worker, messages) = mpsc::channel();
        let available = AvailableMemory { device: Bytes::MAX, host: Bytes::MAX, disk: Bytes::MAX };
        to_worker.send(ToWorker::Decision { offer: Some(0), available, device: "cpu".to_owned() }).unwrap();
        let last_message = perform_job(&Link::in_process(inbox, from_worker), &job, open_cpu)?;
        let FromWorker::Finished(outcome) = last_message else { panic!("{last_message:?}") };
        let notices = messages.try_iter().filter_map(|message| match message {
            FromWorker::Event(Event::Notice(text)) => Some(text),
            _ => None,
        });
        Ok(FinishedRun { outcome, notices: notices.collect() })
    }
}
