//! Which congestion control a link runs under.

use socket2::Socket;

/// BBR paces a connection at the rate that it last measured. A collective's connections take turns
/// on a link, so that rate is mostly too low. Any other default, such as DCTCP, is left alone.
pub(super) fn avoid_bbr(socket: &Socket) {
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // Without privileges, only Reno is sure to be allowed. If neither is, BBR still works.
        let _ = socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    #[test]
    fn only_bbr_is_replaced() {
        let after = |default: &str| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_tcp_congestion(default.as_bytes()).ok()?;
            avoid_bbr(&socket);
            let name = String::from_utf8(socket.tcp_congestion().unwrap()).unwrap();
            Some(name.trim_end_matches('\0').to_owned())
        };
        assert_eq!(after("reno").unwrap(), "reno");
        match after("bbr") {
            Some(name) => assert!(name == "cubic" || name == "reno", "{name}"),
            None => test_skip::skip_on_this_machine("its kernel does not offer BBR"),
        }
    }
}
