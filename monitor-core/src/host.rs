//! Decides whether a record was written on this host, from the host name, the machine id and the boot id
//! that it has.
//!
//! A home directory can be shared by several hosts, and a pid from another one means nothing here. So if
//! any of the three points elsewhere, the record is left alone.

use alloc::string::String;
use core::net::IpAddr;

/// A machine id, or the id of one boot.
pub type Uuid = u128;

/// Where a record says that it was written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum NamedHost {
    /// The record names no host, or only in a way that fits any host.
    #[default]
    Unnamed,
    /// The record names the host on which the monitor runs.
    This,
    /// The record has the id of one of this host's earlier boots, so its owner is certainly gone.
    ThisInEarlierBoot,
    /// The record has this host's machine id. Hosts that were cloned from one image can share that.
    SameMachineId,
    /// The record's writer had no machine id, and this host has one. It may have run in a container.
    NoMachineId,
    /// The record names another host, where the monitor cannot check its owner.
    Other,
}

impl NamedHost {
    /// Whether the record has this host's name, its machine id or the id of one of its boots.
    pub fn names_this_host(self) -> bool {
        matches!(self, Self::This | Self::ThisInEarlierBoot | Self::SameMachineId)
    }
}

/// What a record says about the host that it was written on.
#[derive(Debug, Default, PartialEq)]
pub struct Writer<'a> {
    pub host_name: Option<&'a str>,
    /// This is the text that should have the machine id in it.
    pub machine_id: Option<&'a str>,
    pub boot_id: Option<Uuid>,
    /// A start time of the form `BOOT-ID:TICKS` has a boot id too.
    pub boot_id_in_start_time: Option<Uuid>,
}

/// What the monitor knows of its own host.
pub struct ThisHost<'a> {
    pub name: &'a str,
    /// The registry's `host_aliases`.
    pub aliases: &'a [String],
    pub machine_id: Option<Uuid>,
    pub boot_id: Option<Uuid>,
    /// Boot ids have no order, so only the state directory can say which were this host's.
    pub known_boots: &'a [Uuid],
}

impl ThisHost<'_> {
    pub fn compare(&self, writer: &Writer) -> NamedHost {
        let findings = [
            writer.host_name.map(|name| self.compare_name(name)),
            writer.machine_id.map(|text| self.compare_machine_id(find_uuid(text))),
            writer.boot_id.map(|id| self.compare_boot_id(id)),
            writer.boot_id_in_start_time.map(|id| self.compare_boot_id(id)),
        ];
        let has = |finding| findings.contains(&Some(finding));
        if has(NamedHost::Other) {
            return NamedHost::Other;
        }
        // A record that has this boot's id anywhere may have a living owner.
        let is_of_this_boot = self.boot_id.is_some()
            && (writer.boot_id == self.boot_id || writer.boot_id_in_start_time == self.boot_id);
        if has(NamedHost::ThisInEarlierBoot) && !is_of_this_boot {
            return NamedHost::ThisInEarlierBoot;
        }
        let strongest_first = [NamedHost::This, NamedHost::SameMachineId, NamedHost::NoMachineId];
        strongest_first.into_iter().find(|finding| has(*finding)).unwrap_or(NamedHost::Unnamed)
    }

    /// Only the whole name counts: `web1.east` and `web1.west` are two hosts.
    fn compare_name(&self, name: &str) -> NamedHost {
        let name = without_final_dot(name);
        let is_same = |ours: &str| without_final_dot(ours).eq_ignore_ascii_case(name);
        if name.is_empty() {
            NamedHost::Unnamed
        } else if !is_same(self.name) && !self.aliases.iter().any(|alias| is_same(alias)) {
            NamedHost::Other
        } else if is_any_hosts_name(name) {
            NamedHost::Unnamed
        } else {
            NamedHost::This
        }
    }

    fn compare_machine_id(&self, theirs: Option<Uuid>) -> NamedHost {
        match (theirs, self.machine_id) {
            (None, None) => NamedHost::Unnamed,
            (None, Some(_)) => NamedHost::NoMachineId,
            _ if theirs == self.machine_id => NamedHost::SameMachineId,
            _ => NamedHost::Other,
        }
    }

    fn compare_boot_id(&self, theirs: Uuid) -> NamedHost {
        // Hosts that are all called `localhost` may share a state directory, and so a list of boots.
        let knows_own_boots = self.boot_id.is_some() && !is_any_hosts_name(self.name);
        if self.boot_id == Some(theirs) {
            NamedHost::This
        } else if knows_own_boots && self.known_boots.contains(&theirs) {
            NamedHost::ThisInEarlierBoot
        } else {
            NamedHost::Other
        }
    }
}

fn without_final_dot(name: &str) -> &str {
    name.trim().trim_end_matches('.')
}

/// Whether every host knows itself by this name, as with `localhost` and `127.0.0.1`.
pub fn is_any_hosts_name(name: &str) -> bool {
    let name = without_final_dot(name);
    let common = ["localhost", "localhost.localdomain", "(none)"];
    common.iter().any(|common| common.eq_ignore_ascii_case(name))
        || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Finds 32 hex digits in `text`, in one run or with a UUID's dashes between them.
pub fn find_uuid(text: &str) -> Option<Uuid> {
    let plain_runs = text.split(|letter: char| !letter.is_ascii_hexdigit());
    let dashed_runs = text.split(|letter: char| !letter.is_ascii_hexdigit() && letter != '-');
    let mut runs = plain_runs.chain(dashed_runs).map(|run| run.replace('-', ""));
    Uuid::from_str_radix(&runs.find(|digits| digits.len() == 32)?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::{NamedHost::*, *};

    const OURS: &str = "linux:0000000000000000000000000000000a:pid:[4026531836]";
    const THEIRS: &str = "0000000000000000000000000000000B\n";
    const LACKING: &str = "linux::pid:[4026531836]";

    #[test]
    fn any_sign_of_another_host_outweighs_all_others() {
        let aliases = ["127.0.0.1".into(), "web1.example".into()];
        let host = ThisHost {
            name: "web1",
            aliases: &aliases,
            machine_id: Some(10),
            boot_id: Some(2),
            known_boots: &[1],
        };
        let cases = [
            (None, None, [None, None], Unnamed),
            (Some("WEB1."), None, [None, None], This),
            (Some("web1.example"), None, [None, None], This),
            (Some("127.0.0.1"), None, [None, None], Unnamed),
            (Some("localhost"), None, [None, None], Other),
            (None, Some(OURS), [None, None], SameMachineId),
            (None, Some(THEIRS), [None, None], Other),
            (None, Some(LACKING), [None, None], NoMachineId),
            (None, Some(LACKING), [Some(2), None], This),
            (Some("web1"), Some(OURS), [None, Some(1)], ThisInEarlierBoot),
            (None, None, [Some(1), Some(2)], This),
            (Some("web1"), Some(OURS), [Some(3), None], Other),
            (Some("web2"), Some(OURS), [Some(1), None], Other),
            (None, Some(THEIRS), [Some(2), None], Other),
        ];
        for (host_name, machine_id, [boot_id, boot_id_in_start_time], expected) in cases {
            let writer = Writer { host_name, machine_id, boot_id, boot_id_in_start_time };
            assert_eq!(host.compare(&writer), expected, "{writer:?}");
        }
        let of_earlier_boot = Writer { boot_id: Some(1), ..Writer::default() };
        assert_eq!(ThisHost { name: "localhost", ..host }.compare(&of_earlier_boot), Other);

        let unidentified = ThisHost { machine_id: None, boot_id: None, ..host };
        let compare = |machine_id, boot_id| {
            unidentified.compare(&Writer { machine_id, boot_id, ..Writer::default() })
        };
        assert_eq!(compare(Some(LACKING), None), Unnamed);
        assert_eq!(compare(Some(OURS), None), Other);
        assert_eq!(compare(None, Some(1)), Other);
    }

    #[test]
    fn an_id_has_exactly_32_digits() {
        assert_eq!(find_uuid("00000000-0000-0000-0000-0000000000ff:222100"), Some(255));
        assert_eq!(find_uuid("cafe-000000000000000000000000000000ff"), Some(255));
        assert_eq!(find_uuid(&"a".repeat(64)), None);
        assert_eq!(find_uuid(&"a".repeat(31)), None);
    }
}
