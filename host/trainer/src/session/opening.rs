//! All that a trainer's config decides, read and checked before anything on the device changes.

use std::rc::Rc;

use fthost_config::{ModelSettings, Settings};
use fthost_data::{Encoder, Examples, Tokenizer};
use fthost_protocol::{Bytes, Error, PlanReport, Result};

use super::Host;
use crate::{Blueprint, Candidate, Planner};

pub struct Opening {
    pub settings: Settings,
    pub blueprint: Blueprint,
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
        blueprint: Blueprint,
        candidate: Candidate,
    ) -> Result<Self> {
        let (data, encoder) = (&settings.data, Encoder::new(Rc::clone(tokenizer), &settings.data));
        let needed = data.template.is_some() || !data.datasets.is_empty() || !data.eval_datasets.is_empty();
        let encoder = if needed { Ok(encoder?) } else { encoder };
        let examples = Examples::open(host.files, data, |text| host.link.outbox.notice(text))?;
        Ok(Self { settings, blueprint, candidate, examples, encoder })
    }

    pub fn encoder(&self) -> Result<&Encoder> {
        self.encoder.as_ref().map_err(Error::clone)
    }

    /// What `reset` would make of `config`, in the fastest plan that fits the memory already granted.
    pub fn reopen(&self, host: &Host, tokenizer: &Rc<Tokenizer>, config: &str) -> Result<Self> {
        let settings = Settings::for_trainer(config)?;
        let held = |model: &ModelSettings| ModelSettings { adapter: None, ..model.clone() };
        let moves = |asked: &String| Some(asked) != self.settings.device.as_ref() && *asked != host.plan.device;
        if held(&settings.model) != held(&self.settings.model) || settings.device.as_ref().is_some_and(moves) {
            let keys = "model_name_or_path, model_revision, bf16, the quantization and device";
            return Err(Error::invalid(
                "bad-value",
                format!("reset keeps the loaded model, so {keys} must stay; open another trainer"),
            ));
        }
        let blueprint = Blueprint::read(host.files, self.blueprint.folder.clone(), &settings)?;
        let mut planner = Planner::new(&blueprint, &settings, host.job.target, host.job.threads)?;
        blueprint.check_adapter(planner.adapter())?;

        let Candidate { layout, offer, .. } = host.granted;
        let candidates = planner.survey(offer.bytes)?;
        let fits = |found: &&Candidate| {
            found.layout.stack <= layout.stack
                && found.offer.bytes <= offer.bytes
                && found.offer.host_bytes <= offer.host_bytes
        };
        let Some(candidate) =
            candidates.iter().filter(fits).min_by(|a, b| a.offer.cost.total_cmp(&b.offer.cost)).cloned()
        else {
            // Plans are shown in whole MiB, and the arena is exact.
            let available = offer.bytes.min(candidates[0].offer.bytes - Bytes::mib(1));
            let plan = PlanReport { device: host.plan.device.clone(), ..planner.report(&candidates, None, available)? };
            return Err(Error::over_budget(plan));
        };
        settings.notices.iter().cloned().chain(planner.notice()).for_each(|notice| host.link.outbox.notice(notice));
        drop(planner);
        Self::new(host, tokenizer, settings, blueprint, candidate)
    }
}
