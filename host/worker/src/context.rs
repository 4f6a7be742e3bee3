//! What every part of a worker needs to know about its job.

use std::env;

use fthost_backend::Device;
use fthost_config::Settings;
use fthost_engine::{Engine, Lora, Plan, ProcessGroup, load_model};
use fthost_files::Files;
use fthost_model::{Model, Storage};
use fthost_protocol::{FromWorker, Job};
use fthost_types::{DeviceKind, Result};

use crate::link::{Link, Outbox};
use crate::model_files::ModelFiles;
use crate::process;
use crate::resolver::DatasetResolver;

/// If this variable is `0`, gradients are all-reduced through the broker, even between GPUs.
const USE_NCCL: &str = "FTHOST_NCCL";

/// Opens the job's device with the arena of a plan. A test has its own, which leaves the process's limits alone.
pub type OpenDevice = fn(&Job, &Plan, &Outbox) -> Result<Box<Device>>;

pub struct JobContext<'a> {
    pub link: &'a Link,
    pub job: &'a Job,
    pub files: Files,
    pub group: ProcessGroup<'a>,
    pub open_device: OpenDevice,
}

impl JobContext<'_> {
    pub fn outbox(&self) -> &Outbox {
        &self.link.outbox
    }

    pub fn resolver(&self) -> DatasetResolver<'_> {
        DatasetResolver { files: &self.files, allowed_on_hub: self.job.hub_models.as_deref(), outbox: self.outbox() }
    }

    /// Takes all the memory of `plan`, and tells the broker so. Only the process's exit frees that memory, so the broker
    /// can still measure it after the work has ended.
    pub fn commit_memory(&self, plan: &Plan, settings: &Settings) -> Result<&'static mut Device> {
        process::release_code();
        let device = Box::leak((self.open_device)(self.job, plan, self.outbox())?);
        let wants_nccl =
            self.job.device_kind == DeviceKind::Cuda && env::var_os(USE_NCCL).is_none_or(|value| value != "0");
        if let Some(cause) = self.group.init_nccl(device, wants_nccl, settings.train.ddp_timeout)? {
            self.outbox().notice(format!("gradients go through the host, which is slower: {cause}"));
        }
        self.outbox().send(&FromWorker::Committed);
        Ok(device)
    }

    /// Reads the frozen weights into the arena, and tells the user of anything in the model's folder that was left out.
    /// It refuses weights that differ from those of rank 0.
    pub fn load_model(&self, device: &mut Device, model_files: &ModelFiles, storage: Storage) -> Result<Model> {
        let model = load_model(device, &model_files.base, storage)?;
        self.outbox().notices(model_files.loading_notices(&model));
        self.group.check_same_input("weights", model.weights_hash)?;
        Ok(model)
    }

    /// Makes an engine on a loaded `model`, with the first values of the adapter.
    pub fn start_engine<'e>(
        &'e self,
        device: &'e mut Device,
        model: &'e Model,
        model_files: &ModelFiles,
        lora: &'e Lora,
        plan: &Plan,
    ) -> Result<Engine<'e>> {
        let engine = Engine::new(device, &self.group, model, lora, plan)?;
        model_files.check_adapter(&lora.layout)?;
        Ok(engine)
    }
}
