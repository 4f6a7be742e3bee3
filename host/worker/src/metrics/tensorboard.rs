//! `report_to: tensorboard`: a file of TFRecords, each an `Event`, under the tags that transformers uses.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::UNIX_EPOCH;

use fthost_engine::Metrics;
use fthost_files::Files;
use fthost_types::{Error, Result};
use prost::Message;

use super::logger::Texts;

/// `DT_STRING` of `types.proto`.
const STRING_TYPE: i32 = 7;

/// The fields of `event.proto` and `summary.proto` that scalars and texts need.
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
    values: Vec<SummaryValue>,
}

#[derive(Message)]
struct SummaryValue {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<StringTensor>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<SummaryMetadata>,
}

/// A `TensorProto` that holds one string. Its shape is left out, which makes it a scalar.
#[derive(Message)]
struct StringTensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(string, repeated, tag = "8")]
    string_val: Vec<String>,
}

#[derive(Message)]
struct SummaryMetadata {
    #[prost(message, optional, tag = "1")]
    plugin_data: Option<PluginData>,
}

#[derive(Message)]
struct PluginData {
    #[prost(string, tag = "1")]
    plugin_name: String,
}

/// TensorBoard renders a text as Markdown. This puts each of `texts` in a code block, where nothing is markup.
fn as_code_blocks(texts: &[String]) -> String {
    let indented = |text: &String| format!("    {}", text.replace("\r\n", "\n").replace(['\n', '\r'], "\n    "));
    texts.iter().map(indented).collect::<Vec<_>>().join("\n\n---\n\n")
}

fn text_value(name: &str, texts: &[String]) -> SummaryValue {
    SummaryValue {
        tag: tag(name),
        simple_value: None,
        tensor: Some(StringTensor { dtype: STRING_TYPE, string_val: vec![as_code_blocks(texts)] }),
        metadata: Some(SummaryMetadata { plugin_data: Some(PluginData { plugin_name: "text".to_owned() }) }),
    }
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

    pub fn write(&self, step: u64, metrics: &Metrics, texts: &Texts) -> Result<()> {
        let mut summary = Summary::default();
        for (name, value) in metrics {
            let simple_value = Some(*value as f32);
            summary.values.push(SummaryValue { tag: tag(name), simple_value, ..SummaryValue::default() });
        }
        for (name, text) in texts {
            summary.values.push(text_value(name, text.as_slice()));
        }
        self.append(Event { step, summary: Some(summary), ..Event::default() })
    }

    fn append(&self, event: Event) -> Result<()> {
        let data = Event { wall_time: unix_time(), ..event }.encode_to_vec();
        let len = (data.len() as u64).to_le_bytes();
        let record = [&len[..], &masked_crc(&len), &data, &masked_crc(&data)].concat();
        (&self.file).write_all(&record).map_err(|cause| Error::io(&self.path, &cause))
    }
}
