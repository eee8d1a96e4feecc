//! Carries out the engine's actions, and wakes it at its deadlines. It decides nothing.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use presenced_fleet_core::{Action, Input};
use tokio::{sync::watch, time::sleep};

use crate::{
    etcd::{Connection, Credentials},
    fleet::Fleet,
    monitor::Monitor,
    revision_file::RevisionFile,
};

/// Returns only when the engine says that the program cannot go on.
pub async fn run(
    fleet: &Arc<Fleet>,
    mut credentials: watch::Receiver<Credentials>,
    mut monitor: Monitor,
    revision_file: &RevisionFile,
) -> anyhow::Error {
    let mut etcd = None;
    let mut inputs = fleet.subscribe();
    loop {
        inputs.mark_unchanged();
        while let Some(action) = fleet.next_action() {
            match action {
                Action::Connect(url) => {
                    etcd = Some(Connection::new(url, credentials.borrow().clone(), fleet.clone()));
                }
                Action::Etcd(id, request) => {
                    etcd.as_mut().expect("the engine connects first").start(id, request);
                }
                Action::Monitor(id, request) => monitor.start(id, request),
                Action::Answer(id, answer) => fleet.deliver(id, answer),
                Action::StoreRevision(revision) => revision_file.store(revision),
                Action::Exit(reason) => return anyhow!(reason),
            }
        }
        // This sleep does not count a suspension of the host. It is never long, as the engine polls the
        // monitor, and a client's request gives the engine the time too.
        let pause = fleet.time_to_next_deadline().unwrap_or(Duration::MAX);
        tokio::select! {
            _ = inputs.changed() => {}
            Ok(()) = credentials.changed() => fleet.handle(Input::CredentialsChanged),
            () = sleep(pause) => fleet.handle(Input::Tick),
        }
    }
}
