//! Opens a config's datasets and adapters, whether they are local or on the hub.

use std::path::Path;

use fthost_config::Settings;
use fthost_data::{Encoder, Examples, HubDataset, ReadingCost, Sources};
use fthost_files::{Files, Folder};
use fthost_types::Result;

use crate::link::Outbox;

pub struct DatasetResolver<'a> {
    pub files: &'a Files,
    /// A server's allow-list of hub names. Without one, any name is allowed.
    pub allowed_on_hub: Option<&'a [String]>,
    pub outbox: &'a Outbox,
}

impl DatasetResolver<'_> {
    fn download(&self, dataset: &HubDataset) -> Result<(Folder, Vec<String>)> {
        fthost_hub::find_dataset(dataset, self.allowed_on_hub, self.outbox)
    }

    /// Returns the folder of an adapter. If `path` is a name on the hub, the adapter is downloaded first.
    pub fn adapter(&self, path: &Path) -> Result<Folder> {
        fthost_hub::find_adapter(self.files, path, self.allowed_on_hub, self.outbox)
    }

    /// Opens the datasets for a run, which tokenizes them all at once.
    pub fn sources<'s>(&self, settings: &'s Settings) -> Result<Sources<'s>> {
        let sources = Sources::open(self.files, &settings.data, &|dataset| self.download(dataset), settings.trains())?;
        Ok(sources.only_predicting(settings.evaluation.predicts && !settings.evaluation.at_end))
    }

    /// Opens the datasets for a trainer, which tokenizes each row when its guest asks for it.
    pub fn examples(&self, settings: &Settings, encoder: Result<&Encoder>) -> Result<Examples> {
        let notify = |text| self.outbox.notice(text);
        Examples::open(self.files, &settings.data, encoder, &|dataset| self.download(dataset), notify)
    }

    /// Returns the memory that reading the datasets takes, for a plan. A plan needs no data, so this downloads nothing.
    pub fn reading_cost(&self, settings: &Settings) -> ReadingCost {
        let cached = |dataset: &HubDataset| fthost_hub::cached_dataset(dataset, self.allowed_on_hub);
        match Sources::open(self.files, &settings.data, &cached, settings.trains()) {
            Ok(sources) => sources.reading_cost(),
            Err(_) => Sources::cost_without_files(&settings.data),
        }
    }
}
