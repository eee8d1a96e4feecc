//! Asks the member in use for its version and its alarms, once on each connection and on request.

use crate::{
    connection::EtcdReply, context::Context, etcd::Request, problem::Problem, quorum::Quorum,
};

/// Each series of etcd whose watches had known faults, with the patch release that fixed them.
const FIXED_IN: [(&str, u32); 2] = [("3.4.", 36), ("3.5.", 18)];

#[derive(Default)]
pub struct MemberStatus {
    /// The connection that was last asked.
    connection: Option<u64>,
    is_wanted: bool,
    reply: Option<EtcdReply>,
    version: Option<String>,
    old_version: Problem,
}

impl MemberStatus {
    pub fn refresh(&mut self) {
        self.is_wanted = true;
    }

    pub fn is_refreshing(&self) -> bool {
        self.is_wanted || self.reply.is_some()
    }

    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    pub fn warning(&self) -> Option<&str> {
        self.old_version.latest()
    }

    pub fn step(&mut self, quorum: &Quorum, cx: &mut Context) -> bool {
        let Some(reply) = &mut self.reply else {
            let connection = Some(cx.etcd.number());
            let is_working = quorum.latest().map(|check| check.connection) == connection;
            if !self.is_wanted && (self.connection == connection || !is_working) {
                return false;
            }
            self.connection = connection;
            self.is_wanted = false;
            self.reply = Some(cx.ask_etcd(Request::Status));
            return true;
        };
        let Some(result) = reply.take() else { return false };
        self.reply = None;
        // Some versions of etcd tell only their administrator, and nothing depends on the answer.
        let Ok(reply) = result else { return true };
        let version = reply.status.version;
        if has_faulty_watches(&version) {
            self.old_version.raise(format!(
                "etcd {version} can repeat, rewind or lose a watch's events: upgrade it to 3.4.36, \
                 3.5.18 or later"
            ));
        } else {
            self.old_version.clear();
        }
        self.version = Some(version);
        if reply.status.is_full {
            cx.etcd.is_full = true;
        }
        true
    }
}

fn has_faulty_watches(version: &str) -> bool {
    FIXED_IN.iter().any(|(series, fixed_in)| {
        let patch = version.strip_prefix(series).and_then(|rest| rest.split('-').next());
        patch.and_then(|patch| patch.parse::<u32>().ok()).is_some_and(|patch| patch < *fixed_in)
    })
}

#[test]
fn only_the_releases_before_each_fix_are_warned_of() {
    for version in ["3.4.0", "3.4.23", "3.4.35", "3.5.0-rc.1", "3.5.17"] {
        assert!(has_faulty_watches(version), "{version}");
    }
    for version in ["3.4.36", "3.4.100", "3.5.18", "3.6.0", "3.40.1", "4.0.0", ""] {
        assert!(!has_faulty_watches(version), "{version}");
    }
}
