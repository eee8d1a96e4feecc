//! Follows the directories on the way to a registry's files, by inotify.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{OsStr, OsString},
    mem::MaybeUninit,
    ops::RangeInclusive,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
    rc::Rc,
    sync::Arc,
};

use rustix::{
    fs::inotify::{self, ReadFlags, WatchFlags},
    io::{Errno, Result},
};

use super::hidden::{HiddenName, unlabelled};
use crate::{
    config::{
        Registry, Role, paths,
        pattern::{Component, leads_to},
    },
    sys::{
        self,
        dir::{Dir, DirId, Place, is_absent},
        identity,
    },
};

const ENTRIES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::MASK_ADD);
const CONTENTS: WatchFlags = WatchFlags::MODIFY.union(WatchFlags::CLOSE_WRITE);
const ACCOUNTS: &str = "/etc/passwd";

#[derive(Clone, Copy, PartialEq)]
pub enum Notice {
    Listed,
    Changed,
    Removed,
}

pub enum Change {
    /// A file that the registry covers may have appeared, changed or gone.
    File {
        path: Arc<Path>,
        role: Role,
        notice: Notice,
    },
    /// Something happened to these names, which may be sessions' endpoints.
    Places(RangeInclusive<Place>),
    /// A file that a removal hid was found by a listing, or was written to.
    Hidden {
        path: Arc<Path>,
        notice: Notice,
    },
    /// Everything under this path may be gone.
    Subtree(Arc<Path>),
    Overflow,
}

/// Keeps an endpoint's directory watched for as long as it is held.
pub type Tether = Rc<()>;

/// A directory that could not be listed or watched.
#[derive(Clone)]
pub struct Obstacle {
    pub uid: u32,
    pub error: Errno,
}

struct Trail {
    /// `None` leads to the list of accounts, where new homes show up.
    role: Option<Role>,
    pattern: usize,
    steps: Vec<Component>,
}

struct Node {
    id: DirId,
    watch: Option<i32>,
    /// Changes may come with no event: the watch failed, or the filesystem is shared.
    blind: bool,
    /// The trails that pass through here.
    trails: Vec<usize>,
    tether: Tether,
}

struct DirWatch {
    id: DirId,
    uid: u32,
    paths: Vec<Arc<Path>>,
}

pub struct Tree {
    registry: Arc<Registry>,
    watch_limit: usize,
    pub inotify: OwnedFd,
    trails: Vec<Trail>,
    nodes: BTreeMap<Arc<Path>, Node>,
    watches: HashMap<i32, DirWatch>,
    watches_by_user: HashMap<u32, usize>,
    pub obstacles: BTreeMap<Arc<Path>, Obstacle>,
    /// For each pattern, whether any directory that could hold its files exists.
    pub reached: Vec<bool>,
    changes: Vec<Change>,
}

impl Tree {
    pub fn new(registry: Arc<Registry>, watch_limit: usize) -> Result<Self> {
        Ok(Self {
            registry,
            watch_limit,
            inotify: inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC)?,
            trails: Vec::new(),
            nodes: BTreeMap::new(),
            watches: HashMap::new(),
            watches_by_user: HashMap::new(),
            obstacles: BTreeMap::new(),
            reached: Vec::new(),
            changes: Vec::new(),
        })
    }

    pub fn reconfigure(&mut self, registry: Arc<Registry>, watch_limit: usize) {
        (self.registry, self.watch_limit) = (registry, watch_limit);
    }

    pub fn role_of(&self, path: &Path) -> Option<Role> {
        let excluded = self.registry.exclude.contains(path.file_name()?);
        self.trails.iter().filter(|r| !excluded && leads_to(&r.steps, path)).find_map(|r| r.role)
    }

    /// Whether the registry's glob with this index matches `path`.
    pub fn pattern_matches(&self, index: usize, path: &Path) -> bool {
        self.trails.iter().any(|trail| trail.pattern == index && leads_to(&trail.steps, path))
    }

    /// The path by which the socket globs know this file, which a record may spell otherwise.
    pub fn socket_path(&self, path: &Path, place: Place) -> Option<Arc<Path>> {
        let name = path.file_name().filter(|_| !self.registry.sockets.is_empty())?;
        let aliases = self.nodes.iter().filter(|(_, node)| node.id.place(name) == place);
        let mut paths =
            std::iter::once(path.to_owned()).chain(aliases.map(|(dir, _)| dir.join(name)));
        paths.find(|path| self.role_of(path) == Some(Role::Socket)).map(Arc::from)
    }

    pub fn is_blind(&self) -> bool {
        !self.obstacles.is_empty() || self.nodes.values().any(|node| node.blind)
    }

    /// Expands every glob afresh. Files are listed in directories that are new or blind, or with
    /// `relist` in all.
    pub fn scan(&mut self, relist: bool) -> Vec<Change> {
        self.plan_trails();
        self.obstacles.clear();
        let mut known = HashMap::new();
        for (path, node) in &mut self.nodes {
            if !std::mem::take(&mut node.trails).is_empty() {
                known.insert(path.clone(), (node.id, !relist && !node.blind));
            }
        }
        for trail in 0..self.trails.len() {
            self.enter(Path::new("/").into(), trail, &known);
        }
        let unused = self.nodes.iter().filter(|(_, node)| node.trails.is_empty());
        let unused = unused.map(|(path, node)| (path.clone(), Rc::strong_count(&node.tether) > 1));
        for (path, tethered) in unused.collect::<Vec<_>>() {
            if known.contains_key(&path) {
                self.changes.push(Change::Subtree(path.clone()));
            }
            if !tethered {
                self.forget(&path);
            }
        }
        std::mem::take(&mut self.changes)
    }

    fn plan_trails(&mut self) {
        let in_homes = self.registry.patterns().any(|(_, pattern)| pattern.in_home());
        let homes = if in_homes { paths::homes() } else { Vec::new() };
        self.trails.clear();
        for (pattern, (role, glob)) in self.registry.patterns().enumerate() {
            let trails = glob.expand(&homes).into_iter();
            self.trails.extend(trails.map(|steps| Trail { role: Some(role), pattern, steps }));
        }
        self.reached = vec![false; self.registry.patterns().count()];
        if in_homes && identity::is_root() {
            let steps =
                Path::new(ACCOUNTS).iter().skip(1).map(|s| Component::Literal(s.to_owned()));
            self.trails.push(Trail { role: None, pattern: 0, steps: steps.collect() });
        }
    }

    /// Watches `path` before reading it, so that nothing falls between the two.
    fn enter(&mut self, path: Arc<Path>, trail: usize, known: &HashMap<Arc<Path>, (DirId, bool)>) {
        let depth = path.iter().count() - 1;
        let Trail { role, pattern, ref steps } = self.trails[trail];
        let (step, is_last) = (steps[depth].clone(), depth + 1 == steps.len());
        let listing = Dir::open(&path).and_then(|dir| {
            let wants_contents = is_last && role == Some(Role::Record);
            let node = self.watch(&path, &dir, if wants_contents { CONTENTS } else { ENTRIES })?;
            if !node.trails.contains(&trail) {
                node.trails.push(trail);
            }
            let id = node.id;
            match (known.get(&path), &step) {
                (Some(&(old, true)), _) if is_last && old == id => return Ok(Vec::new()),
                (Some(&(old, _)), _) if old != id => {
                    self.changes.push(Change::Subtree(path.clone()))
                }
                _ => {}
            }
            match &step {
                Component::Literal(name) if !is_last || role.is_none() => Ok(vec![name.clone()]),
                _ => dir.names(),
            }
        });
        let names = match listing {
            Ok(names) => names,
            Err(error) => return self.note_obstacle(path, error),
        };
        match role {
            _ if !is_last => {
                for name in names.iter().filter(|name| step.matches(name)) {
                    self.enter(path.join(name).into(), trail, known);
                }
            }
            Some(role) => {
                self.reached[pattern] = true;
                names.iter().for_each(|name| self.offer(&path, name, &step, role, Notice::Listed));
            }
            None => {}
        }
    }

    fn offer(&mut self, dir: &Path, name: &OsStr, step: &Component, role: Role, notice: Notice) {
        let covers = |name: &OsStr| step.matches(name) && !self.registry.exclude.contains(name);
        let name = unlabelled(name);
        if let Some(hidden) = HiddenName::parse(name) {
            if hidden.belongs_to(role, covers) {
                self.changes.push(Change::Hidden { path: dir.join(name).into(), notice });
            }
        } else if covers(name) {
            self.changes.push(Change::File { path: dir.join(name).into(), role, notice });
        }
    }

    fn note_obstacle(&mut self, path: Arc<Path>, error: Errno) {
        let owner = || rustix::fs::lstat(&*path).map_or(identity::own_uid(), |stat| stat.st_uid);
        if is_absent(error) {
            return;
        }
        let uid = owner();
        // A glob such as /tmp/ssh-* also matches other users' directories.
        if error != Errno::ACCESS || identity::is_root() || uid == identity::own_uid() {
            self.obstacles.insert(path, Obstacle { uid, error });
        }
    }

    /// Watches the directory of an endpoint, which no glob need cover.
    pub fn follow(&mut self, path: &Path, dir: &Dir, id: DirId) -> Result<Tether> {
        match self.nodes.get(path) {
            Some(node) if node.id == id => Ok(node.tether.clone()),
            _ => Ok(self.watch(&path.into(), dir, ENTRIES)?.tether.clone()),
        }
    }

    fn watch(&mut self, path: &Arc<Path>, dir: &Dir, extra: WatchFlags) -> Result<&mut Node> {
        let stat = dir.stat()?;
        let (id, uid) = (DirId::of(&stat), stat.st_uid);
        let remote = dir.is_remote()?;
        let had_watch = self.nodes.get(path).is_some_and(|n| n.id == id && n.watch.is_some());
        let count = self.watches_by_user.get(&uid).copied().unwrap_or(0);
        let added = match had_watch || uid == 0 || count < self.watch_limit {
            true => inotify::add_watch(&self.inotify, sys::fd_path(dir), ENTRIES | extra),
            false => Err(Errno::NOSPC),
        };
        if added == Err(Errno::NOSPC) {
            self.obstacles.insert(path.clone(), Obstacle { uid, error: Errno::NOSPC });
        }
        let watch = added.ok();
        let replaced =
            self.nodes.get(path).is_some_and(|node| (node.id, node.watch) != (id, watch));
        let old = if replaced { self.forget(path) } else { None };
        if let Some(descriptor) = watch {
            let entry = self.watches.entry(descriptor).or_insert_with(|| {
                *self.watches_by_user.entry(uid).or_default() += 1;
                DirWatch { id, uid, paths: Vec::new() }
            });
            if !entry.paths.contains(path) {
                entry.paths.push(path.clone());
            }
        }
        let (trails, tether) = old.map(|node| (node.trails, node.tether)).unwrap_or_default();
        let blind = watch.is_none() || remote;
        Ok(self.nodes.entry(path.clone()).or_insert(Node { id, watch, blind, trails, tether }))
    }

    fn forget(&mut self, path: &Path) -> Option<Node> {
        let node = self.nodes.remove(path)?;
        self.changes.push(Change::Places(node.id.places()));
        if let Some(descriptor) = node.watch
            && let Some(watch) = self.watches.get_mut(&descriptor)
        {
            watch.paths.retain(|other| **other != *path);
            if watch.paths.is_empty() {
                self.watches_by_user.entry(watch.uid).and_modify(|count| *count -= 1);
                self.watches.remove(&descriptor);
                // The kernel has already dropped the watch of a deleted directory.
                let _ = inotify::remove_watch(&self.inotify, descriptor);
            }
        }
        Some(node)
    }

    fn forget_subtree(&mut self, root: &Arc<Path>) {
        let paths: Vec<_> = under(&self.nodes, root).map(|(path, _)| path.clone()).collect();
        self.obstacles.retain(|path, _| !path.starts_with(root));
        if !paths.is_empty() {
            paths.iter().for_each(|path| drop(self.forget(path)));
            self.changes.push(Change::Subtree(root.clone()));
        }
    }

    /// Reads what the kernel has queued, up to `batches` buffers of it.
    pub fn read(&mut self, batches: usize) -> Vec<Change> {
        let mut events: Vec<(i32, ReadFlags, OsString)> = Vec::new();
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut done = 0;
        while done < batches
            && let Ok(event) = reader.next()
        {
            let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
            events.push((event.wd(), event.events(), name.to_owned()));
            done += usize::from(reader.is_buffer_empty());
        }
        for (descriptor, flags, name) in events {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.changes.push(Change::Overflow);
            }
            let Some(DirWatch { id, paths, .. }) = self.watches.get(&descriptor) else { continue };
            self.changes.push(Change::Places(id.place(&name)..=id.place(&name)));
            for dir in paths.clone() {
                if !name.is_empty() {
                    self.entry_changed(&dir, &name, flags);
                } else if flags.intersects(ReadFlags::IGNORED | ReadFlags::MOVE_SELF) {
                    // Reached through a link, it has no watched parent to tell us.
                    let trails = self.nodes.get(&dir).map(|n| n.trails.clone()).unwrap_or_default();
                    self.reenter(&dir, &trails);
                }
            }
        }
        std::mem::take(&mut self.changes)
    }

    fn entry_changed(&mut self, dir: &Arc<Path>, name: &OsStr, flags: ReadFlags) {
        let Some(node) = self.nodes.get(dir) else { return };
        let depth = dir.iter().count() - 1;
        let is_removal = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);
        let notice = if is_removal { Notice::Removed } else { Notice::Changed };
        let mut onward = Vec::new();
        for trail in node.trails.clone() {
            let Trail { role, ref steps, .. } = self.trails[trail];
            match role {
                _ if depth + 1 < steps.len() => {
                    onward.extend(steps[depth].matches(name).then_some(trail))
                }
                Some(role) => self.offer(dir, name, &steps[depth].clone(), role, notice),
                None if steps[depth].matches(name) => {
                    let earlier = std::mem::take(&mut self.changes);
                    let found = self.scan(false);
                    return self.changes = earlier.into_iter().chain(found).collect();
                }
                None => {}
            }
        }
        let child: Arc<Path> = dir.join(name).into();
        // New permissions matter only where the old ones kept us out.
        let is_followed =
            || self.nodes.contains_key(&child) && under(&self.obstacles, &child).next().is_none();
        let is_idle = flags.intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE)
            || (flags.contains(ReadFlags::ATTRIB) && is_followed());
        if !onward.is_empty() && !is_idle {
            self.reenter(&child, &onward);
        }
    }

    fn reenter(&mut self, path: &Arc<Path>, trails: &[usize]) {
        self.forget_subtree(path);
        trails.iter().for_each(|trail| self.enter(path.clone(), *trail, &HashMap::new()));
    }
}

/// The entries at or below `root`, which sort next to each other.
pub fn under<'a, V>(
    map: &'a BTreeMap<Arc<Path>, V>,
    root: &'a Arc<Path>,
) -> impl Iterator<Item = (&'a Arc<Path>, &'a V)> {
    map.range(root.clone()..).take_while(move |(path, _)| path.starts_with(root))
}
