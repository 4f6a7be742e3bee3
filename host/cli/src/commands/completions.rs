//! `fthost completions`: prints a shell's completion script.

use clap::{Args, Command};
use clap_complete::Shell;
use fthost_types::Result;

use crate::display::to_stdout;

#[derive(Args)]
pub struct Arguments {
    /// The shell that will read the script
    shell: Shell,
}

pub fn execute(Arguments { shell }: Arguments, mut command: Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "fthost", &mut script);
    to_stdout(String::from_utf8_lossy(&script).trim_end())
}
