use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use fthost_types::{Error, Reason, Result};
use rust_embed::Embed;
use serde_json::json;

use crate::display::{escape_control, to_stdout};
use crate::flags::Flags;

/// A project is the files of `all/` and of its language. They are links to the SDKs and to the repeat example.
#[derive(Embed)]
#[folder = "starters"]
#[exclude = "*/node_modules/*"]
#[exclude = "*/__pycache__/*"]
#[exclude = "*/.*_cache/*"]
struct Starters;

#[derive(Args)]
pub struct Arguments {
    /// A new or empty folder. It gives NAME.wasm its name
    #[arg(value_name = "NAME")]
    folder: PathBuf,
    /// The experiment's language
    #[arg(long, value_enum, default_value = "rust")]
    lang: Language,
}

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Rust,
    #[value(alias = "py")]
    Python,
    #[value(alias = "javascript")]
    Js,
    C,
}

impl Language {
    /// Its starter, its main file, and what its build needs.
    fn facts(self) -> [&'static str; 3] {
        match self {
            Self::Rust => ["rust", "src/main.rs", "make and Rust"],
            Self::Python => ["python", "main.py", "make and Python 3"],
            Self::Js => ["js", "main.js", "make, Node.js and npm"],
            Self::C => ["c", "main.c", "make and Python 3, with which it installs a compiler"],
        }
    }
}

pub fn execute(Arguments { folder, lang }: &Arguments, flags: &Flags) -> Result<()> {
    let located = |cause| Error::io(folder.display(), &cause);
    let whole = std::path::absolute(folder).map_err(located)?;
    // It goes into a Makefile, so it must mean nothing there.
    let is_plain = |name: &&str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
    };
    let Some(name) = whole.file_name().and_then(|name| name.to_str()).filter(is_plain) else {
        let expected = "expected a letter or a digit, followed by letters, digits, - and _";
        return Err(Error::invalid(Reason::Usage, format!("{}: cannot name a project; {expected}", folder.display())));
    };
    if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::invalid(
            Reason::OutputExists,
            format!("{}: is not empty; choose another name", folder.display()),
        ));
    }

    let [starter, main, tools] = lang.facts();
    for embedded in Starters::iter() {
        let Some((_, path)) = embedded.split_once('/').filter(|(top, _)| ["all", starter].contains(top)) else {
            continue;
        };
        let Some(file) = Starters::get(&embedded) else { continue };
        let text = String::from_utf8_lossy(&file.data)
            .replace("{{name}}", name)
            .replace("{{main}}", main)
            .replace("{{tools}}", tools);
        // Under their own names, git and cargo would obey these two where they lie.
        let path =
            path.trim_start_matches("sdk/template/").replace("gitignore", ".gitignore").replace(".toml.in", ".toml");
        write(&folder.join(path), &text).map_err(located)?;
    }
    let shown = folder.display();
    let guest = format!("{name}.wasm");
    to_stdout(&match flags.json {
        true => json!({ "folder": shown.to_string(), "main": main, "build": "make", "guest": guest }).to_string(),
        false => {
            escape_control(&format!("The experiment is {shown}/{main}. In its folder:\n  make\n  fthost run {guest}"))
        }
    })
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mode = if text.starts_with("#!/") { 0o777 } else { 0o666 };
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(text.as_bytes())
}
