//! Keeping the replica in step with etcd: a snapshot, and then a watch.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use etcd_client::{EventType, GetOptions, GetResponse, KeyValue, WatchOptions};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use crate::{
    etcd::{Compacted, PATIENCE, RETRY},
    fleet::{Complaint, Fleet},
    keys::{FORMAT, Key},
    replica::{Change, Replica},
};

/// How far back a start begins, so that subscribers can resume across a restart.
const REPLAYED_REVISIONS: i64 = 1000;
/// For one host's sessions.
const LOAD_PATIENCE: Duration = Duration::from_secs(30);
const PARALLEL_LOADS: usize = 4;

/// Returns only if the keys are of a format that this release cannot read.
pub async fn run(fleet: &Fleet) -> anyhow::Error {
    let (mut must_load, complaint) = (true, Complaint::default());
    loop {
        let member = fleet.etcd.member();
        let format =
            fleet.etcd.get(fleet.keys.name(Key::Format), GetOptions::new(), PATIENCE).await;
        // The lease's keeper reports an etcd that is out of reach.
        let Ok(format) = format else {
            sleep(RETRY).await;
            continue;
        };
        if let Some(other) = format.kvs().first().filter(|key| key.value() != FORMAT.as_bytes()) {
            let (prefix, other) = (&fleet.keys.prefix, String::from_utf8_lossy(other.value()));
            return anyhow!(
                "the keys under {prefix} have format {other}, and this release reads {FORMAT}"
            );
        }
        let newest = format.header().map_or(1, |header| header.revision());
        must_load |= newest < fleet.replica.borrow().revision;
        let follow = async {
            if must_load {
                load(fleet, newest).await?;
                must_load = false;
            }
            watch(fleet).await
        };
        match follow.await {
            Err(error) if error.is::<Compacted>() => {
                log::warn!("etcd has compacted what this host missed, so it reads the keys anew");
                must_load = true;
            }
            Err(error) if fleet.etcd.url(&member) == fleet.etcd.url(&fleet.etcd.member()) => {
                complaint.raise(&error);
            }
            _ => {}
        }
        sleep(RETRY).await;
    }
}

fn change<'a>(fleet: &Fleet, key: &'a KeyValue, is_written: bool) -> Option<Change<'a>> {
    Some(Change {
        key: fleet.keys.parse(key.key())?,
        value: is_written.then(|| key.value()),
        created: key.create_revision(),
        revision: key.mod_revision(),
    })
}

async fn load(fleet: &Fleet, newest: i64) -> Result<()> {
    let mut back = REPLAYED_REVISIONS.min(newest - 1);
    let mut replica = loop {
        match snapshot(fleet, newest - back).await {
            Err(error) if error.is::<Compacted>() && back > 0 => back /= 2,
            loaded => break loaded?,
        }
    };
    replica.keep_told(&fleet.replica.borrow());
    fleet.replica.send_replace(replica);
    Ok(())
}

/// Sessions are read host by host, because etcd's cost for one page of a range is the whole range's.
async fn snapshot(fleet: &Fleet, revision: i64) -> Result<Replica> {
    let read = |start: String| {
        fleet.etcd.get(
            start,
            GetOptions::new().with_prefix().with_revision(revision),
            LOAD_PATIENCE,
        )
    };
    let take = |replica: &mut Replica, reply: GetResponse| {
        let changes = reply.kvs().iter().filter_map(|key| change(fleet, key, true));
        changes.for_each(|change| replica.load(&change));
    };
    let mut replica = Replica { revision, ..Replica::default() };
    for start in ["journal", "hosts/", "leases/", "claims/"] {
        take(&mut replica, read(fleet.keys.prefix.clone() + start).await?);
    }
    let hosts: Vec<_> = replica.hosts.keys().map(|host| fleet.keys.sessions_of(host)).collect();
    let mut replies = stream::iter(hosts).map(read).buffer_unordered(PARALLEL_LOADS);
    while let Some(reply) = replies.try_next().await? {
        take(&mut replica, reply);
    }
    Ok(replica)
}

async fn watch(fleet: &Fleet) -> Result<()> {
    let (etcd, member) = (&fleet.etcd, fleet.etcd.member());
    let start = fleet.replica.borrow().revision + 1;
    let options = WatchOptions::new().with_prefix().with_start_revision(start);
    let mut watches = member.client.watch_client().max_decoding_message_size(usize::MAX);
    let watch = watches.watch(&*fleet.keys.prefix, Some(options));
    let mut watch = etcd.ask(&member, PATIENCE, watch).await?;
    while let Some(reply) = etcd.ask(&member, Duration::MAX, watch.message()).await? {
        if reply.compact_revision() > 0 {
            return Err(Compacted.into());
        } else if reply.canceled() {
            bail!("etcd has refused the watch: {}", reply.cancel_reason());
        }
        let changes: Vec<_> = (reply.events().iter())
            .filter_map(|event| change(fleet, event.kv()?, event.event_type() == EventType::Put))
            .collect();
        for changes in changes.chunk_by(|one, next| one.revision == next.revision) {
            fleet.replica.send_modify(|replica| replica.advance(changes[0].revision, changes));
            // A long replay must not hold up the lease.
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}
