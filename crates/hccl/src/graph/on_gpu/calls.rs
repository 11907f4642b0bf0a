//! Submitting collectives, sends and receives.

use std::sync::{Arc, Weak};

use super::OnGpu;
use super::stand_in::StandIns;
use crate::base::{Lock, PerProcess, Point, Result};
use crate::exec::cuda::from_driver;
use crate::exec::{State, Stop};
use crate::graph::node::Call;
use crate::sched::gpu::{GpuCalls, GpuStream};
use crate::sched::{After, Batch, Member, Queue, Task};

/// A communicator's address, and a pattern's code.
type Sequence = (usize, u64);
type Latest = (Sequence, Point<Queue>);

/// The last task of each sequence that is still to be submitted. A call gets its number only then,
/// so the next must follow it, whatever its stream.
static LATEST: PerProcess<Lock<Vec<Latest>>> = PerProcess::new(Lock::default);

/// A [`Batch`] that can be kept.
struct Calls {
    member: Arc<Member>,
    calls: Vec<Call>,
}

impl OnGpu {
    /// The `batches` are submitted side by side.
    #[cold]
    pub fn push_calls(&self, batches: &[Batch<'_>]) -> Result<()> {
        let kept = batches.iter().map(|batch| self.keep(batch)).collect::<Result<Vec<_>>>()?;
        let members = Vec::from_iter(batches.iter().map(|batch| Arc::downgrade(batch.member)));
        let mut sequences =
            Vec::from_iter(batches.iter().flat_map(|Batch { member, requests }| {
                requests.iter().map(|request| (Arc::as_ptr(member).addr(), request.pattern.code()))
            }));
        sequences.sort_unstable();
        sequences.dedup();

        let mut latest = LATEST.lock();
        latest.retain(|(_, point)| !point.has_finished());
        for (sequence, point) in latest.iter() {
            if sequences.contains(sequence) && !Arc::ptr_eq(&point.queue, &self.queue) {
                self.queue.push_local(Task::local(After::task(point.clone())), &[])?;
            }
        }
        let interrupt = move |stop: Stop<'_>| {
            for member in members.iter().filter_map(Weak::upgrade) {
                member.runtime.lock().state.stop(member.group, stop);
            }
        };
        let point = self.submit_later(move |gpu| submit_together(gpu, kept), interrupt)?;
        latest.retain(|(sequence, _)| !sequences.contains(sequence));
        latest.extend(sequences.into_iter().map(|sequence| (sequence, point.clone())));
        Ok(())
    }

    fn keep(&self, Batch { member, requests }: &Batch<'_>) -> Result<Calls> {
        let position = member.position;
        let calls = requests.iter().map(|request| {
            let call = Call::of(request, position.rank);
            let check = || -> Result<()> {
                member.with_state(State::health)?;
                for (name, side) in [("input", &call.input), ("output", &call.output)] {
                    let blocks = side.addresses(position);
                    blocks.iter().try_for_each(|block| self.check_room(name, block))?;
                }
                Ok(())
            };
            check().map_err(|error| error.met_by(position.rank, request.signature.op))?;
            Ok(call)
        });
        Ok(Calls { member: Arc::clone(member), calls: calls.collect::<Result<_>>()? })
    }
}

fn submit_together(gpu: &GpuStream, mut batches: Vec<Calls>) -> Result<()> {
    let mut stand_ins = StandIns::new(&gpu.stream);
    let mut submit = || {
        let mut together = GpuCalls::default();
        for Calls { member, calls } in &mut batches {
            for call in calls {
                stand_ins.serve(call, member.position).map_err(from_driver)?;
                together.add(member, gpu, &call.request())?;
            }
        }
        together.check().and_then(|()| together.run())?;
        stand_ins.copy_back().map_err(from_driver)
    };
    // Their callers have gone on, so the next calls would meet the peers' ones for these.
    submit().inspect_err(|error| {
        for Calls { member, .. } in &batches {
            member.runtime.lock().state.fail_locally(member.group, error);
        }
    })
}
