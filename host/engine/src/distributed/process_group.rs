//! The ranks of one run, as each of them sees the others.

use std::cell::Cell;
use std::time::{Duration, Instant};

use fthost_backend::{Buf, Communicator, DType, Device, Library, NcclUniqueId, PendingCommunicator};
use fthost_model::device_error;
use fthost_types::{Error, RankInfo, Reason, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::all_reduce::{NCCL_DEADLINE, through_nccl, through_relay, with_nccl_deadline};
use super::relay::Relay;

/// How often the ranks compare their progress while NCCL starts.
const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Every rank must call the same collectives in the same order. With a `world_size` of 1, they cost nothing.
pub struct ProcessGroup<'a> {
    pub rank_info: RankInfo,
    /// A rank that is alone has no relay.
    relay: Option<&'a dyn Relay>,
    uses_nccl: Cell<bool>,
}

impl<'a> ProcessGroup<'a> {
    pub fn new(rank_info: RankInfo, relay: &'a dyn Relay) -> Self {
        Self { rank_info, relay: (rank_info.world_size > 1).then_some(relay), uses_nccl: Cell::new(false) }
    }

    /// A group of one rank.
    pub fn alone() -> Self {
        Self { rank_info: RankInfo { rank: 0, world_size: 1 }, relay: None, uses_nccl: Cell::new(false) }
    }

    /// Whether this is rank 0, which makes the run's decisions and alone writes files.
    pub fn is_leader(&self) -> bool {
        self.rank_info.rank == 0
    }

    /// Returns every rank's `value`, in rank order. It is meant for small values, which travel as JSON.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some(relay) = self.relay else { return Ok(vec![value]) };
        let values = relay.all_gather(json!(value))?;
        serde_json::from_value(values.into())
            .map_err(|cause| Error::failed(Reason::Internal, format!("the ranks are out of step: {cause}")))
    }

    /// Returns the `value` of rank 0.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        Ok(self.all_gather(value)?.swap_remove(0))
    }

    /// Replaces the f32 values of a flat buffer with their sums over all ranks.
    pub(crate) fn all_reduce(&self, device: &mut Device, flat: Buf) -> Result<()> {
        match self.relay {
            None => Ok(()),
            Some(relay) if self.uses_nccl.get() => through_nccl(relay, device, flat),
            Some(relay) => through_relay(relay, device, flat),
        }
    }

    /// Gives every rank the contents of rank 0's flat buffer, as an all-reduce to which the other ranks add zeros.
    pub(crate) fn broadcast_buffer(&self, device: &mut Device, flat: Buf) -> Result<()> {
        if !self.is_leader() {
            device.zero(flat).map_err(device_error)?;
        }
        self.all_reduce(device, flat)
    }

    /// Refuses to go on unless this rank has the same `hash` as rank 0. `what` names the hashed input, such as "weights".
    pub fn check_same_input(&self, what: &str, hash: u64) -> Result<()> {
        let first = self.broadcast(hash)?;
        if first == hash {
            return Ok(());
        }
        let found = format!("has read other {what} than the first device ({hash:016x}, against {first:016x})");
        Err(Error::invalid(Reason::BadFile, format!("{found}; all must see the same files")))
    }

    /// Switches all-reduces to NCCL, if every rank wants that and NCCL works on all of them.
    /// If it was wanted and does not work, this returns the cause, and all-reduces stay with the relay.
    pub fn init_nccl(&self, device: &mut Device, is_wanted: bool, ddp_timeout: Duration) -> Result<Option<String>> {
        let Some(relay) = self.relay else { return Ok(None) };
        if self.all_gather(is_wanted)?.contains(&false) {
            return Ok(None);
        }
        let unique_id = match self.share_nccl_unique_id()? {
            Ok(unique_id) => unique_id,
            Err(cause) => return Ok(Some(cause)),
        };
        let timeout = ddp_timeout.min(NCCL_DEADLINE);
        let communicator = match self.join_nccl(&unique_id, timeout)? {
            Ok(communicator) => communicator,
            Err(cause) => return Ok(Some(cause)),
        };
        // An all-reduce that hangs blocks the GPU's stream, so the run cannot go on without NCCL after that.
        let own_fault = with_nccl_deadline(relay, timeout, || self.try_nccl(device, communicator)).err();
        let first_fault = self.all_gather(own_fault)?.into_iter().flatten().next();
        self.uses_nccl.set(first_fault.is_none());
        Ok(first_fault)
    }

    /// Loads NCCL on every rank, and gives all of them the id that rank 0 creates. All get the same inner error.
    fn share_nccl_unique_id(&self) -> Result<Result<NcclUniqueId, String>> {
        let create = || {
            Library::Nccl.load(None)?;
            if self.is_leader() { NcclUniqueId::create().map(|id| id.0) } else { Ok(Default::default()) }
        };
        let gathered = self.all_gather(create().map_err(|cause| cause.to_string()))?;
        let ids: Result<Vec<_>, String> = gathered.into_iter().collect();
        Ok(ids.map(|mut ids| NcclUniqueId(ids.swap_remove(0))))
    }

    /// Joins the NCCL communicator. The ranks compare their progress while they wait, so all of them give up as soon as
    /// one has failed or has waited for `timeout`. All get the same inner error.
    fn join_nccl(&self, unique_id: &NcclUniqueId, timeout: Duration) -> Result<Result<Communicator, String>> {
        let RankInfo { rank, world_size } = self.rank_info;
        let started = Instant::now();
        let pending = PendingCommunicator::start(unique_id, rank, world_size).map_err(|cause| cause.to_string());
        let wait = || {
            let pending = pending.as_ref().map_err(String::clone)?;
            match pending.wait(JOIN_POLL_INTERVAL).map_err(|cause| cause.to_string())? {
                None if started.elapsed() > timeout => Err(format!("NCCL did not start in {} s", timeout.as_secs())),
                joined => Ok(joined),
            }
        };
        let mut joined = Ok(None);
        loop {
            if let Ok(None) = joined {
                joined = wait();
            }
            let own_progress = joined.as_ref().map(Option::is_some).map_err(String::clone);
            let progress: Result<Vec<bool>, String> = self.all_gather(own_progress)?.into_iter().collect();
            match progress {
                Err(cause) => return Ok(Err(format!("{cause}; run with NCCL_DEBUG=INFO to see why"))),
                Ok(has_joined) if has_joined.contains(&false) => {}
                Ok(_) => {
                    if let Ok(Some(communicator)) = joined {
                        return Ok(Ok(communicator));
                    }
                }
            }
        }
    }

    /// Gives the device its communicator, and tests that by counting the ranks with an all-reduce.
    fn try_nccl(&self, device: &mut Device, communicator: Communicator) -> Result<(), String> {
        let world_size = self.rank_info.world_size;
        let count = device.scope(|device| {
            let count = device.push([1, 1], DType::F32)?;
            device.write(count, &[1.0_f32])?;
            device.set_communicator(communicator)?;
            device.all_reduce(count)?;
            device.read(count)
        });
        match count {
            Ok(count) if count == [world_size as f32] => Ok(()),
            Ok(count) => Err(format!("NCCL counted {count:?} of {world_size} GPUs")),
            Err(cause) => Err(cause.to_string()),
        }
    }
}
