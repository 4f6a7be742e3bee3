//! `report_to: tensorboard`: a file of TFRecords, each an `Event`, under the tags that transformers uses.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::UNIX_EPOCH;

use fthost_engine::Metrics;
use fthost_files::Files;
use fthost_types::{Error, Result};
use prost::Message;

/// The fields of `event.proto` and `summary.proto` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

pub struct EventFile {
    file: File,
    /// The file's path, for messages.
    path: String,
}

fn unix_time() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// A metric named `eval_x` has the tag `eval/x`, and any other metric `x` has the tag `train/x`.
fn tag(metric: &str) -> String {
    match metric.strip_prefix("eval_") {
        Some(rest) => format!("eval/{rest}"),
        None => format!("train/{metric}"),
    }
}

/// TFRecord's checksum: a CRC-32C, rotated and offset.
fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

impl EventFile {
    /// Starts a new TensorBoard run, in a folder of its own under `runs`.
    pub fn create(files: &Files, runs: &Path) -> Result<Self> {
        let stamp = format!("{}.{}", unix_time() as u64, std::process::id());
        let folder = runs.join(&stamp);
        let name = format!("events.out.tfevents.{stamp}");
        let events = Self { file: files.create(&folder, &name)?, path: folder.join(name).display().to_string() };
        events.append(Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() })?;
        Ok(events)
    }

    pub fn write(&self, step: u64, metrics: &Metrics) -> Result<()> {
        let scalar = |(name, value): (&String, &f64)| Scalar { tag: tag(name), simple_value: Some(*value as f32) };
        let summary = Summary { values: metrics.iter().map(scalar).collect() };
        self.append(Event { step, summary: Some(summary), ..Event::default() })
    }

    fn append(&self, event: Event) -> Result<()> {
        let data = Event { wall_time: unix_time(), ..event }.encode_to_vec();
        let len = (data.len() as u64).to_le_bytes();
        let record = [&len[..], &masked_crc(&len), &data, &masked_crc(&data)].concat();
        (&self.file).write_all(&record).map_err(|cause| Error::io(&self.path, &cause))
    }
}
