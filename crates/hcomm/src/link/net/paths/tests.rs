use super::*;

const TWO_NETWORKS: [&str; 2] = ["eth0 192.0.2.1/24", "eth1 198.51.100.1/24"];

/// From rank 0, which listens at all of `ours`, to rank 1. A backup address ends in `!`.
fn between(ours: &[&str], theirs: &[&str]) -> Paths {
    let source = |text: &&str| Source {
        interface: Interface::parse(text.trim_end_matches('!')),
        speed: text.starts_with("ib").then_some(100_000),
    };
    let spare = |text: &&str| {
        let ip = text.split([' ', '/', '!']).find_map(|word| word.parse().ok()).unwrap();
        Spare { ip, port: None, is_backup: text.ends_with('!') }
    };
    let allowed: Vec<_> = ours.iter().map(source).collect();
    let own = allowed.iter().map(|it| it.interface.ip).collect();
    let mains = [ours, theirs].map(|all| SocketAddr::new(spare(&all[0]).ip, 7));
    let lists = [ours, theirs].map(|all| all[1..].iter().map(spare).collect());
    let spares = Spares { lists: lists.into(), list_of_rank: vec![0, 1] };
    Paths::new(0, (mains.into(), spares), &[0, 1], Sources { allowed, are_chosen: false, own })
}

/// If the kernel routes all that is in no subnet from `gateway`. A bound source has a `*`.
fn lines(paths: &Paths, gateway: &str) -> Vec<String> {
    let line = |choice: &Choice<'_>| {
        assert!(choice.0.local.is_none_or(|ip| ip == choice.1.unwrap().interface.ip));
        format!(
            "{}{}",
            if choice.0.local.is_some() { "*" } else { "" },
            paths.describe_one(1, choice)
        )
    };
    paths.choose(1, |_| gateway.parse().ok()).iter().map(line).collect()
}

fn standby(paths: &Paths) -> Vec<bool> {
    lines(paths, "").iter().map(|line| line.ends_with(", standby")).collect()
}

#[test]
fn each_shared_subnet_is_a_path() {
    let ours = ["eth0 192.0.2.1/24", "eth1 2001:db8::1/64", "ib0 198.51.100.1/25"];
    let theirs = ["192.0.2.2", "198.51.100.130", "198.51.100.2", "2001:db8::2", "2001:db8:1::2"];
    let mut paths = between(&ours, &theirs);
    let expected = [
        "eth0 192.0.2.1 -> 192.0.2.2",
        "*ib0 198.51.100.1 -> 198.51.100.2, 100000 Mbit/s",
        "*eth1 2001:db8::1 -> 2001:db8::2",
    ];
    assert_eq!(lines(&paths, "192.0.2.1"), expected);
    paths.spares.lists[1][1].port = Some(9);
    let ports = paths.choose(1, |_| None).into_iter().map(|(path, _)| path.remote.port());
    assert_eq!(Vec::from_iter(ports), [7, 9, 7]);
    assert!(paths.to(0).is_empty() && Paths::default().to(1).is_empty());
}

#[test]
fn the_interfaces_of_one_subnet_pair_up_in_order() {
    let ours = ["eth0 192.0.2.1/24", "eth1 192.0.2.11/24", "wide 192.0.0.1/16"];
    let paths = between(&ours, &["192.0.2.2", "192.0.2.12", "192.0.2.22"]);
    let expected = [
        "*eth0 192.0.2.1 -> 192.0.2.2",
        "*eth1 192.0.2.11 -> 192.0.2.12",
        "*eth0 192.0.2.1 -> 192.0.2.22",
    ];
    assert_eq!(lines(&paths, ""), expected);
}

#[test]
fn a_routed_address_is_a_path_only_from_an_allowed_interface_that_has_none() {
    let main = "eth0 192.0.2.1 -> 192.0.2.2";
    let paths = between(&TWO_NETWORKS, &["192.0.2.2", "203.0.113.2", "203.0.113.3"]);
    assert_eq!(lines(&paths, "198.51.100.1"), [main, "*eth1 198.51.100.1 -> 203.0.113.2"]);
    for gateway in ["192.0.2.1", "198.18.0.1", ""] {
        assert_eq!(lines(&paths, gateway), [main]);
    }
    let paths = between(&TWO_NETWORKS, &["192.0.2.2", "203.0.113.2", "198.51.100.2"]);
    assert_eq!(lines(&paths, "198.51.100.1"), [main, "*eth1 198.51.100.1 -> 198.51.100.2"]);
}

#[test]
fn no_spare_is_dialled_that_this_server_has_too() {
    let paths = between(&TWO_NETWORKS, &["192.0.2.2", "198.51.100.1", "127.0.0.1!"]);
    assert_eq!(lines(&paths, "198.51.100.1"), ["eth0 192.0.2.1 -> 192.0.2.2"]);
    let mut paths = between(&TWO_NETWORKS, &["192.0.2.1", "198.51.100.1"]);
    paths.sources.are_chosen = true;
    assert_eq!(lines(&paths, ""), ["any interface -> 192.0.2.1"]);
}

#[test]
fn a_chosen_source_is_bound_whatever_the_kernel_prefers() {
    for (main, expected) in [
        ("198.51.100.2", "*eth1 198.51.100.1 -> 198.51.100.2"),
        ("203.0.113.2", "*eth1 198.51.100.1 -> 203.0.113.2"),
        ("2001:db8::2", "any interface -> 2001:db8::2"),
    ] {
        let mut paths = between(&TWO_NETWORKS[1..], &[main, "192.0.2.2"]);
        paths.sources.are_chosen = true;
        assert_eq!(lines(&paths, "192.0.2.1"), [expected]);
    }
}

#[test]
fn a_peer_has_a_bounded_number_of_paths() {
    let theirs = Vec::from_iter((2..20).map(|host| format!("192.0.2.{host}")));
    let paths = between(&TWO_NETWORKS, &Vec::from_iter(theirs.iter().map(String::as_str)));
    assert_eq!(lines(&paths, "").len(), MAX_PATHS);
}

#[test]
fn a_backup_address_stands_by_until_either_rank_moves() {
    let ours = ["eth0 192.0.2.1/24", "eth2 192.0.2.11/24!", "eth1 198.51.100.1/24"];
    let mut paths = between(&ours, &["192.0.2.2", "192.0.2.12!", "198.51.100.2"]);
    assert_eq!(lines(&paths, "")[1], "*eth2 192.0.2.11 -> 192.0.2.12, standby");
    for moved in [&[0][..], &[1], &[0, 1]] {
        moved.iter().for_each(|&rank| assert!(paths.use_backup(rank, true)));
        assert_eq!(standby(&paths), [true, false, true]);
        moved.iter().for_each(|&rank| assert!(paths.use_backup(rank, false)));
        assert_eq!(standby(&paths), [false, true, false]);
    }
}

#[test]
fn one_ends_backup_address_is_enough_for_a_standby_path() {
    let ours = ["eth0 192.0.2.1/24", "eth1 198.51.100.1/24!"];
    assert_eq!(standby(&between(&ours, &["192.0.2.2", "198.51.100.2"])), [false, true]);
    let paths = between(&ours[..1], &["192.0.2.2", "203.0.113.2!"]);
    assert_eq!(lines(&paths, "192.0.2.1")[1], "*eth0 192.0.2.1 -> 203.0.113.2, standby");
}

#[test]
fn without_a_backup_a_rank_moves_to_its_other_addresses_if_it_has_any() {
    for rank in [0, 1] {
        let mut paths = between(&TWO_NETWORKS, &["192.0.2.2", "198.51.100.2"]);
        assert_eq!(standby(&paths), [false, false]);
        assert!(paths.use_backup(rank, true));
        assert_eq!(standby(&paths), [true, false]);
    }
    let mut paths = between(&TWO_NETWORKS, &["192.0.2.2"]);
    assert!(!paths.use_backup(1, true) && !paths.use_backup(9, true));
    assert_eq!(standby(&paths), [false]);
}
