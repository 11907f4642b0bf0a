//! What the user asks of selection.

use crate::plan::Algorithm;
use crate::schedule::Collective;

/// The algorithms asked for at the levels above a server. The cost model fills in the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Preference {
    /// Between the servers of a super pod.
    pub between_servers: Option<Algorithm>,
    /// Between super pods.
    pub between_pods: Option<Algorithm>,
}

/// What the user asks of selection. It must be the same on every rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Whether every reduction must be one fold in rank order. This overrides the rest.
    pub strict: bool,
    /// The algorithm to use whatever the topology. This overrides preferences.
    pub algorithm: Option<Algorithm>,
    preferences: [Preference; Collective::KINDS],
}

impl Policy {
    /// A policy with no preferences.
    pub fn new(strict: bool, algorithm: Option<Algorithm>) -> Self {
        Self { strict, algorithm, ..Self::default() }
    }

    /// Sets the preference for a collective, whatever its root.
    pub fn prefer(&mut self, collective: Collective, preference: Preference) {
        self.preferences[collective.kind()] = preference;
    }

    /// What is asked for a collective.
    pub fn preference(&self, collective: Collective) -> Preference {
        match self.algorithm {
            None => self.preferences[collective.kind()],
            forced => Preference { between_servers: forced, between_pods: forced },
        }
    }
}
