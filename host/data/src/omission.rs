//! The parts of a row that are not trained as the row has them. Each kind is counted, and reported in a notice.

use std::collections::{BTreeMap, BTreeSet};

use crate::message::GEMMA4_THINK_TAGS;

/// The most unread keys of messages that the notices name.
const MAX_KEYS: usize = 8;
const MAX_KEY_LEN: usize = 40;

/// A kind of omission. [`description`](Self::description) explains each, and notices come in the order of the variants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    System,
    SystemColumn,
    PromptColumn,
    Template,
    LabelsOtherThanIds,
    MaskingKeys,
    Tools,
    Calls,
    Text,
    TextOutsideReply,
    Name,
    EarlierReasoning,
    ReasoningTurnedOff,
    ReasoningBetweenTags,
    ThinkTagsInAnswer,
    MessagesAfterLastReply,
    /// The last reply is trained without this text, which ends the generation prompt.
    PromptEnd(String),
    /// A message has this key, which nothing reads.
    Key(String),
}

impl Omission {
    /// Returns the rest of a sentence that begins "In 3 of 10 rows, ".
    pub fn description(&self) -> String {
        let another_template = "name a template with `template`, such as qwen, that has a place for them";
        match self {
            Self::System => "the chat template leaves out system text; put it in the user's message".to_owned(),
            Self::SystemColumn => "the system column is left out, because the messages have system text too".to_owned(),
            Self::PromptColumn => {
                "the prompt's column is left out, because the replies are whole conversations without its text"
                    .to_owned()
            }
            Self::Template => "the pair has no prompt, so no chat template is applied, and the start that its texts \
                               share is not trained; dataset_columns can name a prompt"
                .to_owned(),
            Self::LabelsOtherThanIds => "a label is not its token's id; fthost shifts the labels by one position \
                                         itself, so they must not be shifted already"
                .to_owned(),
            Self::MaskingKeys => {
                "train_on_prompt and mask_history have no effect, because the row is tokenized already".to_owned()
            }
            Self::Tools => format!("the chat template leaves out the tools; {another_template}"),
            Self::Calls => format!(
                "the chat template leaves out tool calls, so the replies that make them are not trained; \
                 {another_template}"
            ),
            Self::Text => "the chat template leaves out the text of a message, or part of it".to_owned(),
            Self::TextOutsideReply => {
                "the chat template moves a reply's text out of that reply, so it is not trained".to_owned()
            }
            Self::Name => "the template leaves out the \"name\" of a message".to_owned(),
            Self::EarlierReasoning => "the template leaves out the reasoning of earlier replies, as it does when the \
                                       model is served; set `preserve_thinking: true` to keep it"
                .to_owned(),
            Self::ReasoningTurnedOff => "reasoning is left out, because enable_thinking is false".to_owned(),
            Self::ReasoningBetweenTags => "the template has no place for a reply's reasoning, so it is trained \
                                           between <think> and </think> before the answer"
                .to_owned(),
            Self::ThinkTagsInAnswer => "a reply has reasoning before </think>, but the template marks reasoning in \
                                        another way, so it is trained as part of the answer; move it to the message's \
                                        \"reasoning_content\""
                .to_owned(),
            Self::MessagesAfterLastReply => "the messages after the last reply are left out".to_owned(),
            Self::PromptEnd(end) if end.contains("</think>") || end.contains(GEMMA4_THINK_TAGS.close) => format!(
                "the last reply is trained without the {end:?} that ends the chat template's generation prompt and \
                 keeps the served model from reasoning; set `enable_thinking: true` if the template has that switch"
            ),
            Self::PromptEnd(end) => format!(
                "the last reply is trained without the {end:?} that ends the chat template's generation prompt, as \
                 the template writes it; the model will be served with a prompt that these rows do not have"
            ),
            Self::Key(key) => format!("the key {key:?} in a message is not read"),
        }
    }
}

/// The kinds of omission in one row.
#[derive(Clone, Debug, Default)]
pub struct Omissions(BTreeSet<Omission>);

impl Omissions {
    pub fn add(&mut self, omission: Omission) {
        self.0.insert(omission);
    }

    pub fn add_key(&mut self, key: &str) {
        self.add(Omission::Key(key.chars().take(MAX_KEY_LEN).collect()));
    }

    pub fn contains(&self, omission: &Omission) -> bool {
        self.0.contains(omission)
    }

    pub fn remove(&mut self, omission: &Omission) {
        self.0.remove(omission);
    }

    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

/// How many rows have had each kind of omission.
#[derive(Default)]
pub struct OmissionCounts(BTreeMap<Omission, u64>);

impl OmissionCounts {
    /// Counts a row, and returns the omissions that no row had before it.
    pub fn count(&mut self, row: Omissions) -> Vec<Omission> {
        let mut new = Vec::new();
        for omission in row.0 {
            if let Some(count) = self.0.get_mut(&omission) {
                *count += 1;
            } else if !matches!(omission, Omission::Key(_)) || self.keys() < MAX_KEYS {
                self.0.insert(omission.clone(), 1);
                new.push(omission);
            }
        }
        new
    }

    fn keys(&self) -> usize {
        self.0.keys().filter(|omission| matches!(omission, Omission::Key(_))).count()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Omission, u64)> {
        self.0.iter().map(|(omission, count)| (omission, *count))
    }
}
