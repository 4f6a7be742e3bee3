//! Text on its way to the standard streams.

use std::io::{self, BufWriter, Write};

use fthost_types::{Error, Result};
use serde::Serialize;

/// Messages quote users' files, so control characters in them are spelled out, not obeyed.
pub fn escape_control(text: &str) -> String {
    let spell = |letter: char| {
        if letter.is_control() && letter != '\n' { letter.escape_default().to_string() } else { letter.into() }
    };
    text.chars().map(spell).collect()
}

pub fn to_stderr(line: &str) {
    // A closed stderr is no reason to lose a run.
    let _ = writeln!(io::stderr(), "{}", escape_control(line));
}

pub fn to_stdout(text: &str) -> Result<()> {
    check_stdout(writeln!(io::stdout(), "{text}"))
}

/// Writes a line of JSON piece by piece, so that a long one is never held in memory.
pub fn json_to_stdout(value: &impl Serialize) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let written = serde_json::to_writer(&mut out, value).map_err(io::Error::from);
    check_stdout(written.and_then(|()| writeln!(out)).and_then(|()| out.flush()))
}

/// A reader that has gone, such as `head`, is no failure.
fn check_stdout(written: io::Result<()>) -> Result<()> {
    match written {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("standard output", &cause)),
        _ => Ok(()),
    }
}

/// Columns of users' text, in which even a line break is spelled out.
pub fn table<const N: usize>(headers: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let spelled = rows.map(|row| row.map(|cell| escape_control(&cell).replace('\n', "\\n")));
    let rows: Vec<_> = [headers.map(String::from)].into_iter().chain(spelled).collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
