//! A dataset's rows and their lengths, as `fthost data` shows them.

use std::io::{self, IsTerminal};

use fthost_protocol::{Lengths, ShownRow};
use serde_json::json;

use super::escape_control;

pub fn row(shown: &ShownRow) -> String {
    match shown {
        ShownRow::Ids { input_ids, labels } => json!({ "input_ids": input_ids, "labels": labels }).to_string(),
        ShownRow::Text { tokens, stretches } => {
            let has_colour = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            let ([open, close], legend) =
                if has_colour { (["\x1b[1;32m", "\x1b[0m"], "green") } else { (["⟦", "⟧"], "in ⟦ ⟧") };
            let marked = |(text, trained): &(String, bool)| match trained {
                true => format!("{open}{}{close}", escape_control(text)),
                false => escape_control(text),
            };
            format!(
                "── {tokens} tokens; the trained ones are {legend}\n{}\n",
                stretches.iter().map(marked).collect::<String>()
            )
        }
    }
}

pub fn length_histogram(Lengths { rows, tokens, trained, held_out, bands }: &Lengths) -> String {
    let most = bands.iter().map(|(_, count)| *count).max().unwrap_or(1);
    let bars = bands.iter().map(|(longest, count)| {
        format!("\n  up to {longest:>7} tokens {count:>9}  {}", "█".repeat((30 * count).div_ceil(most) as usize))
            .trim_end()
            .to_owned()
    });
    let others = if *held_out > 0 { format!(", and {held_out} more rows are held out") } else { String::new() };
    format!("{rows} rows have {tokens} tokens, of which {trained} are trained{others}.{}", bars.collect::<String>())
}
