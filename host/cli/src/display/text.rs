//! Writes text, JSON, tables and errors to the standard streams.

use std::io::{self, BufWriter, Write};

use fthost_types::{Error, Result};
use serde::Serialize;
use serde_json::json;

/// Escapes every control character but the line break. Messages quote users' files, which must not drive the terminal.
pub fn escape_control(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() && character != '\n' {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Prints `line` to stderr, with its control characters escaped.
pub fn to_stderr(line: &str) {
    // A closed stderr is no reason to lose a run.
    let _ = writeln!(io::stderr(), "{}", escape_control(line));
}

/// Prints `text` and a line break to stdout as they are. The caller escapes whatever came from a user.
pub fn to_stdout(text: &str) -> Result<()> {
    check_stdout(writeln!(io::stdout(), "{text}"))
}

/// Writes a line of JSON piece by piece, so that a long one is never held in memory.
pub fn json_to_stdout(value: &impl Serialize) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let written = serde_json::to_writer(&mut out, value).map_err(io::Error::from);
    check_stdout(written.and_then(|()| writeln!(out)).and_then(|()| out.flush()))
}

/// Prints a command's error, and returns the exit code for it.
pub fn report_error(error: &Error, as_json: bool) -> u8 {
    to_stderr(&format!("error: {error}"));
    if as_json {
        // If stdout fails too, there is nowhere left to report that.
        let _ = to_stdout(&json!({ "error": error }).to_string());
    }
    error.code.exit_code()
}

/// Turns a failed write into an error. A broken pipe is none, since it only means that a reader such as `head` is done.
fn check_stdout(written: io::Result<()>) -> Result<()> {
    match written {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("standard output", &cause)),
        _ => Ok(()),
    }
}

/// Lays out `rows` in aligned columns. The cells hold users' text, so even a line break in them is escaped.
pub fn table<const N: usize>(headers: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut all_rows = vec![headers.map(String::from)];
    all_rows.extend(rows.map(|row| row.map(|cell| escape_control(&cell).replace('\n', "\\n"))));
    let widths: [_; N] =
        std::array::from_fn(|column| all_rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));

    let mut lines = Vec::new();
    for row in &all_rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        lines.push(line.trim_end().to_owned());
    }
    lines.join("\n")
}
