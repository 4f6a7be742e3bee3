//! Finds a config's datasets, and downloads those on the hub. One that was downloaded is never asked for again.

use std::fs;
use std::path::PathBuf;

use fthost_config::Settings;
use fthost_data::{Examples, HubDataset, ReadingCost, Sources};
use fthost_files::{Files, Folder};
use fthost_protocol::{Error, Grants, Job, Result};
use serde_json::json;

use crate::download;
use crate::hub::{check_allowed, is_plain};
use crate::link::Outbox;

pub struct Library<'a> {
    pub files: &'a Files,
    pub job: &'a Job,
    pub outbox: &'a Outbox,
}

fn repository(wanted: &HubDataset) -> PathBuf {
    hf_hub::resolve_cache_dir().join(format!("datasets--{}", wanted.name.replace('/', "--")))
}

/// Where the commit and the files of a whole download are written down.
fn receipt(wanted: &HubDataset) -> PathBuf {
    repository(wanted).join(format!("fthost-{:08x}.json", crc32c::crc32c(json!(wanted).to_string().as_bytes())))
}

fn cached(wanted: &HubDataset) -> Result<(Folder, Vec<String>)> {
    let everything = Files::new(Grants::Everything);
    let (commit, names): (String, Vec<String>) = everything.open(&receipt(wanted))?.json("bad-dataset")?;
    let folder = everything.folder(&repository(wanted).join("snapshots").join(commit))?;
    names.iter().try_for_each(|name| folder.open(name).map(drop)).map(|()| (folder, names))
}

pub fn write_receipt(wanted: &HubDataset, commit: &str, names: &[String]) -> Result<()> {
    fs::write(receipt(wanted), json!([commit, names]).to_string())
        .map_err(|cause| Error::io(receipt(wanted).display(), &cause))
}

impl Library<'_> {
    fn on_hub(&self, wanted: &HubDataset, may_download: bool) -> Result<(Folder, Vec<String>)> {
        if !is_plain(&wanted.name) || wanted.name.contains("--") || wanted.name.matches('/').count() > 1 {
            return Err(Error::invalid(
                "bad-dataset",
                format!("{:?} is not the name of a dataset on the hub", wanted.name),
            ));
        }
        let name = format!("{}{}", download::DATASETS, wanted.name);
        check_allowed(&name, self.job.hub_models.as_deref())?;
        cached(wanted).or_else(|absent| match may_download {
            true => download::fetch(&name, "main", [json!(wanted).to_string().as_str()], self.outbox)
                .and_then(|()| cached(wanted)),
            false => Err(absent),
        })
    }

    pub fn sources<'s>(&self, settings: &'s Settings) -> Result<Sources<'s>> {
        Sources::open(self.files, &settings.data, &|wanted| self.on_hub(wanted, true), settings.trains())
    }

    pub fn examples(&self, settings: &Settings) -> Result<Examples> {
        Examples::open(self.files, &settings.data, &|wanted| self.on_hub(wanted, true), |text| self.outbox.notice(text))
    }

    /// For a plan, which needs no data.
    pub fn reading_cost(&self, settings: &Settings) -> ReadingCost {
        let found = Sources::open(self.files, &settings.data, &|wanted| self.on_hub(wanted, false), settings.trains());
        found.map(|sources| sources.reading_cost()).unwrap_or_default()
    }
}
