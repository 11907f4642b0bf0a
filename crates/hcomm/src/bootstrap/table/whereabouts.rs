//! Where a table puts its ranks, for the messages about those that are not there.

use std::collections::BTreeMap;

use crate::wire::name_ranks;

/// How many servers a message names.
const SHOWN: usize = 4;

/// Each rank's server, by its table.
#[derive(Debug, PartialEq, Eq)]
pub struct Whereabouts {
    /// Each as messages name it. A table of version 2.0 may have none.
    pub(super) servers: Vec<String>,
    pub(super) server_of: Vec<Option<usize>>,
}

impl Whereabouts {
    /// What to add to an error about these ranks, unless the table has just one server.
    pub fn note(&self, ranks: &[usize]) -> Option<String> {
        if ranks.is_empty() || self.servers.len() == 1 {
            return None;
        }
        if self.servers.is_empty() {
            let advice = "if there are several, set MASTER_ADDR to that of rank 0 on each";
            return Some(format!("the rank table names no servers, so {advice}"));
        }
        let mut by_server = BTreeMap::<_, Vec<_>>::new();
        for &rank in ranks {
            by_server.entry((*self.server_of.get(rank)?)?).or_default().push(rank);
        }
        let mut places = Vec::from_iter(by_server.iter().take(SHOWN).map(|(&server, ranks)| {
            format!("{} on the server {}", name_ranks(ranks), self.servers[server])
        }));
        if by_server.len() > SHOWN {
            places.push(format!("the rest on {} more", by_server.len() - SHOWN));
        }
        Some(format!("the rank table has {}", places.join(", and ")))
    }
}
