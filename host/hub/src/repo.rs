//! The names of repositories and of their files. Each becomes part of a path in the cache, so each is checked here.

use std::fmt;

use fthost_types::{Error, ErrorCode, Reason, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RepoKind {
    /// A model or an adapter.
    Model,
    Dataset,
}

impl RepoKind {
    /// Returns the word for this kind in the hub's API and in the cache's folder names.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
        }
    }
}

/// A repository on the hub, with a name that is safe to use in a path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Repo {
    pub kind: RepoKind,
    pub name: String,
}

impl Repo {
    /// Returns `None` unless `name` is `owner/name`, or a single word, as the names of some old datasets are.
    pub fn new(kind: RepoKind, name: &str) -> Option<Self> {
        let is_valid = is_plain_name(name) && !name.contains("--") && name.matches('/').count() <= 1;
        is_valid.then(|| Self { kind, name: name.to_owned() })
    }

    /// Refuses a repository that a server's allow-list does not cover. Outside a server there is no list.
    pub fn check_allowed(&self, allowed: Option<&[String]>) -> Result<()> {
        let Some(allowed) = allowed else { return Ok(()) };
        let name = self.to_string();
        let covers =
            |entry: &String| *entry == name || entry.strip_suffix('*').is_some_and(|prefix| name.starts_with(prefix));
        if allowed.iter().any(covers) {
            return Ok(());
        }
        let message = format!(
            "{name}: is not a folder, and the server allows only the hub models {allowed:?}; its operator adds one \
             with --allow-model"
        );
        Err(Error::new(ErrorCode::Denied, Reason::NotGranted, message))
    }
}

/// A repository displays as it is written in the hub's URLs and in an allow-list.
impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            RepoKind::Model => f.write_str(&self.name),
            RepoKind::Dataset => write!(f, "datasets/{}", self.name),
        }
    }
}

/// Returns whether `text` is words joined by slashes, as the names of repositories and revisions are. A word starts
/// with an ASCII letter or digit, and may also have `-`, `_` and `.`.
pub fn is_plain_name(text: &str) -> bool {
    let is_plain_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    text.len() <= 200 && text.split('/').all(is_plain_word)
}

/// Returns whether `path` stays inside any folder that it is joined to.
pub fn is_safe_path(path: &str) -> bool {
    !path.contains('\0') && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Returns whether `name` is a single path component, as a commit and an ETag must be.
pub fn is_safe_name(name: &str) -> bool {
    is_safe_path(name) && !name.contains('/')
}
