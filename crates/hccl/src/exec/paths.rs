//! The paths to a group's ranks on other servers.

use hcomm::log::{self, Level};

use super::state::{GroupId, State};

impl State {
    /// Moves each rank to its spare addresses or back, and warns of what has to stay.
    pub fn use_backup(&mut self, id: GroupId, moves: &[(usize, bool)]) {
        let (group, mut unmoved) = (self.groups.get(id), Vec::new());
        for &(rank, is_used) in moves {
            if !self.endpoint.use_backup(group.members[rank], is_used) && is_used {
                unmoved.push(rank);
            }
        }
        if !log::enabled(Level::Warning) {
            return;
        }
        if let Some((first, others)) = unmoved.split_first() {
            let who = match others.len() {
                0 => format!("rank {first} has"),
                more => format!("rank {first} and {more} more have"),
            };
            group.log(Level::Warning, format_args!("{who} no spare NIC to move to"));
        }
        if self.endpoint.rdma_port().is_some() && moves.iter().any(|&(_, is_used)| is_used) {
            group.log(Level::Warning, "only TCP moves to a spare NIC; RDMA keeps its ports");
        }
    }

    pub fn paths(&mut self, id: GroupId, rank: usize) -> Vec<String> {
        let member = self.groups.get(id).members.get(rank);
        member.map(|&member| self.endpoint.paths(member)).unwrap_or_default()
    }
}
