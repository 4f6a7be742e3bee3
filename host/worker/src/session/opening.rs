//! All that a trainer's config decides, read and checked before anything on the device changes.

use std::rc::Rc;

use fthost_config::Settings;
use fthost_data::{Encoder, Examples, Tokenizer};
use fthost_files::tidy;
use fthost_types::{Advice, AvailableMemory, Bytes, Error, PlanReport, Reason, Result};

use super::Host;
use crate::datasets::DatasetResolver;
use crate::{Candidate, ModelFiles, Planner};

pub struct Opening {
    pub settings: Settings,
    pub blueprint: ModelFiles,
    pub candidate: Candidate,
    pub examples: Examples,
    /// A trainer that only sees ids needs no template.
    encoder: Result<Encoder>,
}

impl Opening {
    pub fn new(
        host: &Host,
        tokenizer: &Rc<Tokenizer>,
        settings: Settings,
        blueprint: ModelFiles,
        candidate: Candidate,
    ) -> Result<Self> {
        let data = &blueprint.origin.data_settings(&settings.data, Some(&blueprint.model), &host.link.outbox);
        let encoder = Encoder::new(Rc::clone(tokenizer), data);
        let needed = data.template.is_some() || !data.datasets.is_empty() || !data.eval_datasets.is_empty();
        let encoder = if needed { Ok(encoder?) } else { encoder };
        let library = DatasetResolver { files: host.files, job: host.job, outbox: &host.link.outbox };
        let examples = library.examples(&settings, encoder.as_ref().map_err(Error::clone))?;
        if let Some(encoder) = encoder.as_ref().ok().filter(|_| needed && settings.trains()) {
            host.link.outbox.notices(blueprint.untrained_markers(encoder, data)?);
        }
        Ok(Self { settings, blueprint, candidate, examples, encoder })
    }

    pub fn encoder(&self) -> Result<&Encoder> {
        self.encoder.as_ref().map_err(Error::clone)
    }

    /// What `reset` would make of `config`, in the fastest plan that fits the memory already granted.
    pub fn reopen(&self, host: &Host, tokenizer: &Rc<Tokenizer>, config: &str) -> Result<Self> {
        let settings = Settings::for_trainer(config)?.on_devices(host.job.devices);
        let asked = &settings.model;
        let held = &self.settings.model;
        let moves =
            |asked: &Vec<_>| Some(asked) != self.settings.devices.as_ref() && asked.join(",") != host.plan.device;
        let changes = [
            ("model_name_or_path", tidy(&asked.name_or_path) != tidy(&held.name_or_path)),
            ("model_revision", asked.revision != held.revision),
            ("bf16", asked.precision != held.precision),
            ("quantization_bit", asked.bits != held.bits),
            ("double_quantization", asked.double_quantization != held.double_quantization),
            ("each adapter that is merged", asked.merged != held.merged),
            ("offload", asked.offload != held.offload),
            ("device", settings.devices.as_ref().is_some_and(moves)),
        ];
        if let Some((key, _)) = changes.iter().find(|(_, differs)| *differs) {
            return Err(Error::invalid(
                Reason::BadValue,
                format!("reset keeps the loaded model, so {key} must stay; open another trainer"),
            ));
        } else if settings.memory_budget != self.settings.memory_budget {
            host.link
                .outbox
                .notice("memory_budget ignored: reset keeps the memory that the trainer was opened with".to_owned());
        }
        let library = DatasetResolver { files: host.files, job: host.job, outbox: &host.link.outbox };
        let mut blueprint = ModelFiles::read(|path| library.adapter(path), self.blueprint.folder.clone(), &settings)?;
        blueprint.reading = library.reading_cost(&settings);
        blueprint.origin.keep_tokenizer_of(&self.blueprint.origin);
        blueprint.tokenizer_bytes = self.blueprint.tokenizer_bytes;
        let mut planner = Planner::new(&blueprint, &settings, host.job.device_kind, host.job.threads)?;
        blueprint.check_adapter(planner.adapter())?;

        let Candidate { layout, offer, .. } = host.granted;
        let candidates = planner.survey(offer.bytes)?;
        let fits = |found: &&Candidate| {
            found.layout.stack <= layout.stack
                && found.layout.offload <= layout.offload
                && found.offer.bytes <= offer.bytes
                && found.offer.host_bytes <= offer.host_bytes
        };
        let Some(candidate) =
            candidates.iter().filter(fits).min_by(|a, b| a.offer.cost.total_cmp(&b.offer.cost)).cloned()
        else {
            // Plans are shown in whole MiB, and the arena is exact.
            let device = offer.bytes.min(candidates[0].offer.bytes - Bytes::mib(1));
            let room = AvailableMemory { device, host: offer.host_bytes, disk: offer.disk_bytes };
            let mut plan = PlanReport { device: host.plan.device.clone(), ..planner.report(&candidates, None, room)? };
            plan.advice
                .retain(|advice| !["bf16", "quantization", "offload"].iter().any(|held| advice.change.contains(held)));
            plan.advice.push(Advice::new("opening another trainer".to_owned(), &candidates[0].offer));
            return Err(Error::over_budget(plan));
        };
        host.link.outbox.notices(settings.notices.iter().cloned().chain(planner.notice()));
        drop(planner);
        Self::new(host, tokenizer, settings, blueprint, candidate)
    }
}
