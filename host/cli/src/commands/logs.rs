use clap::Args;
use fthost_types::{Reason, Result};

use crate::client::Remote;
use crate::client::follow::Follower;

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
    remote: Remote,
}

pub async fn execute(Arguments { id, follow, raw, remote }: Arguments) -> Result<()> {
    let client = remote.connect()?;
    let mut follower = Follower::new(&client, id, [raw; 2]);
    let shown = match follower.catch_up().await {
        Ok(_) if follow => follower.until_the_end().await,
        other => other,
    };
    shown.map(drop).or_else(|error| if error.reason == Reason::Unread { Ok(()) } else { Err(error) })
}
