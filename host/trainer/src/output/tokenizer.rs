//! The tokenizer's files as they are saved: the model's, but with the EOS and the chat template that were trained.

use std::io::{self, Seek, Write};

use fthost_data::{Encoder, TOKENIZER_FILES};
use fthost_files::{Folder, InputFile, OutputDir, Staging};
use fthost_protocol::{Bytes, Result};
use serde_json::{Map, Value};

enum Contents {
    /// Opened at the start, so that nothing that happens to the model's folder can fail a save.
    Copy(InputFile),
    Text(String),
}

pub struct TokenizerFiles(Vec<(&'static str, Contents)>);

impl TokenizerFiles {
    pub fn new(model: &Folder, encoder: Option<&Encoder>) -> Result<Self> {
        let eos = encoder.and_then(|encoder| encoder.tokenizer().spelling(encoder.new_eos()?));
        let (template, mut all) = (encoder.and_then(Encoder::new_chat_template), Vec::new());
        let [_, _, config, special, _, jinja] = TOKENIZER_FILES;
        for name in TOKENIZER_FILES {
            // Loading the tokenizer refuses a Git LFS pointer that it needs, so any other is a spare file.
            let file = model.open_unless_lfs_pointer(name)?;
            let changes = (name == config && (eos.is_some() || template.is_some()))
                || (name == special && eos.is_some() && file.is_some());
            let contents = if changes {
                let mut keys: Map<String, Value> =
                    file.map(|file| file.json("bad-model")).transpose()?.unwrap_or_default();
                keys.extend(eos.iter().map(|eos| ("eos_token".to_owned(), eos.as_str().into())));
                keys.retain(|key, _| key != "chat_template" || template.is_none());
                Some(Contents::Text(format!("{:#}\n", Value::Object(keys))))
            } else {
                template.clone().filter(|_| name == jinja).map(Contents::Text).or(file.map(Contents::Copy))
            };
            all.extend(Some(name).zip(contents));
        }
        Ok(Self(all))
    }

    pub fn size(&self) -> Bytes {
        self.0
            .iter()
            .map(|(_, contents)| if let Contents::Copy(input) = contents { Bytes(input.len) } else { Bytes::ZERO })
            .sum()
    }

    pub fn stage(&self, staging: &Staging) -> Result<()> {
        self.0.iter().try_for_each(|(name, contents)| {
            staging.write(name, |out| match contents {
                Contents::Copy(InputFile { file, .. }) => {
                    (&*file).rewind().and_then(|()| io::copy(&mut &*file, out)).map(drop)
                }
                Contents::Text(text) => out.write_all(text.as_bytes()),
            })
        })
    }

    /// Removes those of an earlier result that these have not replaced.
    pub fn remove_others(&self, output: &OutputDir) {
        let stale = TOKENIZER_FILES.into_iter().filter(|name| self.0.iter().all(|(ours, _)| ours != name));
        stale.for_each(|name| output.discard(name));
    }
}
