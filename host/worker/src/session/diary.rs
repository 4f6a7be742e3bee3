//! `log`: a guest's own figures, in the log, the plots and the events of `output_dir`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use fthost_config::OutputSettings;
use fthost_files::{Files, OutputDir};
use fthost_protocol::Event;
use fthost_types::{Error, Result};
use serde_json::json;

use super::Session;
use crate::output::journal::{LOG, clock};
use crate::output::plot::Curve;
use crate::output::tensorboard::Events;

const MAX_PLOTS: usize = 16;
const DRAW_EVERY: Duration = Duration::from_secs(10);

pub struct Diary {
    pub output: OutputDir,
    log: File,
    events: Option<Events>,
    /// By the name of its file. None if the config says `plot_loss: false`.
    curves: Option<BTreeMap<String, Curve>>,
    started: Instant,
    drawn: Option<Instant>,
}

impl Diary {
    /// An earlier log is added to, unless the config says to overwrite it.
    fn open(files: &Files, settings: &OutputSettings) -> Result<Self> {
        let output = OutputDir::create(files, &settings.dir).map_err(|error| error.at("output_dir"))?;
        let log = if settings.overwrite { output.start_file(LOG) } else { output.continue_file(LOG) }?;
        let events = settings.tensorboard.as_ref().map(|runs| Events::create(files, runs)).transpose()?;
        let curves = (settings.plot_loss != Some(false)).then(BTreeMap::new);
        let now = Instant::now();
        Ok(Self { output, log, events, curves, started: now, drawn: None })
    }

    /// Returns whether every figure has a plot, if any has.
    fn add(&mut self, step: u64, metrics: &BTreeMap<String, f64>) -> Result<bool> {
        let mut line = json!(metrics);
        line["current_steps"] = step.into();
        line["elapsed_time"] = clock(self.started.elapsed().as_secs_f64()).into();
        self.log
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| Error::io(self.output.place(LOG), &cause))?;
        if let Some(events) = &self.events {
            let tag = |key: &str| {
                key.strip_prefix("eval_").map_or_else(|| format!("train/{key}"), |rest| format!("eval/{rest}"))
            };
            let scalars = metrics.iter().map(|(key, value)| (tag(key), *value));
            events.write_scalars(step, scalars).map_err(|cause| Error::io(&events.place, &cause))?;
        }

        let Some(curves) = &mut self.curves else { return Ok(true) };
        let mut all_drawn = true;
        for (key, value) in metrics {
            let name = format!("training_{}.png", key.replace(|letter: char| !letter.is_alphanumeric(), "_"));
            match curves.len() < MAX_PLOTS || curves.contains_key(&name) {
                true => curves.entry(name).or_insert_with(|| Curve::new(key)).add(step, *value),
                false => all_drawn = false,
            }
        }
        Ok(all_drawn)
    }

    fn draw(&mut self) -> Result<()> {
        let staging = self.output.stage(None)?;
        self.curves.iter().flatten().try_for_each(|(name, curve)| staging.write(name, |out| curve.write_png(out)))?;
        self.drawn = Some(Instant::now());
        staging.publish()
    }
}

impl Session<'_> {
    /// The entry belongs to the trainer's step, unless it has a `step` of its own.
    pub(super) fn log(&mut self, mut metrics: BTreeMap<String, f64>) -> Result<()> {
        let link = self.host.link;
        let step = metrics.remove("step").map_or(self.step, |step| step as u64);
        let diary = match &mut self.diary {
            Some(diary) => diary,
            absent => absent.insert(Diary::open(self.host.files, &self.opening.settings.output)?),
        };
        let is_due = diary.drawn.is_none_or(|drawn| drawn.elapsed() >= DRAW_EVERY);
        if !diary.add(step, &metrics)? && is_due {
            link.outbox.notice(format!("only the first {MAX_PLOTS} logged keys are plotted"));
        }
        link.outbox.event(Event::Metrics { step, metrics });
        if is_due { link.uninterrupted(|| diary.draw()) } else { Ok(()) }
    }

    pub(super) fn close_diary(&mut self) -> Result<()> {
        self.diary.take().map_or(Ok(()), |mut diary| self.host.link.uninterrupted(|| diary.draw()))
    }
}
