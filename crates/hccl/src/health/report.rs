//! What ranks say of themselves in a survey. Ranks in the same state share its description.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Blame, Node};

/// Leaves room in a control message for what goes around it.
const LONGEST_PIECE: usize = 14 << 10;

/// What ranks in the same state have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Activity {
    /// The last one that was started.
    pub call: Option<String>,
    pub arguments: Option<String>,
    pub is_in_call: bool,
    /// Each lasting wait's call, and the name of its communicator.
    pub waits: Vec<(String, Option<String>)>,
    pub failure: Option<String>,
}

/// What is one rank's own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Row {
    pub endpoint: usize,
    /// In the order of its activity's.
    pub waits: Vec<Awaited>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Awaited {
    pub peer: usize,
    pub milliseconds: u64,
    /// The waiter's and the peer's ranks in the call's communicator.
    pub in_group: Option<(usize, usize)>,
    /// The endpoint at the end of the chain of waits, if it is of this job.
    pub culprit: Option<usize>,
}

/// The origin of a stall, and whether it is taken for silent. It may only just have been asked.
pub(crate) type Suspect = (Node, bool);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub rows: Vec<(Activity, Vec<Row>)>,
    /// Endpoints that were to be asked, and have exited.
    pub gone: Vec<usize>,
    /// One chain for each suspect, and how long its first call has waited.
    pub blames: Vec<(Suspect, Duration, Blame)>,
}

/// Reports that are merged, to be passed on in pieces.
#[derive(Default)]
pub(super) struct Unsent {
    rows: BTreeMap<Activity, Vec<Row>>,
    gone: Vec<usize>,
    blames: Vec<(Suspect, Duration, Blame)>,
}

impl Unsent {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.gone.is_empty() && self.blames.is_empty()
    }

    pub fn add(&mut self, Report { rows, gone, blames }: Report) {
        for (activity, rows) in rows {
            self.rows.entry(activity).or_default().extend(rows);
        }
        self.gone.extend(gone);
        self.blames.extend(blames);
    }

    /// As much as fits a control message. Rows come last, so whoever has all of them has the rest.
    pub fn take_piece(&mut self) -> Report {
        let (mut piece, mut used) = (Report::default(), 0);
        let mut fits = |bytes| {
            let is_first = used == 0;
            used += bytes;
            is_first || used <= LONGEST_PIECE
        };
        while let Some(blame) = self.blames.pop_if(|it| fits(bytes_of(it))) {
            piece.blames.push(blame);
        }
        while let Some(endpoint) = self.gone.pop_if(|it| fits(bytes_of(it))) {
            piece.gone.push(endpoint);
        }
        while let Some(mut entry) = self.rows.first_entry() {
            // Two bytes for the number of its rows.
            let (mut heading, mut rows) = (bytes_of(entry.key()) + 2, Vec::new());
            let mut is_taken = |row: &mut Row| fits(std::mem::take(&mut heading) + bytes_of(row));
            while let Some(row) = entry.get_mut().pop_if(&mut is_taken) {
                rows.push(row);
            }
            if !entry.get().is_empty() {
                piece.rows.extend((!rows.is_empty()).then(|| (entry.key().clone(), rows)));
                break;
            }
            piece.rows.push((entry.remove_entry().0, rows));
        }
        piece
    }
}

impl Report {
    /// One rank's. It loses its last waits if it would not fit a control message.
    pub fn of(mut activity: Activity, mut row: Row) -> Self {
        while bytes_of(&(&activity, &row)) > LONGEST_PIECE && activity.waits.pop().is_some() {
            row.waits.pop();
        }
        Self { rows: vec![(activity, vec![row])], ..Self::default() }
    }
}

/// As it travels.
pub(super) fn bytes_of(value: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default()).unwrap_or(0)
}
