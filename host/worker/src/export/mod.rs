//! `fthost export`: a model with its adapters merged in, written a piece of a tensor at a time.

mod gguf;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use fthost_backend::{DType, chunk_ranges};
use fthost_config::{Number, Settings, Stage};
use fthost_data::Encoder;
use fthost_files::{Files, OutputDir, Staging};
use fthost_model::{JsonSettings, WEIGHT_FILES, write_header};
use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::{Value, json};

use crate::ModelFiles;
use crate::link::Link;
use crate::output::manifest::{FORMAT_VERSION, MANIFEST};
use crate::output::tokenizer::TokenizerFiles;
use crate::output::trained_with::TrainedWith;

const PIECE: usize = 1 << 18;
const GENERATION: &str = "generation_config.json";

pub struct Export<'a> {
    pub link: &'a Link,
    pub files: &'a Files,
    pub settings: &'a Settings,
    pub blueprint: &'a ModelFiles,
}

struct Entry {
    name: String,
    shape: Vec<usize>,
    dtype: DType,
}

impl Entry {
    fn bytes(&self) -> Bytes {
        Bytes::from(self.shape.iter().product::<usize>() * self.dtype.size())
    }
}

fn is_weights(name: &str) -> bool {
    [".safetensors", ".bin", ".index.json"].iter().any(|ending| name.ends_with(ending))
}

impl Export<'_> {
    pub fn write(&self, dir: &Path) -> Result<()> {
        let Self { link, files, settings, blueprint } = *self;
        if settings.model.bits.is_some() {
            link.outbox.notice("quantization_bit ignored: adapters are merged into the exact weights".to_owned());
        }
        blueprint.model.check_tie()?;
        link.outbox.notices(blueprint.unused(&blueprint.model.check(&[])?));
        let encoder = self.encoder()?;
        let config = JsonSettings::read(&blueprint.folder.open("config.json")?)?;
        let create = || OutputDir::create(files, dir).map_err(|error| error.at("export_dir"));
        match settings.export.gguf {
            Some(kind) => {
                let file = gguf::describe(blueprint, &config, &encoder, kind == Number::Q8)?;
                link.outbox.notices(file.caveat.clone());
                let output = create()?;
                output.ensure_room(Bytes::from(file.bytes()))?;
                let name = if kind == Number::Q8 { "model-q8_0.gguf" } else { "model-f16.gguf" };
                if let Ok(earlier) = output.folder.open(name) {
                    link.outbox.notice(format!("{} is replaced", earlier.name));
                }
                let staging = output.stage(None)?;
                staging.write(name, |out| file.write(out))?;
                staging.publish()
            }
            None => self.write_folder(&create()?, config, &encoder),
        }
    }

    /// Returns the tokenizer and the template that the adapters were trained with, unless the config names others.
    fn encoder(&self) -> Result<Encoder> {
        let Self { link: Link { outbox, .. }, settings, blueprint, .. } = *self;
        let mut data = settings.data.clone();
        let trained_with = blueprint.origin.trained_with.as_ref();
        let names_prompts = data.template.is_some() || data.default_system.is_some();
        if trained_with.is_some_and(|trained| trained.on_documents) && !names_prompts {
            data.stage = Stage::Pt;
        }
        if settings.model.merged.is_empty() {
            let remedy = "set adapter_name_or_path to merge one";
            outbox.notice(format!("no adapter is named, so the model is exported as it is; {remedy}"));
        } else if data.stage == Stage::Sft
            && data.default_system.is_none()
            && !trained_with.is_some_and(TrainedWith::knows_system)
        {
            outbox.notice(
                "the adapter does not record its default_system; if it was trained with one, set it".to_owned(),
            );
        }
        let encoder = blueprint.encoder(&data, outbox)?;
        outbox.notices(encoder.tokenizer().notices.clone());

        let tokenizer = encoder.tokenizer();
        let vocab_size = blueprint.model.config.vocab_size();
        let mut needed = if data.stage == Stage::Sft { encoder.framing()? } else { Vec::new() };
        needed.extend(encoder.new_eos().or(tokenizer.eos));
        if let Some(id) = needed.into_iter().find(|id| *id as usize >= vocab_size) {
            let token = tokenizer.spelling(id).unwrap_or_default();
            let found = format!("the template needs {token:?}, which is the token {id}, past the model's {vocab_size}");
            return Err(Error::invalid(Reason::BadModel, format!("{found}: its tokenizer does not match its weights")));
        }
        if tokenizer.id_count() > vocab_size {
            let first = tokenizer.spelling(vocab_size as u32).unwrap_or_default();
            outbox.notice(format!(
                "the model has no weights for the tokenizer's tokens from {vocab_size} on, such as {first:?}"
            ));
        }
        Ok(encoder)
    }

    fn check_replaceable(&self, output: &OutputDir, earlier: &[String]) -> Result<()> {
        let model = &self.settings.model;
        let mut sources = model.merged.iter().map(AsRef::as_ref).chain([Path::new(&model.name_or_path)]);
        let is_ours = output
            .folder
            .open(MANIFEST)
            .and_then(|file| file.json::<Value>(Reason::BadFile))
            .is_ok_and(|found| found["export"].is_object());
        let complaint = if sources.any(|path| output.is_at(self.files, path)) {
            "is where the model or an adapter is read from; choose another export_dir"
        } else if !earlier.is_empty() && !is_ours && !self.settings.output.overwrite {
            "holds weights that fthost did not export; choose another export_dir, or set `overwrite_output_dir: true`"
        } else {
            return Ok(());
        };
        Err(Error::invalid(Reason::OutputExists, format!("{}: {complaint}", output.folder)))
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        let entry = |(name, shape): (String, Vec<usize>)| {
            let dtype = match self.settings.export.dtype {
                Some(Number::Bf16) => DType::Bf16,
                Some(Number::F16) => DType::F16,
                Some(_) => DType::F32,
                None => self
                    .blueprint
                    .model
                    .tensor(&name, &shape)?
                    .map_or(DType::F32, |tensor| self.blueprint.model.kept_as(&tensor)),
            };
            Ok(Entry { name, shape, dtype })
        };
        self.blueprint.model.contents()?.into_iter().map(entry).collect()
    }

    fn write_folder(&self, output: &OutputDir, config: JsonSettings, encoder: &Encoder) -> Result<()> {
        let earlier = output.list(|name| is_weights(name).then(|| name.to_owned()))?;
        let entries = self.entries()?;
        self.check_replaceable(output, &earlier)?;
        let tokenizer = TokenizerFiles::new(&self.blueprint.origin.tokenizer_folder, Some(encoder))?;
        output.ensure_room(entries.iter().map(Entry::bytes).sum::<Bytes>() + tokenizer.size())?;

        let staging = output.stage(None)?;
        let written = self.stage_weights(&staging, &entries)?;
        self.stage_configs(
            &staging,
            config,
            encoder,
            entries
                .iter()
                .filter(|entry| entry.shape.len() == 2)
                .map(|entry| entry.dtype)
                .max_by_key(|dtype| dtype.size()),
        )?;
        tokenizer.stage(&staging)?;
        // A model such as ChatGLM3 is loaded by code of its own.
        for name in self.blueprint.folder.list()?.into_iter().filter(|name| name.ends_with(".py")) {
            let input = self.blueprint.folder.open(&name)?;
            staging.write(&name, |out| io::copy(&mut &input.file, out).map(drop))?;
        }
        let sources = json!({ "model": self.settings.model.name_or_path, "adapters": self.settings.model.merged });
        staging.write(MANIFEST, |out| {
            writeln!(out, "{:#}", json!({ "format_version": FORMAT_VERSION, "export": sources }))
        })?;
        staging.publish()?;
        earlier
            .iter()
            .filter(|name| name.starts_with("model") && !written.contains(name))
            .for_each(|name| output.discard(name));
        tokenizer.remove_others(output);
        Ok(())
    }

    /// Returns the names of the files.
    fn stage_weights(&self, staging: &Staging, entries: &[Entry]) -> Result<Vec<String>> {
        let mut shards: Vec<Vec<&Entry>> = Vec::new();
        for entry in entries {
            let fits = |shard: &&mut Vec<&Entry>| {
                shard.iter().chain([&entry]).map(|entry| entry.bytes()).sum::<Bytes>() <= self.settings.export.shard
            };
            match shards.last_mut().filter(fits) {
                Some(shard) => shard.push(entry),
                None => shards.push(vec![entry]),
            }
        }
        let [single, index] = WEIGHT_FILES[0];
        let count = shards.len();
        let mut places = BTreeMap::new();
        for (number, shard) in (1..).zip(shards) {
            let file =
                if count == 1 { single.to_owned() } else { format!("model-{number:05}-of-{count:05}.safetensors") };
            staging.write(&file, |out| {
                write_header(shard.iter().map(|entry| (entry.name.as_str(), entry.shape.clone(), entry.dtype)), out)?;
                for Entry { name, shape, dtype } in &shard {
                    let tensor = self
                        .blueprint
                        .model
                        .tensor(name, shape)
                        .map_err(io::Error::other)?
                        .ok_or(io::ErrorKind::NotFound)?;
                    chunk_ranges(0..tensor.elements, PIECE)
                        .try_for_each(|range| out.write_all(&tensor.bytes(range, *dtype)?))?;
                }
                Ok(())
            })?;
            places.extend(shard.into_iter().map(|entry| (&entry.name, file.clone())));
        }
        if count > 1 {
            let total: Bytes = entries.iter().map(Entry::bytes).sum();
            staging.write(index, |out| {
                writeln!(out, "{:#}", json!({ "metadata": { "total_size": total }, "weight_map": places }))
            })?;
        }
        Ok(places.into_values().chain((count > 1).then(|| index.to_owned())).collect())
    }

    /// They carry the template's EOS, so that generation stops.
    fn stage_configs(
        &self,
        staging: &Staging,
        mut config: JsonSettings,
        encoder: &Encoder,
        dtype: Option<DType>,
    ) -> Result<()> {
        let generation =
            self.blueprint.folder.open_if_present(GENERATION)?.map(|file| JsonSettings::read(&file)).transpose()?;
        let mut generation = generation.unwrap_or_else(|| JsonSettings::new(Default::default()));
        let mut stops: Vec<Value> = encoder
            .stop_ids()
            .into_iter()
            .filter(|id| (*id as usize) < self.blueprint.model.config.vocab_size())
            .map(Value::from)
            .collect();
        for own in [&generation, &config].into_iter().filter_map(|keys| keys.values.get("eos_token_id")) {
            let own = own.as_array().map_or(std::slice::from_ref(own), Vec::as_slice);
            stops.extend(Vec::from_iter(own.iter().filter(|id| !id.is_null() && !stops.contains(id)).cloned()));
        }
        generation.values.remove("_from_model_config");
        config.values.remove(fthost_model::WEIGHTS_KEY);
        generation.values.insert("eos_token_id".to_owned(), stops.into());
        config.values.extend(encoder.new_eos().map(|id| ("eos_token_id".to_owned(), id.into())));
        config
            .values
            .extend(self.blueprint.model.is_untied().then(|| ("tie_word_embeddings".to_owned(), false.into())));
        let dtype = match dtype {
            Some(DType::Bf16) => "bfloat16",
            Some(DType::F16) => "float16",
            _ => "float32",
        };
        config.values.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), dtype.into())));
        staging.write("config.json", |out| out.write_all(config.text().as_bytes()))?;
        staging.write(GENERATION, |out| out.write_all(generation.text().as_bytes()))
    }
}
