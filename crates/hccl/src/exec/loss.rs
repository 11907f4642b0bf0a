//! Ranks that have gone, and communicators without them.

use hcomm::sys::machine;
use hcomm::{Envelope, Fault};

use super::group::{Group, Lineage};
use super::state::{GroupId, State};
use super::suspension::{SUSPENDED, suspended_by};
use crate::base::{Error, ErrorKind, Nap, Progress, Result};
use crate::call::Signature;
use crate::health::{MAX_EXCLUDED, ShrinkError};

/// An attempt to go on without some of a group's ranks.
pub(crate) struct Shrink {
    parent: GroupId,
    members: Vec<usize>,
    lineage: Lineage,
}

impl State {
    /// Begins to wait for all of `parent`'s ranks but the `excluded` to call this too.
    pub fn begin_shrink(&mut self, parent: GroupId, excluded: &[bool]) -> Result<Shrink> {
        let group = self.groups.get(parent);
        if group.is_closed {
            let message = "the communicator is closed; abort it instead, to shrink it";
            return Err(Error::invalid(message));
        }
        let (mut lineage, mut members) = (group.lineage.clone(), Vec::new());
        for (&member, &is_excluded) in group.members.iter().zip(excluded) {
            if is_excluded { lineage.excluded.push(member) } else { members.push(member) }
        }
        if lineage.excluded.len() > MAX_EXCLUDED {
            let message =
                format!("at most {MAX_EXCLUDED} ranks can be excluded; join anew instead");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (lists, timeout) =
            ((&group.members[..], lineage.excluded.clone()), group.settings.connect_timeout);
        if !self.shrinks.begin(lineage.id, lists, timeout.length, machine::now()) {
            let message = "another thread is shrinking it; wait for that";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        group.is_shrinking = true;
        self.abandoned.extend(&lineage.excluded);
        Ok(Shrink { parent, members, lineage })
    }

    /// Ends with the survivors' communicator.
    pub fn poll_shrink(&mut self, shrink: &Shrink) -> Progress<Result<GroupId>> {
        let (seen, now) = (self.news.count(), machine::now());
        let polled = self.shrinks.poll(shrink.lineage.id, now, &self.exits, &mut self.outbox);
        self.send_outbox();
        self.group(shrink.parent).is_shrinking = polled.is_err();
        match polled {
            Ok(Ok(context)) => Progress::Done(self.open_shrunk(context, shrink)),
            Ok(Err(failure)) => Progress::Done(Err(self.explain(shrink.parent, failure))),
            Err(longest) => Progress::Sleep(Nap { news: self.news.clone(), seen, longest }),
        }
    }

    pub(super) fn note_exit(&mut self, endpoint: usize) {
        self.exits.note(endpoint, &mut self.outbox);
        self.warnings.forget(endpoint);
    }

    /// For an exit that this rank's own link has shown. One that a peer reports may be only a lost
    /// connection, of a rank that still has windows mapped.
    pub(super) fn witness_exit(&mut self, endpoint: usize) {
        self.note_exit(endpoint);
        self.groups.ids().into_iter().for_each(|id| self.group(id).windows.part_from(endpoint));
    }

    /// Fails every group that shares the link to `endpoint`, since a send that was counted as
    /// complete may never arrive.
    pub(super) fn note_break(&mut self, endpoint: usize) {
        let Some(fault) = self.endpoint.fault(endpoint).cloned() else { return };
        for id in self.groups.ids() {
            if let Some(error) = self.error_for(id, endpoint, &fault) {
                // Even if it has failed already, so that a shrink leaves out every lost server.
                self.group(id).lost.extend(error.lost_ranks());
                self.fail(id, error);
            }
        }
    }

    /// `None` unless `endpoint` is in the group.
    fn error_for(&mut self, id: GroupId, endpoint: usize, fault: &Fault) -> Option<Error> {
        let (group, servers) = (self.groups.get(id), self.endpoint.servers());
        let (us, them) = (group.position.rank, group.rank_of(endpoint)?);
        let [here, there] = [self.node.endpoint, endpoint].map(|end| self.endpoint.host(end));
        let (ours, theirs) =
            (format!("rank {us} (host {here})"), format!("rank {them} (host {there})"));
        let given_up =
            if group.settings.is_retry_set { ErrorKind::RetryFailed } else { ErrorKind::PeerLost };
        let of_link = |kind, link, event: &str| {
            let message = format!("the {link} between {ours} and {theirs} {event}");
            Error::new(kind, message).blaming([us, them])
        };
        Some(match fault {
            Fault::Reset => {
                let event = "was reset, and HCCL_OP_RETRY_ENABLE forbids healing; check the \
                             firewalls and routers between them, and join anew";
                of_link(ErrorKind::PeerLost, "TCP connection", event)
            }
            Fault::Damaged => {
                let event = "has carried a damaged message; check their memory and network";
                of_link(ErrorKind::PeerLost, "link", event)
            }
            Fault::Rdma { why, may_heal } => {
                let kind = if *may_heal { given_up } else { ErrorKind::PeerLost };
                of_link(kind, "RDMA connection", &format!("failed: {why}"))
            }
            Fault::Unreachable { why, is_silent: true } => {
                let message = format!(
                    "the server of {theirs} has not answered {ours} {why}; check its power and \
                     its network"
                );
                let is_there = |&rank: &usize| servers[group.members[rank]] == servers[endpoint];
                Error::new(given_up, message).losing((0..group.position.ranks).filter(is_there))
            }
            Fault::Unreachable { why, .. } => {
                let message = format!(
                    "{ours} cannot reach {theirs} {why}; check the firewall, and HCCL_SOCKET_IFNAME"
                );
                Error::new(given_up, message).losing([them])
            }
        })
    }

    /// The error for needing an endpoint that has gone.
    pub(super) fn loss_of(&mut self, id: GroupId, endpoint: usize) -> Error {
        let (group, host) = (self.groups.get(id), self.endpoint.host(endpoint));
        if group.suspended_by.contains(&endpoint)
            && !self.exits.contains(endpoint)
            && let Some(rank) = group.rank_of(endpoint)
        {
            return suspended_by(rank, SUSPENDED);
        }
        let message = format!(
            "{} has exited or closed its communicator (host {host}), but is still needed; \
             see its own output",
            group.name(endpoint)
        );
        Error::new(ErrorKind::PeerLost, message).losing(group.rank_of(endpoint))
    }

    /// Fails a group in which a peer waits for us in a `call` that can never end. Nobody has
    /// finished it, since we have not begun, so a member that has gone left it unfinished.
    pub(super) fn fail_if_doomed(&mut self, id: GroupId, call: &Envelope) {
        let group = self.groups.get(id);
        // A custom operator may need only its neighbours.
        let needs_everyone = group.settings.operators.is_empty()
            && Signature::from_fingerprint(call.fingerprint)
                .is_some_and(|signature| signature.op.needs_everyone());
        if needs_everyone
            && !self.exits.is_empty()
            && group.has_yet_to_start(call.key)
            && let Some(&gone) = group.members.iter().find(|&&it| self.exits.contains(it))
        {
            let error = self.loss_of(id, gone);
            self.fail(id, error);
        }
    }

    /// In ascending order.
    pub fn lost_ranks(&mut self, id: GroupId) -> Vec<usize> {
        let group = self.groups.get(id);
        let is_lost =
            |rank: &usize| group.lost.contains(rank) || self.exits.contains(group.members[*rank]);
        (0..group.position.ranks).filter(is_lost).collect()
    }

    /// Ends an attempt to shrink the group, if there is one.
    pub(super) fn abort_shrinking(&mut self, id: GroupId) {
        let group = self.groups.get(id);
        if !group.is_shrinking {
            return;
        }
        self.shrinks.abort(group.lineage.id, &mut self.outbox);
        self.send_outbox();
        self.news.raise();
    }

    /// Fails a communicator that others have made with this rank, which had given up by then.
    pub(super) fn disown(&mut self, context: u64) {
        let message = "a rank gave up while this communicator was being made; shrink it again";
        let error = Error::new(ErrorKind::PeerLost, message);
        self.endpoint.announce(context, postcard::to_stdvec(&error.0).unwrap_or_default());
    }

    fn open_shrunk(&mut self, context: u64, shrink: &Shrink) -> Result<GroupId> {
        let Shrink { parent, members, lineage } = shrink;
        let rank = members.iter().take_while(|&&member| member != self.node.endpoint).count();
        self.exits.regroup(rank, members, &mut self.outbox);
        self.send_outbox();
        let settings = self.group(*parent).settings.clone();
        let id = self.open(context, rank, members.clone(), settings)?;
        self.group(id).lineage = lineage.clone();
        Ok(id)
    }

    /// The error for a failed shrink. The ranks that it names count as lost from now on.
    fn explain(&mut self, id: GroupId, failure: ShrinkError) -> Error {
        let group = self.groups.get(id);
        let ranks = |group: &Group, endpoints: &[usize]| -> Vec<usize> {
            endpoints.iter().filter_map(|&endpoint| group.rank_of(endpoint)).collect()
        };
        let list = |endpoints: &[usize]| {
            let known = endpoints.iter().filter(|&&it| group.rank_of(it).is_some());
            let with_host =
                |&it: &usize| format!("{} (host {})", group.name(it), self.endpoint.host(it));
            let more = if endpoints.len() > 8 { ", ..." } else { "" };
            known.take(8).map(with_host).collect::<Vec<_>>().join(", ") + more
        };
        let advice = "exclude the same ranks everywhere, these too, and try again";
        let (kind, message, endpoints) = match &failure {
            ShrinkError::Gone(gone) => {
                (ErrorKind::PeerLost, format!("gone: {}; {advice}", list(gone)), &gone[..])
            }
            ShrinkError::Missing(missing) => {
                let timeout = group.settings.connect_timeout.length;
                let message = format!("missing after {timeout:?}: {}; {advice}", list(missing));
                (ErrorKind::Timeout, message, &missing[..])
            }
            ShrinkError::Excluded { by, endpoints } => {
                let is_us = endpoints.contains(&self.node.endpoint);
                let advice = if is_us { "the others go on without this rank" } else { advice };
                let message = format!("{} excludes {}; {advice}", group.name(*by), list(endpoints));
                (ErrorKind::Mismatch, message, &endpoints[..])
            }
            ShrinkError::NoQuorum(others) => {
                let message = format!(
                    "too few ranks are left, and the excluded may be going on without them: {}; \
                     let this rank exit, and restart the job if those have stopped too",
                    list(others)
                );
                // That ends the loop of a program that retries without the lost ranks.
                group.lost.insert(group.position.rank);
                return Error::new(ErrorKind::Aborted, message).blaming(ranks(group, others));
            }
            ShrinkError::Aborted { by } => {
                let message = format!("{} aborted or closed the communicator", group.name(*by));
                return Error::new(ErrorKind::Aborted, message).blaming(group.rank_of(*by));
            }
        };
        let error = Error::new(kind, message).losing(ranks(group, endpoints));
        group.lost.extend(error.lost_ranks());
        error
    }
}
