//! Builds the broker that the flags ask for, with its devices and its launcher.

use std::sync::Arc;

use fthost_broker::{Broker, Device, DeviceChoice, Explanation, Options, Report, Slurm};
use fthost_config::Document;
use fthost_protocol::{BackendKind, Task};
use fthost_types::{Error, Grants, Reason, Result};

use super::{Flags, Launcher, SlurmFlags};
use crate::display::Display;
use crate::interrupt::Interrupts;

impl Flags {
    /// Builds a broker for `task` on the devices of `--device`, on this machine or under Slurm.
    pub async fn broker(&self, grants: Grants, display: Arc<Display>, task: Task) -> Result<Broker> {
        let print_line = &|line: &str| display.print_line(line);
        match self.launcher {
            Launcher::Local => {
                let devices = self.local_devices(task, print_line).await?;
                self.broker_on(devices, None, grants, display)
            }
            Launcher::Slurm => {
                let devices = self.slurm_devices(print_line)?;
                let slurm = self.slurm_launcher(print_line)?;
                self.broker_on(devices, Some(slurm), grants, display)
            }
        }
    }

    fn broker_on(
        &self,
        devices: Vec<Device>,
        slurm: Option<Slurm>,
        grants: Grants,
        observer: Arc<Display>,
    ) -> Result<Broker> {
        Broker::new(Options {
            devices,
            default_world_size: self.device.len(),
            slurm,
            memory: self.memory,
            host_memory: None,
            grants,
            hub_models: None,
            backend: self.backend(),
            threads: self.threads,
            observer,
        })
    }

    /// Runs the task of `data` or `export` in a worker on this machine's CPU, whatever device the config names.
    pub async fn run_one_shot_task(&self, task: Task, config: String) -> Result<Report> {
        let mut config = Document::parse(&config)?;
        let broker = self.broker_on(vec![Device::Cpu], None, Grants::Everything, Display::new(false))?;
        config.set("device=null")?;
        Interrupts::new(self.timeout)?.guard_and_close(&broker, broker.perform(task, config.to_string())).await
    }

    fn slurm_launcher(&self, print_line: &dyn Fn(&str)) -> Result<Slurm> {
        let SlurmFlags { partition, account, time, slurm_option, node_binary } = &self.slurm;
        let mut options = Vec::new();
        for (name, value) in [("partition", partition), ("account", account), ("time", time)] {
            if let Some(value) = value {
                options.push(format!("--{name}={value}"));
            }
        }
        options.extend_from_slice(slurm_option);
        if let Some(word) = options.iter().find(|option| !option.starts_with('-')) {
            let message = format!("--slurm-option: found {word:?}; expected one like --qos=long");
            return Err(Error::invalid(Reason::Usage, message));
        }
        if Slurm::is_in_allocation() && !options.is_empty() {
            print_line(&format!("notice: {} ignored: the workers start in this allocation", options.join(", ")));
        }
        Slurm::new(options, node_binary.clone())
    }

    /// Returns a stand-in for each entry of `--device`, since Slurm chooses the real devices.
    fn slurm_devices(&self, print_line: &dyn Fn(&str)) -> Result<Vec<Device>> {
        let is_gpu = |choice: &DeviceChoice| match choice {
            DeviceChoice::Auto => self.backend() == BackendKind::Native && Slurm::allocation_has_gpus(),
            choice => *choice != DeviceChoice::Cpu,
        };
        let uses_gpus = is_gpu(&self.device[0]);
        if self.device.iter().any(|choice| is_gpu(choice) != uses_gpus) {
            return Err(Error::invalid(Reason::Usage, "--launcher slurm takes devices of one kind, such as cuda,cuda"));
        }
        if self.backend() == BackendKind::Candle {
            return Err(Error::invalid(Reason::Usage, "--engine candle has no plan to ask Slurm for"));
        }
        if self.device.contains(&DeviceChoice::Auto) {
            print_line(if uses_gpus { "device: cuda" } else { "device: cpu; `--device cuda` asks Slurm for a GPU" });
        } else if self.device.iter().any(names_one_gpu) {
            print_line("notice: Slurm chooses the GPUs, so only their count in --device matters");
        }
        let device = if uses_gpus { Device::AnyGpu } else { Device::Cpu };
        Ok(vec![device; self.device.len()])
    }

    /// Returns one device for each entry of `--device`, followed by any other devices that those entries allow.
    ///
    /// Planning needs no GPU, if `--memory` says how much to plan for.
    pub async fn local_devices(&self, task: Task, print_line: &dyn Fn(&str)) -> Result<Vec<Device>> {
        // Entries such as `cuda:1` go first, so that no other entry takes their GPU.
        let mut choices = self.device.clone();
        choices.sort_by_key(|choice| !names_one_gpu(choice));
        // With several entries, the best device of each would mislead, but the user must still hear of problems.
        let mut has_explained = false;
        let mut explain_choice = |explanation: Explanation| {
            if self.device.len() == 1 {
                print_line(&explanation.to_string());
            } else if !explanation.problems.is_empty() && !has_explained {
                print_line(&format!("notice: {}", explanation.problems.join("; ")));
            }
            has_explained = true;
        };

        let mut devices = Vec::new();
        let mut spare_devices = Vec::new();
        for choice in choices {
            let choice = match (self.backend(), choice) {
                (BackendKind::Candle, DeviceChoice::Cuda(_)) => {
                    return Err(Error::invalid(Reason::Usage, "--engine candle runs on the CPU only"));
                }
                (BackendKind::Candle, _) => DeviceChoice::Cpu,
                (BackendKind::Native, choice) => choice,
            };
            let mut candidates = self.candidates(choice, task, &mut explain_choice).await?.into_iter();
            // The CPU can serve as several devices, and a GPU as only one.
            let free = candidates.find(|device| !matches!(device, Device::Gpu(_)) || !is_among(device, &devices));
            match free {
                Some(device) => devices.push(device),
                None if task == Task::Plan && self.memory.is_some() => devices.push(Device::AnyGpu),
                None => {
                    let message = format!("--device: no GPU is left for another {choice}; each counts once");
                    return Err(Error::invalid(Reason::NoDevice, message));
                }
            }
            spare_devices.extend(candidates);
        }
        for device in spare_devices {
            if !is_among(&device, &devices) {
                devices.push(device);
            }
        }
        Ok(devices)
    }

    /// Returns the devices that one entry of `--device` allows, with the best first.
    async fn candidates(
        &self,
        choice: DeviceChoice,
        task: Task,
        explain: &mut dyn FnMut(Explanation),
    ) -> Result<Vec<Device>> {
        match Device::choose(choice).await {
            Ok((devices, explanation)) => {
                if let Some(explanation) = explanation {
                    explain(explanation);
                }
                Ok(devices)
            }
            Err(error) if task != Task::Plan => Err(error),
            Err(_) if self.memory.is_some() => Ok(vec![Device::AnyGpu]),
            Err(error) => Err(Error { message: format!("{error}. To plan without a GPU, give its --memory"), ..error }),
        }
    }
}

fn names_one_gpu(choice: &DeviceChoice) -> bool {
    matches!(choice, DeviceChoice::Cuda(Some(_)))
}

fn is_among(device: &Device, devices: &[Device]) -> bool {
    devices.iter().any(|other| other.to_string() == device.to_string())
}
