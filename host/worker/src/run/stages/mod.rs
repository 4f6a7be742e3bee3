//! What each `stage` of a config does with its rows. The run's loop reaches its stage only through [`StageRunner`].

mod interface;
mod kto;
mod language_modeling;
mod pairs;

use fthost_config::{Settings, Stage};
use fthost_data::Datasets;
use fthost_engine::{Pretraining, Sft};

pub use self::interface::{Evaluation, MetricNames, StageRunner, StepReport};
use self::kto::KtoStage;
use self::language_modeling::LanguageModeling;
use self::pairs::PairStage;
use super::context::RunContext;
use super::reference::ReferenceScores;

/// Returns the runner of the config's stage. Only DPO and KTO read the `reference`.
pub fn create<'a>(
    run: RunContext<'a>,
    data: &'a Datasets,
    reference: ReferenceScores<'a>,
) -> Box<dyn StageRunner + 'a> {
    match run.settings.data.stage {
        Stage::Sft => Box::new(LanguageModeling::new(run, data, &Sft)),
        Stage::Pt => Box::new(LanguageModeling::new(run, data, &Pretraining)),
        Stage::Dpo | Stage::Rm => Box::new(PairStage { run, data, reference }),
        Stage::Kto => Box::new(KtoStage { run, data, reference }),
    }
}

/// Returns the names of the metrics that the config's stage will produce.
pub fn metric_names(settings: &Settings) -> MetricNames {
    match settings.data.stage {
        Stage::Sft | Stage::Pt => language_modeling::metric_names(settings),
        Stage::Dpo | Stage::Rm => pairs::metric_names(settings),
        Stage::Kto => kto::metric_names(),
    }
}
