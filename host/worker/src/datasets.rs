//! Opens a config's datasets and adapters, whether they are local or on the hub.

use std::path::Path;

use fthost_config::Settings;
use fthost_data::{Encoder, Examples, HubDataset, ReadingCost, Sources};
use fthost_files::{Files, Folder};
use fthost_protocol::Job;
use fthost_types::Result;

use crate::link::Outbox;
use fthost_hub as hub;

pub struct DatasetResolver<'a> {
    pub files: &'a Files,
    pub job: &'a Job,
    pub outbox: &'a Outbox,
}

impl DatasetResolver<'_> {
    fn on_hub(&self, dataset: &HubDataset) -> Result<(Folder, Vec<String>)> {
        hub::find_dataset(dataset, self.job.hub_models.as_deref(), self.outbox)
    }

    /// The folder of an adapter, which is downloaded first if `path` is its name on the hub.
    pub fn adapter(&self, path: &Path) -> Result<Folder> {
        hub::find_adapter(self.files, path, self.job.hub_models.as_deref(), self.outbox)
    }

    pub fn sources<'s>(&self, settings: &'s Settings) -> Result<Sources<'s>> {
        Sources::open(self.files, &settings.data, &|dataset| self.on_hub(dataset), settings.trains())
    }

    pub fn examples(&self, settings: &Settings, encoder: Result<&Encoder>) -> Result<Examples> {
        Examples::open(self.files, &settings.data, encoder, &|dataset| self.on_hub(dataset), |text| {
            self.outbox.notice(text)
        })
    }

    /// What reading the datasets takes, for a plan. A plan needs no data, so nothing is downloaded.
    pub fn reading_cost(&self, settings: &Settings) -> ReadingCost {
        let cached = |dataset: &HubDataset| hub::cached_dataset(dataset, self.job.hub_models.as_deref());
        let found = Sources::open(self.files, &settings.data, &cached, settings.trains());
        found.map_or_else(|_| Sources::cost_without_files(&settings.data), |sources| sources.reading_cost())
    }
}
