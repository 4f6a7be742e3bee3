//! Formats a dataset's rows and their lengths, as `fthost data` shows them.

use std::io::{self, IsTerminal};

use fthost_protocol::{LengthHistogram, ShownRow};
use serde_json::json;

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
    match row {
        ShownRow::Ids { input_ids, labels } => json!({ "input_ids": input_ids, "labels": labels }).to_string(),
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
            format!("── {tokens} tokens; the trained ones are {legend}\n{body}\n")
        }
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
