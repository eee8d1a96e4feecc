//! Lets every host know that etcd is full, and finds out when it no longer is.
//!
//! A host that cannot write keeps its lease, so that its leaders go on. The other hosts must then not
//! vouch for its sessions, but a host with nothing to publish would never notice. A full etcd still
//! takes deletions, so a host whose write is refused deletes the key `writable`. Every host that sees
//! it gone tries to put it back, and so learns for itself whether etcd is full.

use std::time::Duration;

use crate::{
    config::RETRY,
    connection::EtcdReply,
    context::Context,
    etcd::{Failure, Txn},
    keys::Key,
    mirror::Mirror,
};

#[derive(Default)]
pub struct FullEtcd {
    attempt: Option<EtcdReply>,
    paused_until: Duration,
    has_warned: bool,
}

impl FullEtcd {
    pub fn step(&mut self, mirror: &Mirror, cx: &mut Context) -> bool {
        let Some(attempt) = &mut self.attempt else {
            let is_needed = cx.etcd.is_full || !mirror.replica.is_writable;
            if !is_needed || !mirror.is_following() || !cx.clock.has_reached(self.paused_until) {
                return false;
            }
            // A full etcd refuses this even if the condition fails.
            let when = vec![cx.keys.is_at(Key::Writable, 0)];
            let then = vec![cx.keys.put_text(Key::Writable, String::new())];
            self.attempt = Some(cx.commit(Txn { when, then, ..Txn::default() }));
            return true;
        };
        let Some(result) = attempt.take() else { return false };
        self.attempt = None;
        self.paused_until = cx.after(result.as_ref().err().map_or(RETRY, Failure::pause));
        match result {
            Ok(_) => {
                cx.etcd.is_full = false;
                if std::mem::take(&mut self.has_warned) {
                    log::info!("etcd takes writes again");
                }
            }
            Err(Failure::Full) => {
                if !std::mem::replace(&mut self.has_warned, true) {
                    log::warn!("{}", Failure::Full);
                }
                if mirror.replica.is_writable {
                    cx.commit(Txn { then: vec![cx.keys.delete(Key::Writable)], ..Txn::default() });
                }
            }
            Err(_) => {}
        }
        true
    }
}
