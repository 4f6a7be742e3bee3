//! Checks a config's keys against the tables, and words the errors and notices for those that fthost does not read.

use fthost_types::{Error, Reason};
use serde_json::{Map, Value};

use crate::foreign::{self, Hint};
use crate::keys::{Support, is_key, is_noop, keys};
use crate::spelling::nearest;

/// The most unknown keys in one config that get a hint. The search for a typo is slow, and no message has room for
/// more hints than this.
const MAX_HINTED_KEYS: usize = 200;

/// What the user must be told about the keys of a config that fthost does not read.
pub(crate) struct KeyCheck {
    /// The errors, which together name every unknown or refused key.
    pub refusals: Vec<Error>,
    /// The notices for keys that are ignored although the user may expect an effect.
    pub notices: Vec<String>,
}

/// Finds the unknown, refused and ignored keys of `config`. It does not validate the values of supported keys.
pub(crate) fn check_keys(config: &Map<String, Value>) -> KeyCheck {
    let mut unknown_by_hint = Vec::new();
    let mut hints_left = MAX_HINTED_KEYS;
    let mut refused = Vec::new();
    let mut ignored_by_cause = Vec::new();
    for (name, value) in config {
        let Some(key) = keys().find(|key| key.name == name) else {
            let hint = if hints_left > 0 { hint(name) } else { None };
            add_to_group(&mut unknown_by_hint, hint, format!("{name:?}"));
            hints_left = hints_left.saturating_sub(1);
            continue;
        };
        if is_noop(value, key.noop_value) {
            continue;
        }
        match key.support {
            Support::Refused => refused.push(format!("{name}: {value}")),
            Support::Notice(why) => add_to_group(&mut ignored_by_cause, why, key.name),
            Support::Supported | Support::Harmless => {}
        }
    }

    let mut refusals: Vec<_> = unknown_by_hint.iter().map(|(hint, names)| unknown_keys_error(*hint, names)).collect();
    if !refused.is_empty() {
        let keys = refused.join(", ");
        let mut message = format!("not supported, and ignoring it would change the result: {keys}. Remove it");
        if refused.iter().any(|key| key.starts_with("export_quantization_bit:")) {
            message += "; for a quantized export, set `export_gguf: q4_k_m` or `export_gguf: q8_0`";
        }
        refusals.push(Error::unsupported(message));
    }
    let notices = ignored_by_cause.iter().map(|(why, names)| format!("{} ignored: {why}", names.join(", "))).collect();
    KeyCheck { refusals, notices }
}

/// Returns the hint for the unknown key `name`: its replacement if it is another tool's key, or else the key that it is
/// a misspelling of.
fn hint(name: &str) -> Option<Hint> {
    if let Some(hint) = foreign::hint(name) {
        return Some(hint);
    }
    let meant = nearest(name, keys().map(|key| key.name).chain(foreign::names()))?;
    // TRL's `max_length` is the length of a row. LLaMA-Factory's, which the hint would lead to, does nothing.
    let meant = if meant == "max_length" { "cutoff_len" } else { meant };
    if is_key(meant) { Some(Hint::Key(meant)) } else { foreign::hint(meant) }
}

/// Adds `name` to the group with this `label`. Groups stay in the order of their first members.
fn add_to_group<L: PartialEq, N>(groups: &mut Vec<(L, Vec<N>)>, label: L, name: N) {
    match groups.iter_mut().find(|(known, _)| *known == label) {
        Some((_, names)) => names.push(name),
        None => groups.push((label, vec![name])),
    }
}

/// Returns the error for unknown keys that all have the same `hint`.
fn unknown_keys_error(hint: Option<Hint>, quoted_names: &[String]) -> Error {
    let advice = match hint {
        Some(Hint::Key(key)) => format!("did you mean {key:?}?"),
        Some(Hint::Advice(text)) => text.to_owned(),
        None => "docs/keys.md lists the keys that fthost knows".to_owned(),
    };
    let noun = if quoted_names.len() == 1 { "key" } else { "keys" };
    Error::invalid(Reason::UnknownKey, format!("unknown {noun} {}; {advice}", quoted_names.join(", ")))
}
