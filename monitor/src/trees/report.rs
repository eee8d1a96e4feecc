//! Logs the `orphans` event, once the forest has said that it is due.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use presenced_api::{Event, ListedProcess, ORPHANS_IN_EVENT, Orphans, TreeProcess};

use super::{SessionTree, Task, Trees};

/// Reports the orphans of these trees in the background. No user's report waits for another user's.
pub fn start(shared: &Arc<Trees>, trees: Vec<SessionTree>) {
    let mut by_user = BTreeMap::<u32, Vec<SessionTree>>::new();
    for tree in trees {
        by_user.entry(tree.session.uid).or_default().push(tree);
    }
    for trees in by_user.into_values() {
        shared.runtime.spawn(report(shared.clone(), trees));
    }
}

async fn report(shared: Arc<Trees>, trees: Vec<SessionTree>) {
    // The next run of the monitor must know to look for these events in the log.
    shared.store.written().await;
    for (tree, listing) in shared.examiner.examine(trees, &shared.event_store, []).await {
        if !listing.is_empty() {
            let orphans = summarise(&tree, listing);
            let event = Event::Orphans { orphans, context: tree.session.context() };
            shared.event_store.lock().note(Some(&tree.session.about()), &event);
        }
        let trees = shared.clone();
        shared
            .event_store
            .when_written(move |_| trees.post(Task::Reported(tree.session.generation)));
    }
}

fn summarise(tree: &SessionTree, listing: Vec<ListedProcess>) -> Orphans {
    let mut processes: Vec<TreeProcess> = listing.into_iter().map(|it| it.process).collect();
    let mut rss_bytes = 0;
    let mut other_users_rss_bytes = None;
    for process in &processes {
        let bytes = process.rss_bytes.unwrap_or(0);
        rss_bytes += bytes;
        if process.uid != Some(tree.session.uid) {
            *other_users_rss_bytes.get_or_insert(0) += bytes;
        }
    }
    let count = processes.len() as u64;
    // If not all fit, those that have a port or the most memory matter most. The order must not tell a
    // user anything of another user's processes, so those come last.
    processes.sort_by_key(|process| {
        if process.uid != Some(tree.session.uid) && tree.session.uid != 0 {
            return Reverse(None);
        }
        let is_listening = process.listening.as_ref().is_some_and(|it| !it.is_empty());
        Reverse(Some((is_listening, process.rss_bytes)))
    });
    processes.truncate(ORPHANS_IN_EVENT);
    Orphans { count, rss_bytes, other_users_rss_bytes, complete: tree.tree.is_complete, processes }
}
