//! Who has registered with the root, and whether they fit together.

use std::collections::BTreeMap;
use std::time::Duration;

use super::message::{Listeners, Registration, Verdict};
use super::{Member, Refusal, Roster, Terms};
use crate::secure::Secret;

#[derive(Default)]
pub(super) struct Registry {
    salt: Secret,
    joined: BTreeMap<usize, Registration>,
    /// The most ranks that anybody expects.
    expected: usize,
    /// The fewest that anybody expects, and how many registrations there have been.
    fewest: usize,
    registrations: usize,
    /// The last who tried to join and could not, and why. It may be one of the missing.
    pub turned_away: Option<String>,
    /// When the first rank gives up, counted from the bootstrap's start, and its timeout.
    deadline: (Duration, Duration),
    refusal: Option<Refusal>,
}

impl Registry {
    pub fn new(salt: Secret, timeout: Duration) -> Self {
        let deadline = (timeout, timeout);
        Self { salt, expected: 1, fewest: usize::MAX, deadline, ..Self::default() }
    }

    pub fn admit(&mut self, registration: Registration, now: Duration) {
        let Terms { rank, ranks, timeout, only_shm, .. } = registration.terms;
        let deadline = (now.saturating_add(timeout), timeout);
        if self.joined.is_empty() || deadline < self.deadline {
            self.deadline = deadline;
        }
        self.expected = self.expected.max(ranks);
        (self.fewest, self.registrations) = (self.fewest.min(ranks), self.registrations + 1);
        if let Some(reason) = registration.terms.failure.clone() {
            self.refuse(Refusal::Failed { member: registration.member(), reason });
        }
        let refusal = self.joined.values().next().and_then(|earlier| {
            let is_apart = only_shm && earlier.place != registration.place;
            compare(&earlier.terms, &registration.terms).or_else(|| {
                is_apart.then(|| Refusal::Network(format!(
                    "HCCL_LINK is shm, but ranks {} and {rank} are on different servers; unset it",
                    earlier.terms.rank
                )))
            })
        });
        self.refusal = self.refusal.take().or(refusal);
        let host = registration.host.clone();
        if let Some(first) = self.joined.insert(rank, registration) {
            self.refuse(Refusal::Duplicate { rank, hosts: (first.host, host) });
        }
    }

    pub fn member(&self, rank: usize) -> Member {
        let unknown = || Member { rank, host: String::from("?").into() };
        self.joined.get(&rank).map_or_else(unknown, Registration::member)
    }

    /// Whether some process has surely not registered yet, whatever number it will give.
    pub fn awaits_more(&self) -> bool {
        self.registrations < self.fewest
    }

    /// The first refusal stands.
    pub fn refuse(&mut self, refusal: Refusal) {
        self.refusal.get_or_insert(refusal);
    }

    /// Whatever was wrong with this bootstrap, its ranks are newcomers to a job that is running.
    pub fn redirect(&mut self, list: Vec<u8>) {
        self.refusal = Some(Refusal::Running { list });
    }

    /// Whether its ranks will look for the job again, so that the root must not hold the address.
    pub fn is_superseded(&self) -> bool {
        matches!(self.refusal, Some(Refusal::Running { .. } | Refusal::Left(_)))
            && self.joined.values().any(|it| it.terms.elastic.is_some())
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    pub fn ranks(&self) -> usize {
        self.expected
    }

    /// How much longer to take registrations. After a refusal, the rest still come to hear it.
    pub fn time_left(&mut self, now: Duration) -> Option<Duration> {
        let (deadline, timeout) = self.deadline;
        if self.joined.len() == self.expected {
            return None;
        }
        if now >= deadline {
            let ranks = (0..self.expected).filter(|rank| !self.joined.contains_key(rank)).collect();
            self.refuse(Refusal::Missing { ranks, timeout, turned_away: self.turned_away.clone() });
        }
        (now < deadline).then(|| deadline - now)
    }

    pub fn spans_servers(&self) -> bool {
        let mut places = self.joined.values().map(|it| it.place);
        places.next().is_some_and(|first| places.any(|place| place != first))
    }

    /// Whether some ranks have other interfaces than others. Two users of one machine do not.
    pub fn spans_machines(&self) -> bool {
        let mut places = self.joined.values().map(|it| it.place);
        places.next().is_some_and(|first| places.any(|place| !place.shares_loopback_with(&first)))
    }

    pub fn needs_tcp(&self) -> bool {
        self.spans_servers()
            || self.expected > 1 && self.joined.values().any(|it| it.terms.only_tcp)
    }

    /// The roster of a full bootstrap, whose ranks listen at `network`.
    pub fn roster(&self, network: Vec<Listeners>) -> Verdict {
        let all: Vec<_> = self.joined.values().collect();
        if let Some(rank) = network.iter().position(|at| at.main.ip().is_loopback())
            && let Some(other) =
                all.iter().position(|it| !it.place.shares_loopback_with(&all[rank].place))
        {
            return Err(Refusal::Network(format!(
                "rank {rank} listens at {}, which rank {other} cannot reach from its server; \
                 choose another address with HCCL_IF_IP or HCCL_SOCKET_IFNAME",
                network[rank].main.ip()
            )));
        }
        Ok(Roster::pack(&all, network, self.salt))
    }
}

fn compare(one: &Terms, other: &Terms) -> Option<Refusal> {
    let ranks = (one.rank, other.rank);
    if one.ranks != other.ranks {
        let values = (one.ranks.to_string(), other.ranks.to_string());
        let name = "the number of ranks (nRanks)".into();
        return Some(Refusal::Disagreement { name, ranks, values });
    }
    one.settings.compare(&other.settings, ranks).err()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::Agreed;
    use crate::bootstrap::simulation::{KEY, listeners, registration};

    const SECOND: Duration = Duration::from_secs(1);

    fn registry_with(registrations: impl IntoIterator<Item = Registration>) -> Registry {
        let mut registry = Registry::new([0; 32], SECOND);
        registrations.into_iter().for_each(|registration| registry.admit(registration, SECOND));
        registry
    }

    fn registry_of(peers: &[(usize, usize, &str)]) -> Registry {
        registry_with(peers.iter().map(|&(rank, ranks, mode)| {
            let mut registration = registration(rank, ranks, 0);
            registration.terms.settings = Agreed([("the mode".to_owned(), mode.to_owned())].into());
            registration.terms.timeout = 10 * SECOND;
            registration.cores = vec![rank as u16 / 2];
            registration
        }))
    }

    fn refusal(registry: &Registry) -> String {
        registry.refusal().unwrap().to_string()
    }

    #[test]
    fn the_roster_is_in_rank_order_whatever_the_order_of_arrival() {
        let mut registry = registry_of(&[(2, 3, "a"), (0, 3, "a"), (1, 3, "a")]);
        assert_eq!(registry.time_left(SECOND), None);
        let terms = registration(0, 3, 0).terms;
        let roster = Roster::unpack(&registry.roster(vec![]).unwrap(), &KEY, &terms).unwrap();
        assert_eq!(roster.addresses, [0, 1, 2].map(|rank| registration(rank, 3, 0).address));
        assert_eq!(roster.cores, [0, 1]);
    }

    #[test]
    fn namespaces_are_servers_that_share_their_machines_cores() {
        let mut all = [(0, 7), (1, 3), (2, 7), (3, 7)].map(|(rank, at)| registration(rank, 4, at));
        (all[2].place.network_namespace, all[2].cores, all[1].cores) = (1, vec![9], vec![5]);
        (all[1].terms.pod, all[3].terms.pod) = (Some("west".into()), Some("ignored".into()));
        let (terms, registry) = (all[0].terms.clone(), registry_with(all));
        let packed = registry.roster(vec![listeners("192.0.2.1:1"); 4]).unwrap();
        let roster = Roster::unpack(&packed, &KEY, &terms).unwrap();
        assert_eq!((roster.servers, roster.pods), (vec![0, 1, 2, 0], vec![0, 1, 0, 0]));
        assert_eq!((roster.cores, roster.ranks_on_machine), (vec![0, 9], 3));
        for end in 0..packed.len() {
            assert!(Roster::unpack(&packed[..end], &KEY, &terms).is_err());
        }
    }

    #[test]
    fn two_users_of_one_machine_need_no_spare_addresses() {
        let mut both = [0, 1].map(|rank| registration(rank, 2, 0));
        both[1].place.user = 1;
        let registry = registry_with(both.clone());
        assert!(registry.spans_servers() && !registry.spans_machines());
        both[1].place.network_namespace = 1;
        assert!(registry_with(both).spans_machines());
    }

    #[test]
    fn clones_of_a_machine_share_neither_memory_nor_cores() {
        let mut all = [0, 1, 2].map(|rank| registration(rank, 3, 0));
        all[1].place.addresses = [1; 7];
        let (terms, network) = (all[0].terms.clone(), vec![listeners("192.0.2.1:1"); 3]);
        let packed = registry_with(all).roster(network).unwrap();
        let roster = Roster::unpack(&packed, &KEY, &terms).unwrap();
        assert_eq!((roster.servers, roster.ranks_on_machine), (vec![0, 1, 0], 2));
    }

    #[test]
    fn each_host_name_travels_once_and_is_safe_to_print() {
        for only_tcp in [false, true] {
            let mut all = [0, 1, 2, 3].map(|rank| registration(rank, 4, rank % 2));
            for (rank, registration) in all.iter_mut().enumerate() {
                registration.terms.only_tcp = only_tcp;
                registration.host = ["west".into(), "a\n".repeat(99)][rank % 2].clone().into();
            }
            let (terms, network) = (all[0].terms.clone(), vec![listeners("192.0.2.1:1"); 4]);
            let packed = registry_with(all).roster(network).unwrap();
            assert_eq!(packed.windows(4).filter(|it| it == b"west").count(), 1);
            let (roster, long) = (Roster::unpack(&packed, &KEY, &terms).unwrap(), "a?".repeat(32));
            assert_eq!([0, 1, 2, 3].map(|rank| roster.host(rank)), ["west", &long, "west", &long]);
        }
    }

    #[test]
    fn two_servers_can_use_neither_loopback_nor_shared_memory() {
        let mut both = [0, 1].map(|rank| registration(rank, 2, rank));
        let network = ["192.0.2.1:1", "[::1]:1"].map(listeners);
        let message = registry_with(both.clone()).roster(network.into()).unwrap_err().to_string();
        assert!(message.starts_with("rank 1 listens at ::1, which rank 0 cannot reach"));
        both.iter_mut().for_each(|registration| registration.terms.only_shm = true);
        assert!(refusal(&registry_with(both)).starts_with("HCCL_LINK is shm, but ranks 0 and 1"));
    }

    #[test]
    fn the_missing_are_named_when_the_first_peer_runs_out_of_time() {
        let mut registry = registry_of(&[(0, 4, "a"), (2, 4, "a")]);
        assert_eq!(registry.time_left(10 * SECOND), Some(SECOND));
        assert!(registry.refusal().is_none());
        assert_eq!(registry.time_left(11 * SECOND), None);
        assert!(refusal(&registry).starts_with("ranks 1, 3 did not join within 10s"));
    }

    #[test]
    fn a_disagreement_names_both_sides_and_waits_to_tell_the_rest() {
        let mut registry = registry_of(&[(0, 3, "a"), (1, 3, "b")]);
        assert!(refusal(&registry).starts_with("the mode is a on rank 0 but b on rank 1"));
        assert!(registry.time_left(SECOND).is_some());
        let registry = registry_of(&[(0, 2, "a"), (1, 3, "a")]);
        assert!(
            refusal(&registry).starts_with("the number of ranks (nRanks) is 2 on rank 0 but 3")
        );
        assert!(refusal(&registry_of(&[(1, 2, "a"), (1, 2, "a")])).contains("rank 1 joined twice"));
    }
}
