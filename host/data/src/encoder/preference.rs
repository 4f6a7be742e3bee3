//! Encodes the rows of the preference stages. All that comes before the first reply that counts is one prompt, and
//! `cutoff_len` is divided once between it and the rest.

use fthost_config::RowKind;
use fthost_types::Result;

use super::chat::{check_tools_are_kept, split_budget};
use super::{Encoder, TemplatedChat};
use crate::chat::{Chat, Completion};
use crate::column_mapping::{Pair, RowResult};
use crate::example::{EncodingReport, Example, PreferencePair};
use crate::omission::{Omission, Omissions};
use crate::record::DropReason;
use crate::templates::own::Layout;
use crate::templates::{RenderMode, TruncatedIds, TurnIds};

/// The first tokens of a prompt and of its completion, before the two are cut to fit one row.
struct Tokenized {
    prompt: TruncatedIds,
    completion: Example,
    /// The number of tokens in the whole completion.
    completion_len: usize,
    omissions: Omissions,
}

impl Tokenized {
    fn with_limit(limit: usize, omissions: Omissions) -> Self {
        Self { prompt: TruncatedIds::with_limit(limit), completion: Example::default(), completion_len: 0, omissions }
    }

    /// Appends to the completion, of which at most `limit` tokens are kept.
    fn append(&mut self, ids: &[u32], full_len: usize, is_trained: bool, limit: usize) {
        let room = limit - self.completion.ids.len();
        self.completion.extend(&ids[..ids.len().min(room)], is_trained);
        self.completion_len += full_len;
    }

    /// Returns the first `prompt_len` tokens of `prompt`, followed by the first `completion_len` of the completion.
    fn after(&self, prompt: &TruncatedIds, prompt_len: usize, completion_len: usize) -> Example {
        let mut example = Example::default();
        example.extend(&prompt.ids[..prompt_len.min(prompt.ids.len())], false);
        example.ids.extend(self.completion.ids.iter().take(completion_len));
        example.labels.extend(self.completion.labels.iter().take(completion_len));
        // Nothing predicts the first token, which is the completion's if the prompt has none.
        if let Some(first) = example.labels.first_mut() {
            *first = None;
        }
        example
    }
}

/// Returns the length of the start that two texts share, without a word that they end differently or the space before
/// it.
fn shared_start_len(chosen: &str, rejected: &str) -> usize {
    let same_bytes = chosen.bytes().zip(rejected.bytes()).take_while(|(a, b)| a == b).count();
    let shared = &chosen[..chosen.floor_char_boundary(same_bytes)];
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric();
    let parts_in_word = [chosen, rejected].iter().any(|text| text[shared.len()..].starts_with(is_in_word));
    let shared = if parts_in_word { shared.trim_end_matches(is_in_word) } else { shared };
    shared.strip_suffix(' ').unwrap_or(shared).len()
}

fn without_trained_token(cutoff_len: usize) -> DropReason {
    DropReason { reason: "a reply has no token to train on".to_owned(), detail: format!("cutoff_len is {cutoff_len}") }
}

impl Encoder {
    /// Encodes both sides of a pair, which are truncated alike. A stage that trains on pairs drops one that would
    /// teach nothing. A guest in stage sft gets it all the same.
    pub(crate) fn encode_pair(&self, pair: Pair) -> RowResult<(PreferencePair, EncodingReport)> {
        // LLaMA-Factory gives both sides the chosen one's prompt. Under the model's own template each side is
        // tokenized whole, since the end of the prompt may merge with the start of the reply.
        let shares_prompt = matches!(pair, Pair::Chats { .. }) && self.named_template().is_some();
        let (chosen, rejected) = match pair {
            Pair::Chats { chosen, rejected } => {
                (self.tokenize_completion(*chosen, true)?, self.tokenize_completion(*rejected, !shares_prompt)?)
            }
            Pair::Texts { chosen, rejected } => {
                let prompt_len = shared_start_len(&chosen, &rejected);
                (self.tokenize_plain(&chosen, prompt_len)?, self.tokenize_plain(&rejected, prompt_len)?)
            }
        };
        let rejected_prompt = if shares_prompt { &chosen.prompt } else { &rejected.prompt };
        let prompt_len = chosen.prompt.full_len.max(rejected_prompt.full_len);
        let kept =
            split_budget(prompt_len, chosen.completion_len.max(rejected.completion_len), self.settings.row_len());
        let pair = PreferencePair {
            chosen: chosen.after(&chosen.prompt, kept.prompt, kept.reply),
            rejected: rejected.after(rejected_prompt, kept.prompt, kept.reply),
        };
        let mut omissions = chosen.omissions;
        omissions.merge(rejected.omissions);
        check_tools_are_kept(&omissions)?;
        let report = EncodingReport { truncation: kept.truncation, omissions };
        if self.settings.row_kind() != RowKind::Pair {
            return Ok(Ok((pair, report)));
        }

        let cutoff_len = self.settings.cutoff_len;
        if pair.chosen.ids == pair.rejected.ids {
            let (reason, detail) = if kept.reply < chosen.completion_len.max(rejected.completion_len) {
                (format!("their two sides are equal once cut to cutoff_len {cutoff_len}"), "raise cutoff_len")
            } else {
                ("their two sides are equal".to_owned(), "it states no preference")
            };
            return Ok(Err(DropReason { reason, detail: detail.to_owned() }));
        }
        if !pair.chosen.has_label() || !pair.rejected.has_label() {
            return Ok(Err(without_trained_token(cutoff_len)));
        }
        Ok(Ok((pair, report)))
    }

    /// Encodes the reply of a row of feedback.
    pub(crate) fn encode_feedback(&self, completion: Completion) -> RowResult<(Example, EncodingReport)> {
        let (example, report) = self.encode_completion(completion)?;
        check_tools_are_kept(&report.omissions)?;
        Ok(if example.has_label() {
            Ok((example, report))
        } else {
            Err(without_trained_token(self.settings.cutoff_len))
        })
    }

    /// Encodes a chat for generation, as LLaMA-Factory's unsupervised processor does. The last reply is the label,
    /// whatever its weight, and all before it is the prompt.
    pub(crate) fn encode_last_reply(&self, mut chat: Chat) -> Result<(Example, EncodingReport)> {
        let Some(last_turn) = chat.turns.iter().rposition(|turn| turn.reply.is_some()) else {
            return self.encode_dialogue(chat);
        };
        chat.turns.truncate(last_turn + 1);
        if let Some(reply) = &mut chat.turns[last_turn].reply {
            reply.is_untrained = false;
        }
        self.encode_completion(Completion { chat, first_turn: last_turn })
    }

    /// Encodes a prompt and its completion in at most one row's length.
    pub(crate) fn encode_completion(&self, completion: Completion) -> Result<(Example, EncodingReport)> {
        let tokenized = self.tokenize_completion(completion, true)?;
        let kept = split_budget(tokenized.prompt.full_len, tokenized.completion_len, self.settings.row_len());
        let example = tokenized.after(&tokenized.prompt, kept.prompt, kept.reply);
        Ok((example, EncodingReport { truncation: kept.truncation, omissions: tokenized.omissions }))
    }

    /// Applies the template. Unless the caller `needs_prompt`, the prompt's earlier turns are left out.
    fn tokenize_completion(
        &self,
        Completion { chat, first_turn }: Completion,
        needs_prompt: bool,
    ) -> Result<Tokenized> {
        let limit = self.settings.row_len();
        let turns = chat.turns.len();
        let mode = if first_turn + 1 == turns { RenderMode::LastReply } else { RenderMode::AllReplies };
        let TemplatedChat { mut tokenize_turn, is_trained, omissions } = self.apply_template(chat, mode, limit)?;
        let final_eos = self.final_eos()?;
        let mut tokenized = Tokenized::with_limit(limit, omissions);
        let skipped = if needs_prompt { 0 } else { first_turn };
        for (index, is_trained) in is_trained.into_iter().enumerate().take(turns).skip(skipped) {
            let TurnIds { prompt, reply } = tokenize_turn(index, limit)?;
            if index <= first_turn {
                tokenized.prompt.append(&prompt);
            } else {
                tokenized.append(&prompt.ids, prompt.full_len, false, limit);
            }
            if index < first_turn {
                tokenized.prompt.append(&reply);
            } else {
                tokenized.append(&reply.ids, reply.full_len, is_trained, limit);
            }
        }
        if let Some(eos) = final_eos {
            tokenized.append(&[eos], 1, true, limit);
        }
        Ok(tokenized)
    }

    /// Tokenizes a text without any template, and ends it with EOS. Its first `prompt_len` bytes are the prompt.
    fn tokenize_plain(&self, text: &str, prompt_len: usize) -> Result<Tokenized> {
        let limit = self.settings.row_len();
        let eos = self.required_eos()?;
        let eos_text = self.tokenizer.id_to_token(eos).unwrap_or_default();
        let text = self.tokenizer.text_before(text.strip_suffix(&eos_text).unwrap_or(text), eos);
        let (prompt, reply) = text.split_at(prompt_len.min(text.len()));
        let TurnIds { prompt, reply } = Layout::of_one_turn(prompt, reply).tokenize(&self.tokenizer, limit)?.remove(0);

        let mut tokenized = Tokenized::with_limit(limit, Omissions::default());
        tokenized.omissions.add(Omission::Template);
        if let Some(bos) = self.document_bos().filter(|bos| prompt.ids.first() != Some(bos)) {
            tokenized.prompt.extend(&[bos]);
        }
        tokenized.prompt.append(&prompt);
        tokenized.append(&reply.ids, reply.full_len, true, limit);
        tokenized.append(&[eos], 1, true, limit);
        Ok(tokenized)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shared_start_ends_before_the_first_word_that_differs() {
        for (chosen, rejected, prompt) in [
            ("The sky is blue.", "The sky is green.", "The sky is"),
            ("The sky is blue.", "The sky is black.", "The sky is"),
            ("It is.", "It is!", "It is"),
            ("天是蓝的", "天是绿的", "天是"),
            ("Yes", "No", ""),
        ] {
            assert_eq!(&chosen[..shared_start_len(chosen, rejected)], prompt);
        }
    }
}
