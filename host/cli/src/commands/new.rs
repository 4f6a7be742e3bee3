//! `fthost new`: writes a starter project for an experiment, from files that are embedded in the binary.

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

/// The embedded files. A project gets those under `all/` and those of its language, which are links to the SDKs and to
/// the repeat example.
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

/// What differs between the projects of the languages.
struct Starter {
    /// The language's folder in [`Starters`].
    folder: &'static str,
    main_file: &'static str,
    /// The tools that the project's build needs, as its README words them.
    tools: &'static str,
}

impl Language {
    fn starter(self) -> Starter {
        match self {
            Self::Rust => Starter { folder: "rust", main_file: "src/main.rs", tools: "make and Rust" },
            Self::Python => Starter { folder: "python", main_file: "main.py", tools: "make and Python 3" },
            Self::Js => Starter { folder: "js", main_file: "main.js", tools: "make, Node.js and npm" },
            Self::C => Starter {
                folder: "c",
                main_file: "main.c",
                tools: "make and Python 3, with which it installs a compiler",
            },
        }
    }
}

pub fn execute(Arguments { folder, lang }: &Arguments, flags: &Flags) -> Result<()> {
    let io_error = |cause| Error::io(folder.display(), &cause);
    let absolute = std::path::absolute(folder).map_err(io_error)?;
    let Some(name) = absolute.file_name().and_then(|name| name.to_str()).filter(|name| is_project_name(name)) else {
        let expected = "expected a letter or a digit, followed by letters, digits, - and _";
        return Err(Error::invalid(Reason::Usage, format!("{}: cannot name a project; {expected}", folder.display())));
    };
    if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
        let message = format!("{}: is not empty; choose another name", folder.display());
        return Err(Error::invalid(Reason::OutputExists, message));
    }
    let starter = lang.starter();
    write_project(folder, name, &starter).map_err(io_error)?;

    let folder = folder.display();
    let main = starter.main_file;
    let guest = format!("{name}.wasm");
    if flags.json {
        to_stdout(&json!({ "folder": folder.to_string(), "main": main, "build": "make", "guest": guest }).to_string())
    } else {
        let next_steps = format!("The experiment is {folder}/{main}. In its folder:\n  make\n  fthost run {guest}");
        to_stdout(&escape_control(&next_steps))
    }
}

/// A project's name goes into its Makefile, so it may have no character that means something there.
fn is_project_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
}

fn write_project(folder: &Path, name: &str, starter: &Starter) -> io::Result<()> {
    for embedded_path in Starters::iter() {
        let Some((top_folder, path)) = embedded_path.split_once('/') else { continue };
        if top_folder != "all" && top_folder != starter.folder {
            continue;
        }
        let Some(file) = Starters::get(&embedded_path) else { continue };
        let text = String::from_utf8_lossy(&file.data)
            .replace("{{name}}", name)
            .replace("{{main}}", starter.main_file)
            .replace("{{tools}}", starter.tools);
        // `.gitignore` and `Cargo.toml` are stored under other names, or git and cargo would obey them here.
        let path =
            path.trim_start_matches("sdk/template/").replace("gitignore", ".gitignore").replace(".toml.in", ".toml");
        write_new_file(&folder.join(path), &text)?;
    }
    Ok(())
}

/// Creates a file with its parent folders, and makes it executable if it is a script.
fn write_new_file(path: &Path, text: &str) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    let mode = if text.starts_with("#!/") { 0o777 } else { 0o666 };
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(text.as_bytes())
}
