//! Where the root is, as the bytes that users carry from rank to rank.

use std::net::SocketAddr;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::listener::{self, Maker};
use super::message::{Contact, job_addresses, unix_address};
use super::network::{self, Network};
use super::place::Place;
use super::root_server::RootServer;
use super::search::Search;
use super::sockets::Sockets;
use super::{Member, PROTOCOL, Refusal, Terms};
use crate::error::{Error, Result};
use crate::secure::{Credential, Secret};
use crate::sys::{machine, stream};

/// Some clients keep only this much of a root info.
pub const HANDLE_BYTES: usize = 256;

/// With a NUL, since some clients read a root info as a C string.
const MAGIC: [u8; 8] = *b"hccl-rs\0";
const CHECKSUM_BYTES: usize = 8;

/// As many as fit, if all are IPv6.
const MAX_ADDRESSES: usize = 9;

/// Where a root is, and the secret that it asks for. Good for one bootstrap.
#[derive(Clone, PartialEq, Eq)]
pub struct Handle {
    pub(super) key: Credential,
    location: Location,
}

#[derive(Clone, PartialEq, Eq)]
enum Location {
    Running(Maker),
    /// It may not have started yet. It will be on this server, or else on this other one.
    Expected(Option<RootServer>),
}

/// Whether a rank starts the root of a bootstrap that has no root info.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Peer,
    Root,
    /// Several ranks may take themselves for the first on the root's server.
    RootIfFirst,
}

impl Handle {
    /// Starts a root in this process, which other servers can reach only if there is a `network`.
    /// It gives up if nobody has joined after `timeout`. Ranks need the handle
    /// [with](Self::with_token) the same `token`, which is not among its bytes.
    pub fn start_root(timeout: Duration, network: Option<&Network>, token: &str) -> Result<Self> {
        listener::start(timeout, network, token).map(|(key, maker)| Self::running(key, maker))
    }

    pub(super) fn running(key: Credential, mut maker: Maker) -> Self {
        maker.addresses.truncate(MAX_ADDRESSES);
        Self { key, location: Location::Running(maker) }
    }

    /// What a rank joins with, if it was given this handle and has this `token`.
    pub fn with_token(&self, token: &str) -> Self {
        Self { key: self.key.with_token(token), location: self.location.clone() }
    }

    /// What may be sent in clear to those who hold the `key`. Masking it again undoes that.
    pub(crate) fn masked(&self, key: &Secret) -> Self {
        Self { key: self.key.masked(key), location: self.location.clone() }
    }

    /// Reads a root info that came over a connection which was made with this handle.
    pub fn unmask(&self, bytes: &[u8]) -> Result<Self, Refusal> {
        Ok(Self::from_bytes(bytes)?.masked(&self.key.secret))
    }

    /// For a bootstrap whose key every rank works out for itself. One of them starts the root.
    pub(super) fn agreed(
        key: Credential,
        root: Option<RootServer>,
        role: Role,
        terms: &mut Terms,
    ) -> Result<Self> {
        let mut sockets = Sockets::new(key, Network::default());
        let is_taken = |error: &Error| matches!(error, Error::Bootstrap(Refusal::Taken));
        let is_root = role != Role::Peer
            && match sockets.listen_unix(unix_address(key.name)) {
                Err(error) if role == Role::RootIfFirst && is_taken(&error) => false,
                outcome => outcome.map(|()| true)?,
            };
        if is_root {
            if let Some(root) = &root {
                sockets.admit_only_this_user();
                match network::listen(None, terms.network.root_ports(root.port)) {
                    Ok((listener, _)) => sockets.listeners.push(listener.into()),
                    Err(error) if matches!(*error, Error::System { .. }) => return Err(error),
                    // The ranks of this server can still be told.
                    Err(reason) => terms.failure = Some(reason.to_string()),
                }
            }
            let member = Member { rank: terms.rank, host: machine::host_name() };
            listener::start_alone(sockets, terms.timeout, Some(member), Some(&terms.network))?;
        }
        Ok(Self { key, location: Location::Expected(root.filter(|_| !is_root)) })
    }

    /// How a rank at `place` looks for the root.
    pub(super) fn search(
        &self,
        place: Place,
        terms: &Terms,
        sockets: &mut Sockets,
    ) -> Result<Search> {
        let is_elastic = terms.elastic.is_some() && matches!(self.location, Location::Expected(_));
        let names = job_addresses(self.key.name).take(if is_elastic { usize::MAX } else { 1 });
        let near = Vec::from_iter(names.map(Contact::Unix));
        Ok(match &self.location {
            Location::Running(maker) if maker.place == place => Search::new(near, false, None),
            Location::Running(maker) => {
                let advice = "check the firewall, or choose the network with HCCL_SOCKET_IFNAME \
                              where the root info is made";
                let far = maker.contacts(place, &terms.network);
                // The maker's server may have changed its addresses, or this one may be its clone.
                let contacts = match (Place { addresses: place.addresses, ..maker.place }) == place
                {
                    true => [near, far.unwrap_or_default()].concat(),
                    false => far?,
                };
                Search::new(contacts, false, Some(advice.into()))
            }
            Location::Expected(None) => Search::new(near, true, None),
            Location::Expected(Some(root)) => {
                sockets.lookups = Some(root.look_up(&terms.network)?);
                Search::new(near, true, Some(root.advice(&terms.network.root_ports(root.port))))
            }
        })
    }

    /// The magic, the protocol, the key and the maker; then zeroes, and a checksum.
    pub fn to_bytes(&self) -> [u8; HANDLE_BYTES] {
        let maker = match &self.location {
            Location::Running(maker) => maker,
            Location::Expected(_) => &Maker::default(),
        };
        let contents = postcard::to_stdvec(&(self.key, maker)).unwrap_or_default();
        let fields = [&MAGIC[..], &PROTOCOL.to_le_bytes(), &contents].concat();
        let mut bytes = [0; HANDLE_BYTES];
        let (body, checksum) = bytes.split_at_mut(HANDLE_BYTES - CHECKSUM_BYTES);
        body.iter_mut().zip(fields).for_each(|(byte, field)| *byte = field);
        checksum.copy_from_slice(&Sha256::digest(body)[..CHECKSUM_BYTES]);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, ignoring anything after it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Refusal> {
        let fields = || {
            let bytes = bytes.get(..HANDLE_BYTES)?;
            let (body, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
            let (protocol, contents) = body.strip_prefix(&MAGIC)?.split_first_chunk()?;
            let fields = (u16::from_le_bytes(*protocol), contents);
            Sha256::digest(body).starts_with(checksum).then_some(fields)
        };
        match fields().ok_or(Refusal::Damaged)? {
            (PROTOCOL, contents) => {
                let (key, maker) = postcard::from_bytes(contents).map_err(|_| Refusal::Damaged)?;
                Ok(Self { key, location: Location::Running(maker) })
            }
            (theirs, _) => Err(Refusal::Protocol { theirs }),
        }
    }
}

impl Maker {
    /// Its contacts, as seen from another server.
    fn contacts(&self, place: Place, network: &Network) -> Result<Vec<Contact>, Refusal> {
        let mut ips = self.addresses.clone();
        let may_be_neighbour =
            self.place.user != place.user && self.place.may_share_loopback_with(&place);
        if !may_be_neighbour {
            // Every server's `docker0` has the same address.
            let own = stream::interfaces();
            ips.retain(|ip| !ip.is_loopback() && own.iter().all(|it| it.1 != *ip));
        }
        network.narrow(&mut ips);
        if ips.is_empty() {
            return Err(Refusal::Network(format!(
                "the root info was made on another server, and none of its addresses {:?} leads \
                 there; check that server's interfaces, HCCL_IF_IP, HCCL_SOCKET_IFNAME and ports, \
                 and that HCCL_LINK is not shm",
                self.addresses
            )));
        }
        Ok(ips.into_iter().map(|ip| Contact::Tcp(SocketAddr::new(ip, self.port))).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
    use std::thread;

    use super::*;
    use crate::bootstrap::join;
    use crate::bootstrap::simulation::{KEY, registration};
    use crate::sys::machine::random;
    use crate::sys::socket::Address;

    #[test]
    fn the_longest_fits_and_any_damage_is_noticed() {
        let place = Place { network_namespace: u32::MAX, user: u32::MAX, ..Place::here() };
        let addresses = vec![Ipv6Addr::from(u128::MAX).into(); MAX_ADDRESSES];
        let location = Location::Running(Maker { place, port: u16::MAX, addresses });
        let handle = Handle { key: KEY, location };
        let bytes = handle.to_bytes();
        assert!(Handle::from_bytes(&bytes) == Ok(handle));
        for index in 0..HANDLE_BYTES {
            let mut damaged = bytes;
            damaged[index] ^= 1;
            assert!(Handle::from_bytes(&damaged) == Err(Refusal::Damaged));
            assert!(Handle::from_bytes(&bytes[..index]) == Err(Refusal::Damaged));
        }
    }

    #[test]
    fn a_root_info_is_as_recorded() {
        let place = Place { machine: [1; 16], network_namespace: 2, addresses: [3; 7], user: 4 };
        let maker = Maker { place, port: 5, addresses: vec![Ipv4Addr::new(192, 0, 2, 1).into()] };
        let handle = Handle { key: KEY, location: Location::Running(maker) };
        test_golden::bytes("root-info", [("one address", handle.to_bytes().into())]);
    }

    /// A root on loopback, which its peers take for another user's and so reach over TCP.
    fn root_on_loopback(allowed: Option<Vec<IpAddr>>) -> (Handle, SocketAddr) {
        let network =
            Network { ip: Some(Ipv4Addr::LOCALHOST.into()), allowed, ..Network::default() };
        let mut handle = Handle::start_root(Duration::from_secs(120), Some(&network), "").unwrap();
        let Location::Running(maker) = &mut handle.location else { unreachable!() };
        maker.place.user ^= 1;
        let address = SocketAddr::new(maker.addresses[0], maker.port);
        (handle, address)
    }

    #[test]
    fn a_tree_forms_over_tcp_past_garbage_and_silence() {
        const RANKS: usize = 70;
        let (handle, address) = root_on_loopback(None);
        let mut unauthenticated: Vec<_> =
            (0..80).map(|_| TcpStream::connect(address).unwrap()).collect();
        unauthenticated[0].write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        unauthenticated[1].write_all(&[9, 0]).unwrap();
        let rosters = thread::scope(|scope| {
            let start = |rank| {
                let (handle, mut registration) = (&handle, registration(rank, RANKS, 0));
                registration.terms.only_tcp = true;
                scope.spawn(move || {
                    join(handle, &registration.terms, Address(random().unwrap())).unwrap()
                })
            };
            let ranks: Vec<_> = (0..RANKS).map(start).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect::<Vec<_>>()
        });
        for (rank, (roster, listeners)) in rosters.iter().enumerate() {
            let addresses = Vec::from_iter(listeners.iter().map(|it| it.local_addr().unwrap()));
            assert_eq!(addresses, [roster.network[rank]]);
            assert_eq!(
                (roster.secret, &roster.network),
                (rosters[0].0.secret, &rosters[0].0.network)
            );
        }
    }

    #[test]
    fn a_guessable_secret_opens_no_way_over_tcp_from_the_roots_own_server() {
        let key = Credential { name: random().unwrap(), ..KEY };
        let (listener, at) = network::listen(Some(Ipv4Addr::LOCALHOST.into()), [0]).unwrap();
        let mut sockets = Sockets::new(key, Network::default());
        sockets.listeners.push(listener.into());
        sockets.listen_unix(unix_address(key.name)).unwrap();
        sockets.admit_only_this_user();
        listener::start_alone(sockets, Duration::from_secs(120), None, None).unwrap();

        let place = Place { user: Place::here().user ^ 1, ..Place::here() };
        let maker = Maker { place, port: at.port(), addresses: vec![at.ip()] };
        let mut handle = Handle { key, location: Location::Running(maker) };
        let mut terms = Terms { timeout: Duration::from_secs(1), ..registration(0, 1, 0).terms };
        let message = join(&handle, &terms, Address([0; 16])).unwrap_err().to_string();
        assert!(message.contains("cannot be reached"), "{message}");
        (handle.location, terms.timeout) = (Location::Expected(None), Duration::MAX);
        join(&handle, &terms, Address([0; 16])).unwrap();
    }

    #[test]
    fn a_root_is_found_after_its_servers_addresses_have_changed() {
        let mut handle = Handle::start_root(Duration::from_secs(120), None, "").unwrap();
        let Location::Running(maker) = &mut handle.location else { unreachable!() };
        maker.place.addresses[0] ^= 1;
        join(&handle, &registration(0, 1, 0).terms, Address([0; 16])).unwrap();
    }

    #[test]
    fn an_unlisted_address_is_turned_away_and_the_bootstrap_goes_on() {
        let (mut handle, _) = root_on_loopback(Some(Vec::new()));
        let terms = registration(0, 1, 0).terms;
        let message = join(&handle, &terms, Address([0; 16])).unwrap_err().to_string();
        assert!(message.contains("add 127.0.0.1 to its HCCL_WHITELIST_FILE"), "{message}");
        handle.location = Location::Expected(None);
        assert!(join(&handle, &terms, Address([0; 16])).unwrap().1.is_empty());
    }
}
