//! Encodes a chat: truncates its turns to `cutoff_len`, and masks the labels of what is not trained.

use fthost_config::DataSettings;
use fthost_types::{EncodedRow, Error, Reason, Result, RowDetails};

use super::{Encoder, TemplatedChat};
use crate::bad_dataset;
use crate::chat::Chat;
use crate::example::{EncodingReport, Example, Truncation};
use crate::omission::{Omission, Omissions};
use crate::templates::{RenderMode, TurnIds};

/// How many tokens of a prompt and of its reply are kept.
pub(super) struct KeptLengths {
    pub prompt: usize,
    pub reply: usize,
    pub truncation: Truncation,
}

/// Divides a budget of tokens between a prompt and its reply, as LLaMA-Factory's `infer_seqlen` does. A short one is
/// kept whole, and two long ones are truncated in proportion.
pub(super) fn split_budget(prompt_len: usize, reply_len: usize, budget: usize) -> KeptLengths {
    let max_reply = if 2 * reply_len < budget {
        budget
    } else if 2 * prompt_len < budget {
        budget - prompt_len
    } else {
        (budget as f64 * (reply_len as f64 / (prompt_len + reply_len) as f64)) as usize
    };
    let reply = reply_len.min(max_reply);
    let prompt = prompt_len.min(budget - reply);
    let truncation = if prompt < prompt_len {
        Truncation::Prompt
    } else if reply < reply_len {
        Truncation::Reply
    } else {
        Truncation::None
    };
    KeptLengths { prompt, reply, truncation }
}

/// Refuses a guest's chat, or a row of a preference stage, whose template has left out its tools or tool calls. In a
/// dataset's other rows those omissions are only counted.
pub(super) fn check_tools_are_kept(omissions: &Omissions) -> Result<()> {
    if omissions.contains(&Omission::Tools) || omissions.contains(&Omission::Calls) {
        let found = "has tools or calls of them, which the model's chat template leaves out";
        return Err(bad_dataset(format!("{found}; name a template with `template`")));
    }
    Ok(())
}

impl Encoder {
    /// Encodes a chat that a guest gives as JSON. If the user or a tool speaks last, the chat is a prompt for sampling:
    /// it then ends with the assistant's header, and is never truncated.
    pub fn encode_chat(&self, json: &str) -> Result<EncodedRow> {
        let allows_any_order = self.named_template().is_none();
        let chat = Chat::parse(json, allows_any_order)?;
        let bad_argument = |error: Error| Error::invalid(Reason::BadArgument, format!("chat: {error}"));
        self.check_media_placeholders(chat.messages()).map_err(bad_argument)?;
        let awaits_reply = chat.turns.iter().any(|turn| turn.reply.is_none());
        let encoded = if awaits_reply { self.encode_prompt(chat) } else { self.encode_dialogue(chat) };

        let (example, report) = encoded.map_err(bad_argument)?;
        check_tools_are_kept(&report.omissions).map_err(bad_argument)?;
        self.queue_omission_notices(report.omissions);
        let details = RowDetails { truncated: report.truncation != Truncation::None, ..RowDetails::default() };
        Ok(EncodedRow { example: example.into(), details })
    }

    fn encode_prompt(&self, chat: Chat) -> Result<(Example, EncodingReport)> {
        let TemplatedChat { mut tokenize_turn, is_trained, mut omissions } =
            self.apply_template(chat, RenderMode::GenerationPrompt, usize::MAX)?;
        let mut example = Example::default();
        for (index, is_trained) in is_trained.into_iter().enumerate() {
            let TurnIds { prompt, reply } = tokenize_turn(index, usize::MAX)?;
            example.extend(&prompt.ids, self.settings.train_on_prompt);
            example.extend(&reply.ids, is_trained && !self.settings.mask_history);
        }
        // A prompt for sampling is meant to be what a server would give the model.
        omissions.remove(&Omission::EarlierReasoning);
        Ok((example, EncodingReport { truncation: Truncation::None, omissions }))
    }

    /// Encodes a chat for supervised fine-tuning, in at most one row's length.
    pub(crate) fn encode_dialogue(&self, mut chat: Chat) -> Result<(Example, EncodingReport)> {
        let DataSettings { train_on_prompt, mask_history, preserve_thinking, .. } = self.settings;
        let final_eos = self.final_eos()?;
        let mut budget = self.settings.row_len() - usize::from(final_eos.is_some());
        // Under `mask_history` the last turn is the one that is trained, so it must be one with a reply.
        let unanswered = chat.turns.pop_if(|turn| mask_history && turn.reply.is_none());
        let mode = if mask_history && !preserve_thinking { RenderMode::LastReply } else { RenderMode::AllReplies };
        let TemplatedChat { mut tokenize_turn, is_trained, mut omissions } = self.apply_template(chat, mode, budget)?;
        if unanswered.is_some() {
            omissions.add(Omission::MessagesAfterLastReply);
        }

        // The budget goes to the oldest turns first, or to the newest if only that one is trained.
        let turn_count = is_trained.len();
        let mut turns = Vec::new();
        let mut truncation = Truncation::None;
        for turns_done in 0..turn_count {
            if budget == 0 {
                truncation = truncation.max(Truncation::Reply);
                break;
            }
            let index = if mask_history { turn_count - 1 - turns_done } else { turns_done };
            let TurnIds { prompt, reply } = tokenize_turn(index, budget)?;
            let kept = split_budget(prompt.full_len, reply.full_len, budget);
            budget -= kept.prompt + kept.reply;
            truncation = truncation.max(kept.truncation);

            let is_masked_history = mask_history && turns_done > 0;
            let mut turn = Example::default();
            turn.extend(&prompt.ids[..kept.prompt], train_on_prompt);
            turn.extend(&reply.ids[..kept.reply], is_trained[index] && !is_masked_history);
            // With `efficient_eos`, EOS is the label of the first token of each later prompt.
            if turns_done > 0 && kept.prompt > 0 && final_eos.is_some() {
                turn.labels[0] = final_eos;
            }
            turns.push(turn);
        }
        if mask_history {
            turns.reverse();
        }

        let ids = turns.iter().flat_map(|turn| turn.ids.iter().copied()).chain(final_eos).collect();
        let labels = turns.iter().flat_map(|turn| turn.labels.iter().copied()).chain(final_eos.map(Some)).collect();
        Ok((Example { ids, labels, parts: Vec::new() }, EncodingReport { truncation, omissions }))
    }
}
