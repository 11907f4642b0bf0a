//! The ways in which launchers write down servers.

/// The first name of a Slurm host list such as `rack[2-3]-node[07,11-12],login`.
pub(super) fn first_slurm_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list.trim());
    loop {
        let (text, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        name += text;
        let Some((numbers, after)) = after.strip_prefix('[').and_then(|it| it.split_once(']'))
        else {
            return name;
        };
        name.extend(numbers.split([',', '-']).next());
        rest = after;
    }
}

/// The addresses in one of Open MPI's contacts: `7.0;tcp://192.0.2.1,192.0.2.2:99;tcp6://[::1]:99`.
pub(super) fn open_mpi_addresses(contact: &str) -> Vec<String> {
    let lists = contact.split(';').filter_map(|part| part.split_once("://")?.1.rsplit_once(':'));
    let addresses = lists.flat_map(|(list, _port)| list.split(','));
    addresses.map(|address| address.trim_matches(['[', ']']).to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_first_node_keeps_its_zeroes() {
        for (list, first) in [
            ("one", "one"),
            ("a-b,c[1-2]", "a-b"),
            ("rack[2-3]-node[07,11-12].lab,login", "rack2-node07.lab"),
            ("broken[1", "broken"),
            ("", ""),
        ] {
            assert_eq!(first_slurm_node(list), first);
        }
    }

    #[test]
    fn open_mpi_lists_both_families() {
        let contact = "7.0;tcp://192.0.2.1,192.0.2.2:99;tcp6://[2001:db8::1]:98";
        assert_eq!(open_mpi_addresses(contact), ["192.0.2.1", "192.0.2.2", "2001:db8::1"]);
    }
}
