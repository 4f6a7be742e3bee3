//! A model's own chat template, rendered as transformers renders it.
//!
//! A chat is rendered and tokenized whole. Its replies are then found by rendering its beginnings.

use std::io::{self, Write};

use fthost_config::DataSettings;
use fthost_protocol::{Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind, Value};
use regex::Regex;

use super::Tokens;
use super::tools::dumps;
use crate::chat::{Call, Chat, Message, Role};
use crate::{MAX_ROW, Tokenizer, bad_dataset};

const NAME: &str = "the model's chat template";
const MAX_TURNS: usize = 512;
/// The instructions of one rendering.
const FUEL: u64 = 5_000_000;
/// Stands for a reply in the chats that the template is probed with.
const PROBE: &str = "Zq7";

pub struct OwnTemplate {
    environment: Environment<'static>,
    variables: Vec<(&'static str, Value)>,
    default_system: String,
    /// What ends a reply.
    pub closing: String,
    /// The end of the prompt for a reply, which earlier replies do not have before them.
    only_before_last: String,
    pub begins_with_bos: bool,
}

struct Limited(Vec<u8>);

impl Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.0.len() + bytes.len()) as u64 > MAX_ROW.0 {
            return Err(io::Error::other(format!("its output is longer than the limit of {MAX_ROW}")));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn refuse(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// As transformers defines it: Python's layout, with nothing escaped for HTML.
fn tojson(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let (indent, is_ascii) = (options.get::<Option<usize>>("indent")?, options.get::<Option<bool>>("ensure_ascii")?);
    options.assert_all_used()?;
    let json = serde_json::to_string(value).map_err(refuse)?;
    match is_ascii {
        Some(true) => Err(refuse("tojson's ensure_ascii is not supported")),
        _ if value.as_str().is_some() => Ok(json),
        _ => dumps(&json, indent.map(|width| width.min(16))).map_err(refuse),
    }
}

/// The date that Llama 3.1's template falls back on. Today's would make runs differ.
fn strftime_now(format: &str) -> String {
    let fields = [("%Y", "2024"), ("%m", "07"), ("%d", "26"), ("%b", "Jul"), ("%B", "July")];
    fields.iter().fold(format.to_owned(), |text, (field, value)| text.replace(field, value))
}

fn parsed(json: &str) -> Result<Value> {
    dumps(json, None)
        .and_then(|json| serde_json::from_str(&json).map_err(|cause| cause.to_string()))
        .map_err(bad_dataset)
}

fn shown_call(Call { id, name, arguments }: &Call) -> Result<Value> {
    let function = Value::from_pairs([("name", Value::from(name.as_str())), ("arguments", parsed(arguments)?)]);
    let id = id.as_deref().map(|id| ("id", Value::from(id)));
    Ok(Value::from_pairs(id.into_iter().chain([("type", "function".into()), ("function", function)])))
}

fn shown(message: &Message) -> Result<Value> {
    let role = ["system", "user", "assistant", "tool"][message.role as usize];
    let optional =
        [("reasoning_content", &message.reasoning), ("tool_call_id", &message.tool_call_id), ("name", &message.name)];
    let texts = optional.into_iter().filter_map(|(key, text)| Some((key, text.as_deref()?)));
    let texts =
        [("role", role), ("content", &message.text)].into_iter().chain(texts).map(|(key, text)| (key, text.into()));
    let calls = message.calls.iter().map(shown_call).collect::<Result<Vec<_>>>()?;
    Ok(Value::from_pairs(texts.chain((!calls.is_empty()).then(|| ("tool_calls", Value::from(calls))))))
}

impl OwnTemplate {
    pub fn new(source: &str, tokenizer: &Tokenizer, settings: &DataSettings) -> Result<Self> {
        let unusable = |cause: String| Error::invalid("bad-model", format!("{cause}; name a template with `template`"));
        let mut environment = Environment::new();
        let mut configure = || {
            environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
            // transformers' own tags only mark the replies.
            let tags = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").map_err(refuse)?;
            let source = tags.replace_all(source, |tag: &regex::Captures| {
                format!("{}{}{}", &tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3])
            });
            environment.add_template_owned(NAME, source.into_owned())
        };
        configure().map_err(|cause| unusable(cause.to_string()))?;
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // minijinja can iterate over none, and Python cannot.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: &str| Err::<(), _>(refuse(message)));

        let special = [("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos), ("pad_token", tokenizer.pad)];
        let special = special.into_iter().filter_map(|(name, id)| Some((name, Value::from(tokenizer.spelling(id?)?))));
        let variables = special.chain(settings.thinking.asked().map(|on| ("enable_thinking", on.into()))).collect();
        let (default_system, [closing, only_before_last]) =
            (settings.default_system.clone().unwrap_or_default(), Default::default());
        let mut template =
            Self { environment, variables, default_system, closing, only_before_last, begins_with_bos: false };
        template.probe(tokenizer).map_err(|error| unusable(error.message))?;
        Ok(template)
    }

    fn probe(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        let said = [(Role::User, "a"), (Role::Assistant, PROBE), (Role::User, "b")];
        let messages = said
            .iter()
            .map(|(role, text)| shown(&Message::of(*role, (*text).to_owned())))
            .collect::<Result<Vec<_>>>()?;
        let render = |count: usize, prompts| self.render(&messages[..count], None, prompts);
        let (prompt, one, longer) = (render(1, true)?, render(2, false)?, render(3, true)?);
        let (Some((_, closing)), Some((before, _))) = (one.rsplit_once(PROBE), longer.split_once(PROBE)) else {
            return Err(bad_dataset(format!("{NAME} leaves the assistant's replies out")));
        };
        self.only_before_last = prompt.strip_prefix(before).unwrap_or_default().to_owned();
        (self.closing, self.begins_with_bos) = (closing.to_owned(), tokenizer.without_bos(&one) != one);
        Ok(())
    }

    fn render(&self, messages: &[Value], tools: Option<&Value>, prompts: bool) -> Result<String> {
        let given = [
            ("messages", Value::from(messages.to_vec())),
            ("tools", tools.cloned().unwrap_or(Value::from(()))),
            ("documents", Value::from(())),
            ("add_generation_prompt", prompts.into()),
        ];
        let (context, mut text) = (Value::from_pairs(self.variables.iter().cloned().chain(given)), Limited(Vec::new()));
        let rendered = self
            .environment
            .get_template(NAME)
            .and_then(|found| found.render_captured_to(context, &mut text).map(drop));
        rendered.map_err(|cause| {
            let root = std::error::Error::source(&cause).map(|root| format!(": {root}")).unwrap_or_default();
            bad_dataset(format!("{NAME} failed: {cause}{root}"))
        })?;
        String::from_utf8(text.0).map_err(|cause| bad_dataset(cause.to_string()))
    }

    /// The text, and where each reply starts and ends in it.
    fn lay_out(&self, chat: &Chat) -> Result<(String, Vec<usize>)> {
        if chat.turns.len() > MAX_TURNS {
            return Err(Error::invalid(
                "too-large",
                format!("has more than the limit of {MAX_TURNS} turns for {NAME}"),
            ));
        }
        let system = [&chat.system, &self.default_system].into_iter().find(|text| !text.is_empty());
        let system = system.map(|text| Message::of(Role::System, text.clone()));
        let all = Vec::from_iter(
            system.iter().chain(chat.turns.iter().flat_map(|turn| turn.prompt.iter().chain(&turn.reply))),
        );
        let messages = all.iter().copied().map(shown).collect::<Result<Vec<_>>>()?;
        let tools = chat.tools.as_deref().map(parsed).transpose().map_err(|error| error.at("tools"))?;
        let render = |count: usize, prompts| self.render(&messages[..count], tools.as_ref(), prompts);
        let is_open = chat.turns.last().is_some_and(|turn| turn.reply.is_none());
        let whole = render(messages.len(), is_open)?;
        // A template without a place for them would drop them without a word.
        let mut names = all.iter().flat_map(|message| &message.calls).map(|call| &call.name);
        if names.any(|name| !whole.contains(name))
            || (tools.is_some() && whole == self.render(&messages, None, is_open)?)
        {
            return Err(bad_dataset(format!(
                "has tools or calls of them, which {NAME} leaves out; name a template with `template`"
            )));
        }

        let mut bounds = Vec::new();
        for index in (0..all.len()).filter(|index| all[*index].role == Role::Assistant) {
            let prompt = render(index, true)?;
            let mut prompts = [Some(&prompt[..]), prompt.strip_suffix(&self.only_before_last)].into_iter().flatten();
            let start = prompts.find(|prompt| whole.starts_with(prompt)).map(str::len);
            let start = start.filter(|start| bounds.last().is_none_or(|end| end <= start));
            let through = if index + 1 == all.len() { whole.clone() } else { render(index + 1, false)? };
            let end = start.and_then(|start| match whole.starts_with(&through) {
                true => Some(through.len()).filter(|end| *end >= start),
                // It is written differently once it is no longer the last.
                false if self.closing.is_empty() || all[index].text.contains(&self.closing) => None,
                false => Some(start + whole[start..].find(&self.closing)? + self.closing.len()),
            });
            bounds.extend(<[usize; 2]>::from(start.zip(end).ok_or_else(|| {
                let found = "writes the start of a chat differently as it grows, so its replies cannot be told apart";
                bad_dataset(format!("{NAME} {found}; name a template with `template`"))
            })?));
        }
        Ok((whole, bounds))
    }

    /// The prompt and the reply of each turn, of which it keeps at most `keep` tokens each.
    pub fn turns(&self, chat: &Chat, tokenizer: &Tokenizer, keep: usize) -> Result<Vec<[Tokens; 2]>> {
        let ((text, bounds), mut part) = (self.lay_out(chat)?, 0);
        let mut turns: Vec<_> = chat.turns.iter().map(|_| [keep; 2].map(Tokens::keeping)).collect();
        let last = 2 * turns.len() - 1;
        tokenizer.encode_with_places(&text, &mut |id, place| {
            // A token that is partly a reply's belongs to it.
            let has_passed = |part: usize, bound: usize| {
                if part.is_multiple_of(2) { place.end > bound } else { place.start >= bound }
            };
            while part < last && bounds.get(part).is_some_and(|bound| has_passed(part, *bound)) {
                part += 1;
            }
            turns[part / 2][part % 2].extend(&[id])
        })?;
        Ok(turns)
    }
}
