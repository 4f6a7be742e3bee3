//! `report_to: tensorboard`: a file of TFRecords, each an `Event`, under the tags that transformers uses.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use fthost_files::Files;
use fthost_protocol::LogEntry;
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

pub struct Events {
    file: File,
    pub place: String,
}

fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Events {
    /// Starts a run of its own under `runs`.
    pub fn create(files: &Files, runs: &Path) -> Result<Self> {
        let stamp = format!("{}.{}", now() as u64, std::process::id());
        let folder = runs.join(&stamp);
        let name = format!("events.out.tfevents.{stamp}");
        let events = Self { file: files.create(&folder, &name)?, place: folder.join(name).display().to_string() };
        let version = Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() };
        events.append(version).map_err(|cause| Error::io(&events.place, &cause))?;
        Ok(events)
    }

    pub fn write(&self, entry: LogEntry) -> io::Result<()> {
        let (step, scalars) = match entry {
            LogEntry::Train(entry) => (
                entry.step,
                vec![
                    ("train/loss", entry.loss),
                    ("train/grad_norm", entry.grad_norm),
                    ("train/learning_rate", entry.learning_rate),
                    ("train/epoch", entry.epoch),
                ],
            ),
            LogEntry::Eval(entry) => {
                (entry.step, vec![("eval/loss", entry.eval_loss), ("eval/runtime", entry.eval_runtime)])
            }
        };
        self.write_scalars(step, scalars.into_iter().map(|(tag, value)| (tag.to_owned(), value)))
    }

    pub fn write_scalars(&self, step: u64, scalars: impl Iterator<Item = (String, f64)>) -> io::Result<()> {
        let scalar = |(tag, value): (String, f64)| Scalar { tag, simple_value: Some(value as f32) };
        let summary = Summary { values: scalars.map(scalar).collect() };
        self.append(Event { step, summary: Some(summary), ..Event::default() })
    }

    fn append(&self, event: Event) -> io::Result<()> {
        let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
        let data = Event { wall_time: now(), ..event }.encode_to_vec();
        let len = (data.len() as u64).to_le_bytes();
        (&self.file).write_all(&[&len[..], &checksum(&len), &data, &checksum(&data)].concat())
    }
}
