//! `fthost chat`: talks to a model with its adapter, one line of standard input at a time.

use std::io::{self, IsTerminal};

use fthost_broker::Trainer;
use fthost_config::{ChatSettings, Document, ExportDType, Settings};
use fthost_protocol::Task;
use fthost_types::{Error, Grants, Result};
use serde_json::json;

use crate::display::{Display, to_stderr, to_stdout};
use crate::flags::{ConfigArguments, Flags};
use crate::interrupt::Interrupts;

pub async fn execute(arguments: &ConfigArguments, flags: &Flags) -> Result<()> {
    let mut config = Document::parse(&arguments.read_or_open_folder()?)?;
    let display = Display::new(false);
    let settings = Settings::parse(&config.to_string())?;
    if let Some(key) = settings.chat.unsupported {
        return Err(Error::unsupported(format!("{key} is not supported; remove it")));
    }
    // A training config will do for a chat, once all that concerns training is taken out.
    for assignment in ["do_train=false", "stage=sft", "dataset=null", "eval_dataset=null", "val_size=null"] {
        config.set(assignment)?;
    }
    let follows_stored_precision = apply_infer_dtype(&mut config, settings.export.dtype)?;
    config.drop_loop_keys();
    let broker = flags.broker(Grants::Everything, display.clone(), Task::Trainer).await?;
    if let Some(notice) = arguments.unused_result_notice(&settings) {
        to_stderr(&format!("notice: {notice}"));
    }
    let chat = async {
        let trainer = broker.open_chat(config.to_string(), follows_stored_precision).await?;
        chat_loop(trainer, &settings.chat, &display, flags.json).await
    };
    Interrupts::new(flags.timeout)?.guard_and_close(&broker, chat).await
}

/// Sets the keys for the precision that `infer_dtype` names. Returns whether the config leaves the precision open.
fn apply_infer_dtype(config: &mut Document, infer_dtype: Option<ExportDType>) -> Result<bool> {
    match infer_dtype {
        None => return Ok(config.get("bf16").is_none_or(|value| value.is_null())),
        Some(ExportDType::F32) => {
            for assignment in ["bf16=false", "fp16=false", "pure_bf16=false"] {
                config.set(assignment)?;
            }
        }
        Some(_) => config.set("bf16=true")?,
    }
    Ok(false)
}

/// Reads the user's next line, after a prompt on a terminal. It returns `None` at the end of the input.
async fn next_line() -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        eprint!("> ");
    }
    let line = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose()).await.map_err(io::Error::other);
    line.flatten().map_err(|cause| Error::io("standard input", &cause))
}

async fn chat_loop(trainer: Trainer, settings: &ChatSettings, display: &Display, as_json: bool) -> Result<()> {
    let mut messages = Vec::new();
    let ChatSettings { temperature, top_p, top_k, max_new_tokens, .. } = *settings;
    let options =
        json!({ "temperature": temperature, "top_p": top_p, "top_k": top_k, "max_new_tokens": max_new_tokens })
            .to_string();
    let cutoff_len = trainer.info().cutoff_len;
    display.print_line("Each line is a message. `clear` forgets the conversation, and `exit` ends it.");
    while let Some(line) = next_line().await?.filter(|line| line.trim() != "exit") {
        match line.trim() {
            "" => continue,
            "clear" => {
                messages.clear();
                continue;
            }
            text => messages.push(json!({ "role": "user", "content": text })),
        }
        // The oldest turns are dropped until the prompt leaves room for a reply.
        let prompt = loop {
            let tokens = trainer.encode_chat(json!({ "messages": messages }).to_string()).await?.example.tokens;
            if messages.len() == 1 || tokens.len() + max_new_tokens.min(cutoff_len / 2) <= cutoff_len {
                break tokens;
            }
            display
                .print_line(&format!("notice: the oldest turn is forgotten, to stay within cutoff_len {cutoff_len}"));
            messages.drain(..2);
        };
        if prompt.len() >= cutoff_len {
            display
                .print_line(&format!("notice: that has {} tokens, so it is left out; raise cutoff_len", prompt.len()));
            messages.clear();
            continue;
        }
        let reply;
        if as_json {
            reply = trainer.sample(vec![prompt], &options).await?.pop().unwrap_or_default();
            to_stdout(&json!({ "text": reply.text, "tokens": reply.tokens, "stopped": reply.stopped }).to_string())?;
        } else {
            // The display prints the reply as it is sampled, so only the line break is left to print.
            reply = trainer.stream(prompt, &options).await?;
            to_stdout("")?;
        }
        if !reply.stopped {
            display.print_line("notice: the reply was cut at max_new_tokens or cutoff_len");
        }
        messages.push(json!({ "role": "assistant", "content": reply.text }));
    }
    Ok(())
}
