//! All that a trainer's config decides. It is read and checked before anything on the device changes, so a `reset` that
//! is refused leaves the trainer as it was.

use std::rc::Rc;

use fthost_config::Settings;
use fthost_data::{Encoder, Examples, Tokenizer};
use fthost_engine::{Lora, Plan};
use fthost_files::normalize_folder_name;
use fthost_types::{Advice, AvailableMemory, Bytes, Error, PlanReport, Reason, Result};

use crate::context::JobContext;
use crate::model_files::{ModelFiles, TokenSource, describe_rope_scaling};
use crate::planning::PlanInputs;

/// What lasts for as long as the worker does, through every `reset`.
pub struct TrainerContext<'a> {
    pub worker: &'a JobContext<'a>,
    /// The plan whose arena the worker holds.
    pub granted: &'a Plan,
    pub report: &'a PlanReport,
    pub tokenizer: Rc<Tokenizer>,
}

pub struct TrainerConfig {
    pub settings: Settings,
    pub model_files: ModelFiles,
    pub lora: Lora,
    /// The plan of this config, which fits inside the granted one.
    pub plan: Plan,
    pub examples: Examples,
    /// A trainer that only works with token ids needs no template. So a failure is reported only to a call that does.
    encoder: Result<Encoder>,
}

impl TrainerConfig {
    pub fn new(
        context: &TrainerContext,
        settings: Settings,
        model_files: ModelFiles,
        mut lora: Lora,
        plan: Plan,
    ) -> Result<Self> {
        let outbox = context.worker.outbox();
        let data = &model_files.origin.data_settings(&settings.data, Some(&model_files.base), outbox);
        let encoder = Encoder::new(Rc::clone(&context.tokenizer), data);
        let needs_encoder = data.template.is_some() || !data.datasets.is_empty() || !data.eval_datasets.is_empty();
        let encoder = if needs_encoder { Ok(encoder?) } else { encoder };
        let examples = context.worker.resolver().examples(&settings, encoder.as_ref().map_err(Error::clone))?;
        if settings.trains() {
            let template =
                encoder.as_ref().ok().filter(|_| needs_encoder || settings.trained_modules.trainable_tokens.is_some());
            let source = TokenSource { tokenizer: &context.tokenizer, encoder: template };
            outbox.notices(model_files.choose_tokens(&mut lora, &settings, source)?);
        }
        Ok(Self { settings, model_files, lora, plan, examples, encoder })
    }

    pub fn encoder(&self) -> Result<&Encoder> {
        self.encoder.as_ref().map_err(Error::clone)
    }

    /// Reads the config that a `reset` gives. It keeps the loaded model and tokenizer, and the granted memory.
    pub fn for_reset(&self, context: &TrainerContext, config_text: &str) -> Result<Self> {
        let worker = context.worker;
        let settings = Settings::for_trainer(config_text)?.with_world_size(worker.job.devices);
        self.check_same_model(&settings, &context.report.device)?;
        if settings.memory_budget != self.settings.memory_budget {
            let notice = "memory_budget ignored: reset keeps the memory that the trainer was opened with";
            worker.outbox().notice(notice.to_owned());
        }
        let resolver = worker.resolver();
        let mut model_files = ModelFiles::read(&resolver, self.model_files.folder.clone(), &settings)?;
        self.check_same_rope(&model_files)?;
        model_files.reading_cost = resolver.reading_cost(&settings);
        model_files.origin.vocabulary.keep_rows_of(&self.model_files.origin.vocabulary)?;
        // A new adapter's whole modules and token rows start from the base, so that must be the one that is loaded. The
        // one just read may have grown from another seed, or have merged files that were replaced since.
        model_files.base = Rc::clone(&self.model_files.base);
        model_files.origin.keep_tokenizer_of(&self.model_files.origin);
        model_files.tokenizer_bytes = self.model_files.tokenizer_bytes;

        let inputs = PlanInputs::new(worker.job, &settings, &model_files)?;
        let plan = fastest_plan_within_grant(context, &inputs, &model_files)?;
        worker.outbox().notices(settings.notices.clone());
        worker.outbox().notices(model_files.config_notices(&settings, &inputs.lora.layout));
        let lora = inputs.lora;
        Self::new(context, settings, model_files, lora, plan)
    }

    /// Refuses another extension of the context, which follows from `rope_scaling`, `cutoff_len` and the adapter.
    fn check_same_rope(&self, asked: &ModelFiles) -> Result<()> {
        let [loaded, asked] = [&self.model_files, asked].map(|files| files.base.spec.rope_extension);
        if asked == loaded {
            return Ok(());
        }
        let [loaded, asked] = [loaded, asked].map(describe_rope_scaling);
        let found = format!("reset keeps the loaded model, so rope_scaling must stay {loaded}, and not become {asked}");
        Err(Error::invalid(Reason::BadValue, format!("{found}; open another trainer")))
    }

    /// Refuses settings that would need the model to be loaded again. `devices` names the devices that it is on.
    fn check_same_model(&self, settings: &Settings, devices: &str) -> Result<()> {
        let asked = &settings.model;
        let loaded = &self.settings.model;
        let is_elsewhere = |asked: &Vec<_>| Some(asked) != self.settings.devices.as_ref() && asked.join(",") != devices;
        let changes = [
            (
                "model_name_or_path",
                normalize_folder_name(&asked.name_or_path) != normalize_folder_name(&loaded.name_or_path),
            ),
            ("model_revision", asked.revision != loaded.revision),
            ("bf16", asked.precision != loaded.precision),
            ("quantization_bit", asked.bits != loaded.bits),
            ("double_quantization", asked.double_quantization != loaded.double_quantization),
            ("each adapter that is merged", asked.merged != loaded.merged),
            ("offload", asked.offload != loaded.offload),
            ("device", settings.devices.as_ref().is_some_and(is_elsewhere)),
        ];
        let Some((key, _)) = changes.iter().find(|(_, differs)| *differs) else { return Ok(()) };
        let message = format!("reset keeps the loaded model, so {key} must stay; open another trainer");
        Err(Error::invalid(Reason::BadValue, message))
    }
}

fn fastest_plan_within_grant(context: &TrainerContext, inputs: &PlanInputs, model_files: &ModelFiles) -> Result<Plan> {
    let granted = context.granted;
    let mut planner = inputs.planner()?;
    model_files.check_adapter(&inputs.lora.layout)?;
    let plans = planner.all_plans(granted.offer.bytes)?;
    let fits = |plan: &&Plan| {
        plan.layout.stack <= granted.layout.stack
            && plan.layout.offload <= granted.layout.offload
            && plan.offer.bytes <= granted.offer.bytes
            && plan.offer.host_bytes <= granted.offer.host_bytes
    };
    if let Some(fastest) = plans.iter().filter(fits).min_by(|a, b| a.offer.cost.total_cmp(&b.offer.cost)) {
        return Ok(fastest.clone());
    }

    // Plans are shown in whole MiB, while arenas are exact. The refusal must still show less than is needed.
    let leanest = &plans[0];
    let available = AvailableMemory {
        device: granted.offer.bytes.min(leanest.offer.bytes - Bytes::mib(1)),
        host: granted.offer.host_bytes,
        disk: granted.offer.disk_bytes,
    };
    let mut report = inputs.report(&planner, None, leanest, available)?;
    report.device = context.report.device.clone();
    let fixed_by_loading = ["bf16", "quantization", "offload"];
    report.advice.retain(|advice| !fixed_by_loading.iter().any(|key| advice.change.contains(key)));
    report.advice.push(Advice::new("opening another trainer".to_owned(), &leanest.offer));
    Err(Error::over_budget(report))
}
