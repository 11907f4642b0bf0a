//! A newcomer's side of the waiting list.

use std::time::Duration;

use super::{HEARTBEAT, SILENCE};
use crate::bootstrap::io::{ConnId, Event, Io, StateMachine};
use crate::bootstrap::message::{Application, Message, Ticket};
use crate::bootstrap::place::Place;
use crate::bootstrap::search::Search;
use crate::bootstrap::sockets::Sockets;
use crate::bootstrap::{Handle, Refusal, Terms};
use crate::error::Result;
use crate::sys::machine;

/// Waits on a `list` for as long as its keeper answers. `None` means that it no longer does.
pub fn apply(list: &Handle, terms: &Terms) -> Result<Option<Ticket>> {
    let mut sockets = Sockets::new(list.key, terms.network.clone());
    let mut applicant = Applicant {
        search: list.search(Place::here(), terms, &mut sockets)?,
        application: Application {
            number: terms.elastic.and_then(|it| it.number),
            settings: terms.settings.clone(),
            host: machine::host_name(),
        },
        timeout: terms.timeout,
        keeper: None,
        until: terms.timeout,
        next_probe: Duration::ZERO,
        outcome: None,
    };
    sockets.run(&mut applicant)?;
    let Some(ticket) = applicant.outcome.unwrap_or(Ok(None))? else { return Ok(None) };
    Ok(Some(Ticket { root_info: list.unmask(&ticket.root_info)?.to_bytes().into(), ..ticket }))
}

struct Applicant {
    search: Search,
    application: Application,
    timeout: Duration,
    keeper: Option<ConnId>,
    /// When it gives up the search, or the keeper.
    until: Duration,
    next_probe: Duration,
    outcome: Option<Result<Option<Ticket>, Refusal>>,
}

impl StateMachine for Applicant {
    fn handle(&mut self, event: Event, now: Duration, io: &mut impl Io) {
        let outcome = match (event, self.keeper) {
            (Event::Opened(conn, _), None) => {
                self.search.end(conn, io);
                io.send(conn, &Message::Apply(self.application.clone()));
                (self.keeper, self.until) = (Some(conn), now + SILENCE);
                self.next_probe = now + HEARTBEAT;
                None
            }
            (Event::Closed(conn, reason), None) => {
                self.search.fail(conn, reason, now).err().map(Err)
            }
            (Event::Received(conn, message), Some(keeper)) if conn == keeper => match message {
                Message::Stay => return self.until = now + SILENCE,
                Message::Ticket(ticket) => Some(Ok(Some(ticket))),
                Message::Verdict(Err(refusal)) => Some(Err(refusal)),
                _ => Some(Ok(None)),
            },
            (Event::Closed(conn, _), Some(keeper)) if conn == keeper => Some(Ok(None)),
            _ => None,
        };
        self.outcome = self.outcome.take().or(outcome);
    }

    fn advance(&mut self, now: Duration, io: &mut impl Io) -> Option<Duration> {
        let next = match self.keeper {
            _ if self.outcome.is_some() => return None,
            Some(_) if now >= self.until => return None,
            None if now >= self.until => {
                self.outcome = Some(Err(self.search.give_up(self.timeout)));
                return None;
            }
            None => self.search.dial(now, io),
            Some(keeper) => {
                if now >= self.next_probe {
                    io.send(keeper, &Message::Probe);
                    self.next_probe = now + HEARTBEAT;
                }
                self.next_probe
            }
        };
        Some(next.min(self.until))
    }

    fn finish(&mut self, io: &mut impl Io) {
        self.search.close(io);
    }

    fn has_room(&self) -> bool {
        false
    }
}
