//! A whole run, from a granted plan to saved results.

use fthost_backend::Device;
use fthost_config::Settings;
use fthost_data::Datasets;
use fthost_files::{Files, OutputDir};
use fthost_model::ADAPTER_WEIGHTS;
use fthost_protocol::{Event, Job, LogEntry, Outcome};
use fthost_types::{Error, ErrorCode, PlanReport, Reason, Result};

use crate::datasets::DatasetResolver;
use crate::feed::DataLoader;
use crate::identity::RunFingerprint;
use crate::link::Link;
use crate::orders::Order;
use crate::output::checkpoints::CheckpointManager;
use crate::output::results::{self, Results};
use crate::resume::Start;
use crate::schedule::Schedule;
use crate::team::ProcessGroup;
use crate::training::Training;
use crate::{Candidate, ModelFiles, TrainState, devices, process};

#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub link: &'a Link,
    pub team: &'a ProcessGroup<'a>,
    pub job: &'a Job,
    pub files: &'a Files,
    pub settings: &'a Settings,
    pub blueprint: &'a ModelFiles,
    pub candidate: &'a Candidate,
    pub plan: &'a PlanReport,
}

impl Run<'_> {
    pub fn execute(&self, mut start: Start) -> Result<Outcome> {
        let Self { link, files, settings, blueprint, plan, .. } = *self;
        let sources = DatasetResolver { files, job: self.job, outbox: &link.outbox }.sources(settings)?.for_run()?;
        let device = devices::commit(self.job, self.candidate, link, self.team)?;

        let config = &blueprint.model.config;
        let encoder = blueprint.encoder(&settings.data, &link.outbox)?;
        link.outbox.notices(blueprint.untrained_markers(&encoder, &settings.data)?);
        if settings.export.dir.is_some() || settings.export.gguf.is_some() {
            link.outbox.notice("export_dir and export_gguf ignored: only `fthost export` exports".to_owned());
        }
        let data = sources.tokenize(&encoder, config.vocab_size(), |text| link.outbox.notice(text))?;
        let results = Results::new(settings, plan, blueprint, Some(&encoder))?;
        drop(encoder);
        process::release_code();
        let earlier = start.resumed.as_ref().map(|resumed| resumed.standing(data.train.rows()));
        let schedule = Schedule::new(settings, data.train.rows(), earlier.as_ref());
        let mut identity = RunFingerprint::new(settings, config, &data, &schedule);
        // Once now, since loading a large model takes a while, and once when its weights are known.
        start.resumed.iter().try_for_each(|resumed| resumed.check(&identity, settings, schedule.total_steps))?;
        let learner = self.load(device)?;
        identity.add_loaded(&learner);
        start.resumed.iter().try_for_each(|resumed| resumed.check(&identity, settings, schedule.total_steps))?;

        self.team.agree("rows", format!("{:016x}", data.train.totals.hash ^ data.eval.totals.hash.rotate_left(1)))?;
        self.team.agree("weights", format!("{:016x}", learner.decoder.weights_hash))?;
        if !self.team.leads() {
            self.follow(device, learner, &data)?;
            link.outbox.notices(device.take_notices());
            return Ok(self.outcome());
        }

        let output = match start.output.take() {
            Some(output) => output,
            None => self.create_output()?,
        };
        let outcome = match settings.trains() {
            false => self.evaluate_only(device, &learner, &data, &output),
            true => Training {
                run: self,
                data: &data,
                schedule: &schedule,
                identity: &identity,
                output: &output,
                results: &results,
            }
            .execute(device, learner, start),
        };
        link.outbox.notices(device.take_notices());
        outcome.and_then(|outcome| self.order(Order::Finish).map(|()| outcome))
    }

    /// That of a run that has done nothing.
    pub fn outcome(&self) -> Outcome {
        Outcome {
            planned_bytes: self.plan.planned_bytes,
            peak_bytes: process::peak_resident(),
            output_dir: self.settings.output.dir.display().to_string(),
            ..Outcome::default()
        }
    }

    /// The folder was absent at the start, so any result in it now is another run's.
    fn create_output(&self) -> Result<OutputDir> {
        let output =
            OutputDir::create(self.files, &self.settings.output.dir).map_err(|error| error.at("output_dir"))?;
        if !self.settings.output.overwrite
            && (output.contains(ADAPTER_WEIGHTS) || !CheckpointManager::read(&output)?.checkpoints.is_empty())
        {
            let message =
                format!("{}: was written to while this run started; give each run its own output_dir", output.folder);
            return Err(Error::invalid(Reason::OutputInUse, message));
        }
        Ok(output)
    }

    fn load(&self, device: &mut Device) -> Result<TrainState> {
        self.blueprint.model.check_tie()?;
        let learner = TrainState::load(device, self.blueprint, self.settings)?;
        self.blueprint.check_adapter(&learner.adapter)?;
        self.link.outbox.notices(self.blueprint.unused(&learner.decoder));
        Ok(learner)
    }

    /// It leaves any adapter in `output` as it is.
    fn evaluate_only(
        &self,
        device: &mut Device,
        learner: &TrainState,
        data: &Datasets,
        output: &OutputDir,
    ) -> Result<Outcome> {
        let Some(entry) = DataLoader::new(self, data).evaluate(device, learner, 0, 0.0)? else {
            return Err(Error::new(
                ErrorCode::Cancelled,
                Reason::Cancelled,
                "the evaluation was stopped before its end",
            ));
        };
        self.link.outbox.event(Event::Log(LogEntry::Eval(entry)));
        let outcome = Outcome { eval_loss: Some(entry.eval_loss), ..self.outcome() };
        let is_evaluated = self.settings.model.adapter.as_ref().is_some_and(|path| output.is_at(self.files, path));
        let holds_other = output.contains(ADAPTER_WEIGHTS) && !is_evaluated;
        if holds_other {
            let dir = &outcome.output_dir;
            let kept = !self.settings.output.overwrite;
            let figures = if kept { "stay as they are" } else { "are replaced" };
            self.link.outbox.notice(format!(
                "the adapter in {dir} was not the one evaluated, and the figures there {figures}; \
                 to evaluate it, set `adapter_name_or_path: {dir}`"
            ));
            if kept {
                return Ok(outcome);
            }
        }
        self.link.uninterrupted(|| {
            let staging = output.stage(None)?;
            let trained = results::earlier_figures(output).filter(|_| !holds_other);
            results::stage_figures(&staging, self.settings.data.stage, trained.as_ref(), Some(entry))?;
            staging.publish()
        })?;
        Ok(outcome)
    }
}
