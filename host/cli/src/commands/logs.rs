//! `fthost logs`: prints a job's stdout and stderr, and follows them if asked.

use clap::Args;
use fthost_types::{Reason, Result};

use crate::client::ServerArguments;
use crate::client::follow::{LogFollower, RawStreams};

#[derive(Args)]
pub struct Arguments {
    /// The job's id
    id: u64,
    /// Go on until the job ends
    #[arg(long, short)]
    follow: bool,
    /// Print control characters as they are, instead of escaping them
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    server: ServerArguments,
}

pub async fn execute(Arguments { id, follow, raw, server }: Arguments) -> Result<()> {
    let client = server.connect()?;
    let mut follower = LogFollower::new(&client, id, RawStreams { stdout: raw, stderr: raw });
    let shown = match follower.catch_up().await {
        Ok(_) if follow => follower.follow_until_ended().await,
        other => other,
    };
    match shown {
        Ok(_) => Ok(()),
        // A reader such as `head` may stop early, which is no failure.
        Err(error) if error.reason == Reason::Unread => Ok(()),
        Err(error) => Err(error),
    }
}
