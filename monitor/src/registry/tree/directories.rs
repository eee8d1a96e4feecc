//! The table of the directories that a [`DirTree`](super::DirTree) follows, with their inotify watches.
//!
//! It also counts what each user takes up, so that no user can exhaust the watches or the memory.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::Arc,
};

use presenced_api::text::digest;
use rustix::{
    fs::inotify::WatchFlags,
    io::{Errno, Result},
};

use super::Change;
use crate::sys::{
    self,
    dir::{Dir, DirId},
    notify::{ENTRIES, InotifyQueue},
    shrink_if_sparse,
};

/// One directory that some glob leads through.
pub struct Directory {
    /// The user whose limits it counts against, which is normally its owner.
    pub uid: u32,
    /// The indices of the plan's globs that lead through it.
    pub globs: Vec<usize>,
    /// The number of the last scan that reached it.
    pub last_scan: u64,
    pub status: Status,
}

pub enum Status {
    Readable(Readable),
    /// It could not be opened or listed. It is polled until it can be.
    Blocked(Errno),
    /// It is on a filesystem that can hang, so its user's worker follows it instead.
    RemoteSubtree,
}

/// What is known of a directory that could be opened.
pub struct Readable {
    pub id: DirId,
    /// Its inotify watch descriptor, or why it has none.
    pub watch: Result<i32>,
    is_remote: bool,
    /// If a user mounted its filesystem, or its path goes through a user's symbolic link, all of its
    /// files count as that user's.
    pub sole_user: Option<u32>,
    /// The owner of each file that is not the directory's owner's, by a digest of the file's name.
    /// Once a file is removed, this is the only way to know whom to tell.
    other_owners: HashMap<u64, u32>,
}

impl Readable {
    /// Whether it can change with no inotify event.
    pub fn needs_polling(&self) -> bool {
        self.watch.is_err() || self.is_remote
    }
}

/// What one user takes up in the table.
#[derive(Default)]
struct Usage {
    directories: usize,
    /// The user's entries in [`Readable::other_owners`], over all directories.
    files: usize,
}

pub struct Directories {
    pub inotify: InotifyQueue,
    /// How many directories are watched for each user but root. As many again are polled.
    pub limit: usize,
    by_path: BTreeMap<Arc<Path>, Directory>,
    /// Links and bind mounts can give one directory several paths, which then share a watch and an id.
    by_watch: HashMap<i32, Vec<Arc<Path>>>,
    by_id: BTreeSet<(DirId, Arc<Path>)>,
    /// The directories that are blocked, or whose changes inotify does not report.
    polled: BTreeSet<Arc<Path>>,
    /// This grows whenever `polled` changes.
    pub polled_version: u64,
    usage: HashMap<u32, Usage>,
}

impl Directories {
    pub fn new(inotify: InotifyQueue, limit: usize) -> Self {
        Self {
            inotify,
            limit,
            by_path: BTreeMap::new(),
            by_watch: HashMap::new(),
            by_id: BTreeSet::new(),
            polled: BTreeSet::new(),
            polled_version: 0,
            usage: HashMap::new(),
        }
    }

    pub fn get(&self, path: &Path) -> Option<&Directory> {
        self.by_path.get(path)
    }

    pub fn get_mut(&mut self, path: &Path) -> Option<&mut Directory> {
        self.by_path.get_mut(path)
    }

    pub fn get_readable(&self, path: &Path) -> Option<&Readable> {
        match &self.get(path)?.status {
            Status::Readable(readable) => Some(readable),
            _ => None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_path.is_empty()
    }

    pub fn readable(&self) -> impl Iterator<Item = (&Arc<Path>, &Directory)> {
        self.by_path.iter().filter(|(_, directory)| matches!(directory.status, Status::Readable(_)))
    }

    pub fn polled(&self) -> impl Iterator<Item = (&Arc<Path>, &Directory)> {
        self.polled.iter().filter_map(|path| self.by_path.get_key_value(path))
    }

    /// Whether `root`, or any directory below it, is polled.
    pub fn has_polled_under(&self, root: &Arc<Path>) -> bool {
        self.polled.range(root.clone()..).next().is_some_and(|path| path.starts_with(root))
    }

    /// Returns the paths of the directory that has this watch descriptor.
    pub fn watched_by(&self, watch: i32) -> Vec<Arc<Path>> {
        self.by_watch.get(&watch).cloned().unwrap_or_default()
    }

    /// Returns the paths by which the directory with this id is followed.
    pub fn paths_of(&self, id: DirId) -> impl Iterator<Item = &Arc<Path>> {
        let from_first = self.by_id.range((id, Path::new("").into())..);
        from_first.take_while(move |(other, _)| *other == id).map(|(_, path)| path)
    }

    /// Returns how many directories count against this user's limit. Root's do not count.
    fn counted_directories(&self, uid: u32) -> usize {
        if uid == 0 {
            return 0;
        }
        self.usage.get(&uid).map_or(0, |usage| usage.directories)
    }

    pub fn has_room_for(&self, uid: u32) -> bool {
        self.counted_directories(uid) < self.limit.saturating_mul(2)
    }

    /// Starts to watch a directory that is not in the table yet, if its user has a watch to spare.
    /// The caller must [`insert`](Self::insert) the result.
    pub fn start_watching(&self, dir: &Dir, id: DirId, uid: u32) -> Result<Readable> {
        let filesystem = sys::mounts::filesystem_of(dir)?;
        let watch = if self.counted_directories(uid) < self.limit {
            self.inotify.watch(&sys::fd_path(dir), ENTRIES)
        } else {
            Err(Errno::NOSPC)
        };
        Ok(Readable {
            id,
            watch,
            is_remote: !filesystem.is_local,
            sole_user: filesystem.mounter.or(dir.link_owner),
            other_owners: HashMap::new(),
        })
    }

    /// Whether a directory that is in the table with no watch could get one now.
    pub fn can_watch(&self, dir: &Dir, uid: u32) -> bool {
        if self.counted_directories(uid) > self.limit {
            return false;
        }
        let Ok(watch) = self.inotify.watch(&sys::fd_path(dir), ENTRIES) else { return false };
        // This was only a test, so the watch goes again, unless another path shares it.
        if !self.by_watch.contains_key(&watch) {
            self.inotify.unwatch(watch);
        }
        true
    }

    /// Also watches for writes to the directory's files, since a record can be rewritten in place.
    pub fn watch_writes(&self, dir: &Dir) {
        // The directory has a watch already, so this only adds to its events.
        let _ =
            self.inotify.watch(&sys::fd_path(dir), WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE);
    }

    pub fn insert(&mut self, path: Arc<Path>, uid: u32, status: Status) {
        let is_polled = match &status {
            Status::Readable(readable) => {
                self.by_id.insert((readable.id, path.clone()));
                if let Ok(watch) = readable.watch {
                    self.by_watch.entry(watch).or_default().push(path.clone());
                }
                readable.needs_polling()
            }
            Status::Blocked(_) => true,
            Status::RemoteSubtree => false,
        };
        if is_polled {
            self.polled.insert(path.clone());
            self.polled_version += 1;
        }
        self.usage.entry(uid).or_default().directories += 1;
        self.by_path.insert(path, Directory { uid, globs: Vec::new(), last_scan: 0, status });
    }

    /// Notes who owns the file `name` in `dir` now, where `None` means that there is no such file.
    /// Returns who may have owned a file of that name before.
    pub fn set_owner(&mut self, dir: &Path, name: &OsStr, owner: Option<u32>) -> Option<u32> {
        let directory = self.by_path.get_mut(dir)?;
        let Status::Readable(readable) = &mut directory.status else { return None };
        let key = digest(&[name.as_bytes()]);
        let earlier_owner = readable.other_owners.remove(&key);
        if let Some(earlier_owner) = earlier_owner {
            self.usage.entry(earlier_owner).or_default().files -= 1;
        }
        if let Some(owner) = owner
            && owner != directory.uid
        {
            // Past this limit, the user has more files than their sessions can have. The removal of
            // a file that is not noted here is found by the periodic check.
            let usage = self.usage.entry(owner).or_default();
            if usage.files < self.limit.saturating_mul(4) {
                usage.files += 1;
                readable.other_owners.insert(key, owner);
            }
        }
        Some(earlier_owner.unwrap_or(directory.uid))
    }

    /// Forgets who owns each file, because inotify has lost events and some files may be gone. The
    /// caller must then list every directory again.
    pub fn forget_owners(&mut self) {
        for directory in self.by_path.values_mut() {
            if let Status::Readable(readable) = &mut directory.status {
                readable.other_owners = HashMap::new();
            }
        }
        for usage in self.usage.values_mut() {
            usage.files = 0;
        }
    }

    /// Forgets `root` and every directory below it. Adds a change for each user who had something there.
    pub fn forget_under(&mut self, root: &Arc<Path>, changes: &mut Vec<(u32, Change)>) {
        let paths: Vec<_> = under(&self.by_path, root).map(|(path, _)| path.clone()).collect();
        let mut users = BTreeSet::new();
        for path in paths {
            let Some(Directory { uid, status, .. }) = self.by_path.remove(&path) else { continue };
            self.usage.entry(uid).or_default().directories -= 1;
            if self.polled.remove(&path) {
                self.polled_version += 1;
            }
            users.insert(uid);
            match status {
                Status::Readable(readable) => self.stop_watching(&path, readable, &mut users),
                Status::RemoteSubtree => changes.push((uid, Change::SubtreeRemoved(path))),
                Status::Blocked(_) => {}
            }
        }
        for uid in users {
            changes.push((uid, Change::Subtree(root.clone())));
        }
    }

    /// Takes a directory out of the indexes, and adds the owners of its files to `users`.
    fn stop_watching(&mut self, path: &Arc<Path>, readable: Readable, users: &mut BTreeSet<u32>) {
        self.by_id.remove(&(readable.id, path.clone()));
        if let Some(user) = readable.sole_user {
            users.insert(user);
        }
        for owner in readable.other_owners.into_values() {
            self.usage.entry(owner).or_default().files -= 1;
            users.insert(owner);
        }
        let Ok(watch) = readable.watch else { return };
        let paths = self.by_watch.entry(watch).or_default();
        paths.retain(|other| other != path);
        if paths.is_empty() {
            self.by_watch.remove(&watch);
            self.inotify.unwatch(watch);
        }
    }

    /// Forgets the directories that the scan with this number did not reach.
    pub fn forget_missed_by(&mut self, scan: u64, changes: &mut Vec<(u32, Change)>) {
        let missed = self.by_path.iter().filter(|(_, directory)| directory.last_scan != scan);
        let missed: Vec<_> = missed.map(|(path, _)| path.clone()).collect();
        for path in missed {
            self.forget_under(&path, changes);
        }
    }

    /// Frees the memory that users, files and directories which have gone left allocated.
    pub fn shrink(&mut self) {
        self.usage.retain(|_, usage| usage.directories + usage.files > 0);
        shrink_if_sparse(&mut self.usage);
        shrink_if_sparse(&mut self.by_watch);
        for directory in self.by_path.values_mut() {
            if let Status::Readable(readable) = &mut directory.status {
                shrink_if_sparse(&mut readable.other_owners);
            }
        }
    }
}

/// Returns the entries of `map` at or below `root`. They are found fast, since they sort together.
pub fn under<'a, V>(
    map: &'a BTreeMap<Arc<Path>, V>,
    root: &'a Arc<Path>,
) -> impl Iterator<Item = (&'a Arc<Path>, &'a V)> {
    map.range(root.clone()..).take_while(move |(path, _)| path.starts_with(root))
}
