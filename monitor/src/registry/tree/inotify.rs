//! Applies inotify's events to a [`DirTree`].
//!
//! An event for a file that a glob matches becomes a change for the file's owner. An event for a
//! subdirectory that a glob leads into makes the tree forget that subdirectory, and read it again.

use std::{cell::OnceCell, collections::HashSet, ffi::OsStr, path::Path, sync::Arc};

use rustix::fs::inotify::ReadFlags;

use super::{
    DirTree, Notice, Relist,
    listing::depth_of,
    queue::{ReadTask, Trigger},
};
use crate::{
    registry::{
        hidden::{HiddenName, hidden_name_of_name_link},
        plan::{ExpandedGlob, Goal},
    },
    sys::{
        dir::{Dir, Reached},
        notify::Notification,
    },
};

/// The watched directory that a run of events is about. It is opened at most once for all of them,
/// and only if one needs it.
struct Parent {
    path: Arc<Path>,
    opened: OnceCell<Option<Dir>>,
}

impl Parent {
    fn open(&self, tree: &DirTree) -> Option<&Dir> {
        let opened = self.opened.get_or_init(|| match tree.open(&self.path) {
            Ok(Reached::Local(dir)) => Some(dir),
            Ok(Reached::MayHang(_)) | Err(_) => None,
        });
        opened.as_ref()
    }
}

fn is_removal(flags: ReadFlags) -> bool {
    flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM)
}

/// A file is examined as it is now. So of equal events only the last is needed, and none is needed that
/// came before the deletion of the same name. `MOVED_FROM` does not count as one, because it is also the
/// last event of a name that has been exchanged with another.
fn without_outdated(events: &[Notification]) -> Vec<&Notification> {
    let mut seen = HashSet::new();
    let mut deleted = HashSet::new();
    let mut kept = Vec::new();
    for event in events.iter().rev() {
        let name = (event.watch, &event.name);
        if !deleted.contains(&name) && seen.insert((name, event.flags)) {
            kept.push(event);
        }
        if event.flags.contains(ReadFlags::DELETE) {
            deleted.insert(name);
        }
    }
    kept.reverse();
    kept
}

impl DirTree {
    /// Applies the events that have arrived. Returns whether some were lost. Any file may then have
    /// gone, and the caller must start a scan that lists them all.
    pub fn read_events(&mut self) -> bool {
        let received = self.directories.inotify.take();
        let events = without_outdated(&received.events);
        for events_of_watch in events.chunk_by(|a, b| a.watch == b.watch) {
            for path in self.directories.watched_by(events_of_watch[0].watch) {
                let parent = Parent { path, opened: OnceCell::new() };
                for Notification { flags, name, .. } in events_of_watch {
                    if !name.is_empty() {
                        self.entry_changed(&parent, name, *flags);
                    } else if flags.intersects(ReadFlags::IGNORED | ReadFlags::MOVE_SELF) {
                        // The directory itself was removed or moved. If its path goes through a
                        // symbolic link, no watched parent reports that.
                        self.read_again(&parent.path);
                    }
                }
            }
        }
        if received.overflowed {
            self.directories.forget_owners();
        }
        received.overflowed
    }

    fn entry_changed(&mut self, parent: &Parent, name: &OsStr, flags: ReadFlags) {
        let Some(directory) = self.directories.get(&parent.path) else { return };
        let parent_uid = directory.uid;
        let plan = self.plan.clone();
        let depth = depth_of(&parent.path);
        let mut globs_leading_in = Vec::new();
        let mut cannot_open_parent = false;
        for index in directory.globs.clone() {
            let glob = &plan.globs[index];
            if !glob.ends_at(depth) {
                if glob.leads_into(depth, name) {
                    globs_leading_in.push(index);
                }
            } else if glob.goal == Goal::Accounts {
                self.has_new_accounts |= glob.components[depth].matches(name);
            } else if self.is_covered(glob, name) {
                let mut owner = None;
                if !is_removal(flags) {
                    match parent.open(self) {
                        Some(dir) => owner = self.owner_of(dir, &parent.path, name),
                        None => cannot_open_parent = true,
                    }
                }
                self.file_changed(&parent.path, name, flags, glob, owner);
            }
        }
        if !globs_leading_in.is_empty() {
            self.subdirectory_changed(parent, parent_uid, name, flags, globs_leading_in);
        }
        if cannot_open_parent {
            self.read_again(&parent.path);
        }
    }

    fn file_changed(
        &mut self,
        dir: &Path,
        name: &OsStr,
        flags: ReadFlags,
        glob: &ExpandedGlob,
        owner: Option<u32>,
    ) {
        let was_just_hidden = flags.contains(ReadFlags::MOVED_TO)
            && HiddenName::parse(hidden_name_of_name_link(name)).is_some();
        if was_just_hidden {
            // The reaper did this, and has checked what it moved. Its worker need not be told.
            self.directories.set_owner(dir, name, owner);
        } else {
            self.report(dir, name, glob, owner, Notice::Changed);
        }
    }

    /// `globs` are the indices of the globs that lead into the subdirectory `name`.
    fn subdirectory_changed(
        &mut self,
        parent: &Parent,
        parent_uid: u32,
        name: &OsStr,
        flags: ReadFlags,
        globs: Vec<usize>,
    ) {
        // A write shows that the entry is a file, though a glob has its name for a directory.
        if flags.intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE) {
            return;
        }
        let child: Arc<Path> = parent.path.join(name).into();
        // New permissions matter only where the old ones kept us out.
        if flags.contains(ReadFlags::ATTRIB)
            && self.directories.get(&child).is_some()
            && !self.directories.has_polled_under(&child)
        {
            return;
        }
        self.remove_subtree(&child);
        if is_removal(flags) {
            return;
        }
        let batch = self.queue.new_batch(Trigger::Event, true, Relist::None);
        for glob in globs {
            match parent.open(self) {
                Some(dir) => self.queue_subdirectory(dir, &parent.path, name, glob, batch),
                None => self.queue.push(ReadTask::new(child.clone(), glob, parent_uid, batch)),
            }
        }
    }

    /// Forgets the directory and all that is below it, and queues it to be read from scratch.
    fn read_again(&mut self, path: &Arc<Path>) {
        let Some(directory) = self.directories.get(path) else { return };
        let batch = self.queue.new_batch(Trigger::Event, true, Relist::None);
        for &glob in &directory.globs {
            self.queue.push(ReadTask::new(path.clone(), glob, directory.uid, batch));
        }
        self.remove_subtree(path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_names_last_deletion_and_what_follows_it_are_kept() {
        let event = |name: &str, flags| Notification { watch: 1, flags, name: name.into() };
        let events = [
            event("a", ReadFlags::CREATE),
            event("b", ReadFlags::ATTRIB),
            event("a", ReadFlags::DELETE),
            event("a", ReadFlags::CREATE),
            event("b", ReadFlags::ATTRIB),
        ];
        let kept = without_outdated(&events);
        let kept = Vec::from_iter(kept.iter().map(|it| (it.name.to_str().unwrap(), it.flags)));
        assert_eq!(
            kept,
            [("a", ReadFlags::DELETE), ("a", ReadFlags::CREATE), ("b", ReadFlags::ATTRIB)]
        );
    }

    #[test]
    fn a_name_that_is_exchanged_keeps_the_event_of_its_new_file() {
        let events = [ReadFlags::MOVED_TO, ReadFlags::MOVED_FROM].map(|flags| Notification {
            watch: 1,
            flags,
            name: "a".into(),
        });
        assert_eq!(without_outdated(&events).len(), 2);
    }
}
