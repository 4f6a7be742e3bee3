//! The workers of one run, as each of them sees the others. With one worker, nothing here costs anything.

use std::cell::Cell;

use fthost_backend::{Buf, DType, Device, NcclUniqueId};
use fthost_model::device_error;
use fthost_protocol::{FromWorker, ToWorker};
use fthost_types::{DeviceKind, Error, F32Bits, RankInfo, Reason, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::TrainState;
use crate::collective::{Collective, Nccl, Relayed};
use crate::link::{Link, out_of_turn};

/// `0` keeps NCCL from being used.
const USE_NCCL: &str = "FTHOST_NCCL";

pub struct ProcessGroup<'a> {
    link: &'a Link,
    pub rank_info: RankInfo,
    collective: Cell<&'static dyn Collective>,
}

impl<'a> ProcessGroup<'a> {
    pub fn new(link: &'a Link, rank_info: RankInfo) -> Self {
        Self { link, rank_info, collective: Cell::new(&Relayed) }
    }

    pub fn leads(&self) -> bool {
        self.rank_info.rank == 0
    }

    /// Every worker's `value`, in the order of their ranks, once all have given theirs.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        if self.rank_info.world_size == 1 {
            return Ok(vec![value]);
        }
        self.link.outbox.send(&FromWorker::AllGather(json!(value)));
        let ToWorker::AllGathered(values) = self.link.receive()? else { return Err(out_of_turn()) };
        serde_json::from_value(values.into()).map_err(|_| out_of_turn())
    }

    /// The leader's `value`.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        Ok(self.gather(value)?.swap_remove(0))
    }

    /// Refuses to go on unless all have read the same `what`, of which each gives a description.
    pub fn agree(&self, what: &str, found: String) -> Result<()> {
        match self.broadcast(found.clone())? {
            first if first == found => Ok(()),
            first => Err(Error::invalid(
                Reason::BadFile,
                format!(
                    "has read other {what} than the first device ({found}, against {first}); all must see the same files"
                ),
            )),
        }
    }

    /// Takes up NCCL if all are cards, and it works for all.
    pub fn connect(&self, device: &mut Device, target: DeviceKind) -> Result<()> {
        let is_wanted = target == DeviceKind::Cuda && std::env::var_os(USE_NCCL).is_none_or(|asked| asked != "0");
        if self.rank_info.world_size == 1 || self.gather(is_wanted)?.contains(&false) {
            return Ok(());
        }
        match self.try_nccl(device)? {
            Ok(()) => self.collective.set(&Nccl),
            Err(why) => self.link.outbox.notice(format!("gradients go through the host, which is slower: {why}")),
        }
        Ok(())
    }

    /// The inner error is the same for all.
    fn try_nccl(&self, device: &mut Device) -> Result<Result<(), String>> {
        let RankInfo { rank, world_size } = self.rank_info;
        let loaded =
            fthost_backend::Library::Nccl.load().and_then(|_| self.leads().then(NcclUniqueId::create).transpose());
        let loaded = loaded.map(|unique_id| unique_id.map(|own| own.0)).map_err(|cause| cause.to_string());
        let unique_id = match self.gather(loaded)?.into_iter().collect::<Result<Vec<_>, _>>() {
            Ok(mut all) => NcclUniqueId(all.swap_remove(0).unwrap_or_default()),
            Err(why) => return Ok(Err(why)),
        };
        let trial = |device: &mut Device| {
            let count = device.push([1, 1], DType::F32)?;
            device.write(count, &[1.0_f32])?;
            device.init_nccl(&unique_id, rank, world_size)?;
            device.all_reduce(count).and_then(|()| device.read(count))
        };
        let verdict = match Nccl::watched(self.link, || device.scope(trial)) {
            Ok(count) if count == [world_size as f32] => Ok(()),
            Ok(count) => Err(format!("NCCL counted {count:?} of {world_size} cards")),
            Err(cause) => Err(cause.to_string()),
        };
        Ok(self.gather(verdict)?.into_iter().collect())
    }

    fn sum(&self, device: &mut Device, column: Buf) -> Result<()> {
        self.collective.get().sum(self.link, device, column)
    }

    /// Makes each one's pending loss and gradient the sum of all of theirs.
    pub fn all_reduce_grads(&self, device: &mut Device, learner: &TrainState) -> Result<()> {
        if self.rank_info.world_size == 1 {
            return Ok(());
        }
        // They meet here and not inside NCCL, so that the broker sees who is late.
        let own = device.read(learner.pending_loss()).map_err(device_error)?[0];
        let loss: f32 = self.gather(F32Bits::from(own))?.into_iter().map(f32::from).sum();
        device.write(learner.pending_loss(), &[loss]).map_err(device_error)?;
        self.sum(device, learner.adapter.grads)
    }

    /// Gives all the leader's adapter and optimizer.
    pub fn copy_leader(&self, device: &mut Device, learner: &mut TrainState) -> Result<()> {
        learner.steps = self.broadcast(learner.steps)?;
        for column in learner.state().into_iter().filter(|_| self.rank_info.world_size > 1) {
            if !self.leads() {
                device.zero(column).map_err(device_error)?;
            }
            self.sum(device, column)?;
        }
        Ok(())
    }
}
