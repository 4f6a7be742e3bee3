//! Formats a dataset's rows and their lengths, as `fthost data` shows them.

use std::io::{self, IsTerminal};

use fthost_protocol::{LengthHistogram, ShownRow};
use serde_json::{Map, Value, json};

use super::text::escape_control;

/// The width of the histogram's longest bar, in characters.
const BAR_WIDTH: u64 = 30;

/// How the trained tokens of a row stand out from the others.
struct Highlight {
    open: &'static str,
    close: &'static str,
    legend: &'static str,
}

const GREEN: Highlight = Highlight { open: "\x1b[1;32m", close: "\x1b[0m", legend: "green" };
const BRACKETS: Highlight = Highlight { open: "⟦", close: "⟧", legend: "in ⟦ ⟧" };

/// Formats a row as JSON with its token ids, or as text with its trained tokens highlighted.
pub fn format_row(row: &ShownRow) -> String {
    let mut members = Map::new();
    add_ids(row, "", &mut members);
    if members.contains_key("input_ids") { Value::Object(members).to_string() } else { format_text(row, "") }
}

/// Adds the row's ids and labels, if it has them, under keys that begin with `prefix`. The first sequence of a row
/// always has the keys `input_ids` and `labels`, and the second has LLaMA-Factory's keys for it.
fn add_ids(row: &ShownRow, prefix: &str, members: &mut Map<String, Value>) {
    match row {
        ShownRow::Ids { input_ids, labels } => {
            members.insert(format!("{prefix}input_ids"), json!(input_ids));
            members.insert(format!("{prefix}labels"), json!(labels));
        }
        ShownRow::Text { .. } => {}
        ShownRow::Pair { chosen, rejected } => {
            add_ids(chosen, "", members);
            add_ids(rejected, "rejected_", members);
        }
        ShownRow::Feedback { reply, is_desirable, mismatched } => {
            add_ids(reply, "", members);
            add_ids(mismatched, "kl_", members);
            members.insert("label".to_owned(), json!(is_desirable));
        }
    }
}

/// Formats each sequence of a row under a heading, which begins with `title`.
fn format_text(row: &ShownRow, title: &str) -> String {
    match row {
        ShownRow::Ids { .. } => String::new(),
        ShownRow::Text { tokens, stretches } => {
            let has_colour = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            let Highlight { open, close, legend } = if has_colour { GREEN } else { BRACKETS };
            let mut body = String::new();
            for (text, is_trained) in stretches {
                let text = escape_control(text);
                if *is_trained {
                    body += &format!("{open}{text}{close}");
                } else {
                    body += &text;
                }
            }
            format!("── {title}{tokens} tokens; the trained ones are {legend}\n{body}\n")
        }
        ShownRow::Pair { chosen, rejected } => format_text(chosen, "chosen: ") + &format_text(rejected, "rejected: "),
        // The mismatched sequence is never trained, and has nothing that the other rows do not show.
        ShownRow::Feedback { reply, is_desirable: true, .. } => format_text(reply, "desirable: "),
        ShownRow::Feedback { reply, is_desirable: false, .. } => format_text(reply, "undesirable: "),
    }
}

/// Formats the dataset's totals, followed by a bar for each band of row lengths.
pub fn length_histogram(LengthHistogram { rows, tokens, trained, held_out, bands }: &LengthHistogram) -> String {
    let mut text = format!("{rows} rows have {tokens} tokens, of which {trained} are trained");
    if *held_out > 0 {
        text += &format!(", and {held_out} more rows are held out");
    }
    text.push('.');

    let largest_count = bands.iter().map(|(_, count)| *count).max().unwrap_or(1);
    for (longest, count) in bands {
        let bar = "█".repeat((BAR_WIDTH * count).div_ceil(largest_count) as usize);
        text += format!("\n  up to {longest:>7} tokens {count:>9}  {bar}").trim_end();
    }
    text
}
