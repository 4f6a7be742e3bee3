use clap::Args;
use fthost_types::{Reason, Result};

use crate::client::ServerArguments;
use crate::client::follow::LogFollower;

#[derive(Args)]
pub struct Arguments {
    id: u64,
    /// Go on until the job ends
    #[arg(long, short)]
    follow: bool,
    /// Pass control characters on, where they are otherwise spelled out
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    server: ServerArguments,
}

pub async fn execute(Arguments { id, follow, raw, server }: Arguments) -> Result<()> {
    let client = server.connect()?;
    let mut follower = LogFollower::new(&client, id, [raw; 2]);
    let shown = match follower.catch_up().await {
        Ok(_) if follow => follower.follow_until_ended().await,
        other => other,
    };
    shown.map(drop).or_else(|error| if error.reason == Reason::Unread { Ok(()) } else { Err(error) })
}
