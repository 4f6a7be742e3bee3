//! The names of the text model's modules inside a multimodal model.
//!
//! This crate uses the names that transformers has given them since 4.52, which PEFT expects in an adapter.
//! Many published files have older names, which transformers translates as it loads them.

pub(crate) const TEXT_MODEL: &str = "model.language_model";
const HEAD: &str = "lm_head";

pub(crate) const EMBEDDING: &str = "model.language_model.embed_tokens";
pub(crate) const LAYERS: &str = "model.language_model.layers";
pub(crate) const FINAL_NORM: &str = "model.language_model.norm";

/// Where older files have the text model and its head.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NameLayout {
    text_model: &'static str,
    head: &'static str,
}

/// Returns the rest of `name`, from its dot on, if `name` is `module` or lies inside it.
pub(crate) fn inside<'a>(name: &'a str, module: &str) -> Option<&'a str> {
    name.strip_prefix(module).filter(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Moves `name` from the module `from` to the module `to`, if it lies in the first.
fn moved(name: &str, from: &str, to: &str) -> Option<String> {
    inside(name, from).map(|rest| format!("{to}{rest}"))
}

impl NameLayout {
    /// The text model has the names that it would have by itself, as in Qwen2-VL.
    pub(crate) const FLAT: Self = Self { text_model: "model", head: HEAD };
    /// The text model and its head are both inside `language_model`, as in Mistral 3.
    pub(super) const NESTED: Self = Self { text_model: "language_model.model", head: "language_model.lm_head" };

    /// Translates a name of this layout into the current one. A name that needs no translation gives `None`.
    pub fn current_name(self, older: &str) -> Option<String> {
        if inside(older, TEXT_MODEL).or(inside(older, HEAD)).is_some() {
            return None;
        }
        moved(older, self.head, HEAD).or_else(|| moved(older, self.text_model, TEXT_MODEL))
    }

    /// Translates the current name of a module or a tensor into this layout.
    pub fn older_name(self, current: &str) -> String {
        let older = moved(current, HEAD, self.head).or_else(|| moved(current, TEXT_MODEL, self.text_model));
        older.unwrap_or_else(|| current.to_owned())
    }
}
