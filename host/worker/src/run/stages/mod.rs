//! What each `stage` of a config does with its rows. The run's loop reaches its stage only through [`StageRunner`].

mod interface;
mod language_modeling;

use fthost_config::{Settings, Stage};
use fthost_data::Datasets;
use fthost_engine::{Pretraining, Sft};

pub use self::interface::{Evaluation, MetricNames, StageRunner, StepReport};
use self::language_modeling::LanguageModeling;
use super::context::RunContext;

/// Returns the runner of the config's stage.
pub fn create<'a>(run: RunContext<'a>, data: &'a Datasets) -> Box<dyn StageRunner + 'a> {
    match run.settings.data.stage {
        Stage::Sft | Stage::Dpo | Stage::Kto | Stage::Rm => Box::new(LanguageModeling::new(run, data, &Sft)),
        Stage::Pt => Box::new(LanguageModeling::new(run, data, &Pretraining)),
    }
}

/// Returns the names of the metrics that the config's stage will produce.
pub fn metric_names(settings: &Settings) -> MetricNames {
    match settings.data.stage {
        Stage::Sft | Stage::Pt | Stage::Dpo | Stage::Kto | Stage::Rm => language_modeling::metric_names(settings),
    }
}
