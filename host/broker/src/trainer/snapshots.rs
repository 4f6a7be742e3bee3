//! A trainer's named, frozen copies of its adapter.

use fthost_protocol::Call;
use fthost_types::{Error, Reason, Result};

use super::Trainer;
use crate::arguments::{BUILT_IN_POLICIES, CALL_LIMITS, bad_argument, require};

/// The most bytes in the name of a snapshot.
const MAX_NAME: usize = 64;

fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    require((1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed), || {
        format!("a snapshot's name must have 1 to {MAX_NAME} ASCII letters, digits, `_`, `-` and `.`")
    })?;
    require(BUILT_IN_POLICIES.iter().all(|(taken, _)| *taken != name), || {
        format!("{name} is a policy that every trainer has, and no snapshot; choose another name")
    })
}

impl Trainer {
    fn find_snapshot(&self, name: &str) -> Option<usize> {
        self.info.snapshots.iter().position(|known| known == name)
    }

    /// Keeps a copy of the adapter under `name`. If that fails, an earlier snapshot of that name stays as it was.
    pub async fn snapshot(&mut self, name: String) -> Result<()> {
        check_name(&name)?;
        let limit = CALL_LIMITS.snapshots;
        if self.find_snapshot(&name).is_none() && self.info.snapshots.len() == limit {
            let message = format!("the trainer holds {limit} snapshots, which is the limit; drop or replace one");
            return Err(Error::invalid(Reason::TooLarge, message));
        }
        if let Err(error) = self.call(Call::StageSnapshot).await {
            // Some ranks may have their copies. If the workers have ended, the first error has said why.
            let _ = self.call(Call::DiscardSnapshot).await;
            return Err(error);
        }
        self.call_and_update_info(Some(Call::KeepSnapshot(name))).await
    }

    pub async fn drop_snapshot(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        let Some(index) = self.find_snapshot(name) else {
            return Err(bad_argument(format!("there is no snapshot {name}; `info` lists the snapshots")));
        };
        self.call_and_update_info(Some(Call::DropSnapshot(index))).await
    }
}
