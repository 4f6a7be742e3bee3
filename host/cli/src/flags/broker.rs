//! The devices, the launcher and the broker that the flags ask for.

use std::sync::Arc;

use fthost_broker::{Broker, Device, DeviceChoice, Options, Report, Slurm};
use fthost_config::Document;
use fthost_protocol::{BackendKind, Task};
use fthost_types::{Error, Grants, Reason, Result};

use super::{Flags, Launcher, SlurmFlags};
use crate::display::Display;
use crate::interrupt::Interrupts;

impl Flags {
    pub async fn broker(&self, grants: Grants, observer: Arc<Display>, task: Task) -> Result<Broker> {
        let print_line = &|line: &str| observer.print_line(line);
        let (devices, slurm) = match self.launcher {
            Launcher::Local => (self.devices(task, print_line).await?, None),
            Launcher::Slurm => (self.slurm_devices(print_line)?, Some(self.slurm(print_line)?)),
        };
        self.broker_on(devices, slurm, grants, observer)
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
            usual_devices: self.device.len(),
            slurm,
            memory: self.memory,
            host_memory: None,
            grants,
            hub_models: None,
            backend: self.engine(),
            threads: self.threads,
            observer,
        })
    }

    /// Has a worker on this machine's CPU show data, or export.
    pub async fn run_one_shot_task(&self, task: Task, config: String) -> Result<Report> {
        let mut config = Document::parse(&config)?;
        let broker = self.broker_on(vec![Device::Cpu], None, Grants::Everything, Display::new(false))?;
        config.set("device=null")?;
        Interrupts::new(self.timeout)?.guard_and_close(&broker, broker.perform(task, config.to_string())).await
    }

    fn slurm(&self, print_line: &dyn Fn(&str)) -> Result<Slurm> {
        let SlurmFlags { partition, account, time, slurm_option, node_binary } = &self.slurm;
        let named = [("partition", partition), ("account", account), ("time", time)].into_iter();
        let named = named.filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)));
        let options: Vec<_> = named.chain(slurm_option.iter().cloned()).collect();
        if let Some(word) = options.iter().find(|option| !option.starts_with('-')) {
            return Err(Error::invalid(
                Reason::Usage,
                format!("--slurm-option: found {word:?}; expected one like --qos=long"),
            ));
        } else if Slurm::is_in_allocation() && !options.is_empty() {
            print_line(&format!("notice: {} ignored: the workers start in this allocation", options.join(", ")));
        }
        Slurm::new(options, node_binary.clone())
    }

    fn slurm_devices(&self, print_line: &dyn Fn(&str)) -> Result<Vec<Device>> {
        let is_gpu = |choice: &DeviceChoice| match choice {
            DeviceChoice::Auto => self.engine() == BackendKind::Native && Slurm::allocation_has_cards(),
            choice => *choice != DeviceChoice::Cpu,
        };
        let uses_gpus = is_gpu(&self.device[0]);
        if self.device.iter().any(|choice| is_gpu(choice) != uses_gpus) {
            return Err(Error::invalid(Reason::Usage, "--launcher slurm takes devices of one kind, such as cuda,cuda"));
        } else if self.engine() == BackendKind::Candle {
            return Err(Error::invalid(Reason::Usage, "--engine candle has no plan to ask Slurm for"));
        } else if self.device.contains(&DeviceChoice::Auto) {
            print_line(if uses_gpus { "device: cuda" } else { "device: cpu; `--device cuda` asks Slurm for a card" });
        } else if self.device.iter().any(|choice| matches!(choice, DeviceChoice::Cuda(Some(_)))) {
            print_line("notice: Slurm chooses the cards, so only their count in --device matters");
        }
        Ok(vec![if uses_gpus { Device::AnyCard } else { Device::Cpu }; self.device.len()])
    }

    /// One for each of `--device`, and then any others that those grant. To plan needs no card, if `--memory`
    /// says how much to plan for.
    pub async fn devices(&self, task: Task, print_line: &dyn Fn(&str)) -> Result<Vec<Device>> {
        let mut choices = self.device.clone();
        let mut devices = Vec::<Device>::new();
        let mut others = Vec::new();
        // Those with a number go first, so that no other takes their card.
        choices.sort_by_key(|choice| !matches!(choice, DeviceChoice::Cuda(Some(_))));
        // The CPU can be several devices, and a card only one.
        let is_among =
            |device: &Device, all: &[Device]| all.iter().any(|other| other.to_string() == device.to_string());
        for choice in choices {
            let choice = match (self.engine(), choice) {
                (BackendKind::Candle, DeviceChoice::Cuda(_)) => {
                    return Err(Error::invalid(Reason::Usage, "--engine candle runs on the CPU only"));
                }
                (BackendKind::Candle, _) => DeviceChoice::Cpu,
                (BackendKind::Native, choice) => choice,
            };
            let quiet = |line: &str| (self.device.len() == 1).then_some(line).into_iter().for_each(print_line);
            let mut granted = self.granted(choice, task, &quiet).await?.into_iter();
            let open = granted.find(|device| !matches!(device, Device::Card(_)) || !is_among(device, &devices));
            let open = open.or((task == Task::Plan && self.memory.is_some()).then_some(Device::AnyCard));
            devices.push(open.ok_or_else(|| {
                Error::invalid(
                    Reason::NoDevice,
                    format!("--device: no card is left for another {choice}; each counts once"),
                )
            })?);
            others.extend(granted);
        }
        for other in others {
            if !is_among(&other, &devices) {
                devices.push(other);
            }
        }
        Ok(devices)
    }

    async fn granted(&self, choice: DeviceChoice, task: Task, print_line: &dyn Fn(&str)) -> Result<Vec<Device>> {
        match (Device::choose(choice).await, self.memory) {
            (Ok((devices, explanation)), _) => {
                explanation.iter().for_each(|line| print_line(line));
                Ok(devices)
            }
            (Err(_), Some(_)) if task == Task::Plan => Ok(vec![Device::AnyCard]),
            (Err(error), None) if task == Task::Plan => {
                Err(Error { message: format!("{error}. To plan without a card, give its --memory"), ..error })
            }
            (Err(error), _) => Err(error),
        }
    }
}
