//! The environment variables that the hub's clients share, with `huggingface_hub`'s defaults.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use fthost_types::{Error, Reason, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// The broker ends a worker that reports nothing for ten minutes, so no single wait may come near that.
const MAX_TIMEOUT: Duration = Duration::from_secs(300);

/// Reads an environment variable. An empty one counts as unset.
fn env_var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn env_flag(name: &str) -> bool {
    env_var(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

/// Reads a path from an environment variable, and expands a leading `~/`.
fn env_path(name: &str) -> Option<PathBuf> {
    let value = env_var(name)?;
    match value.strip_prefix("~/") {
        Some(rest) => Some(user_home().join(rest)),
        None => Some(PathBuf::from(value)),
    }
}

fn hub_home() -> PathBuf {
    let caches = || env_path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    env_path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

/// Returns the folder of the hub's cache, which holds one folder for each repository.
pub fn cache_root() -> PathBuf {
    let named = env_path("HF_HUB_CACHE").or_else(|| env_path("HUGGINGFACE_HUB_CACHE"));
    named.unwrap_or_else(|| hub_home().join("hub"))
}

/// Returns the name of the variable that forbids using the network, if one is set.
pub fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| env_flag(name))
}

/// Returns the URL of the hub, or of the mirror that `HF_ENDPOINT` names.
pub fn endpoint() -> String {
    env_var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned())
}

/// Returns the access token in `HF_TOKEN`, or else the one that `hf auth login` saved.
pub fn token() -> Option<String> {
    if env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let saved_token = || {
        let path = env_path("HF_TOKEN_PATH").unwrap_or_else(|| hub_home().join("token"));
        fs::read_to_string(path).ok()
    };
    let token = env_var("HF_TOKEN").or_else(saved_token)?.trim().to_owned();
    (!token.is_empty()).then_some(token)
}

/// Returns how long the hub may stay silent before a request counts as stalled.
pub fn stall_timeout() -> Result<Duration> {
    let Some(value) = env_var("HF_HUB_DOWNLOAD_TIMEOUT") else { return Ok(DEFAULT_TIMEOUT) };
    match value.trim().parse() {
        Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds).min(MAX_TIMEOUT)),
        _ => {
            let message = format!("HF_HUB_DOWNLOAD_TIMEOUT: found {value:?}; expected a whole number of seconds");
            Err(Error::invalid(Reason::BadValue, message))
        }
    }
}
