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

use super::{
    Role,
    pattern::{Step, leads_to},
};
use crate::{
    config::{Registry, paths},
    reaper::HiddenName,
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
pub enum Seen {
    Listed,
    Changed,
    Removed,
}

pub enum Change {
    /// A file that the registry covers may have appeared, changed or gone.
    File {
        path: Arc<Path>,
        role: Role,
        seen: Seen,
    },
    /// Something happened to these names, which may be sessions' endpoints.
    Places(RangeInclusive<Place>),
    /// A file that a removal hid was found by a listing, or was written to.
    Hidden {
        path: Arc<Path>,
        seen: Seen,
    },
    /// Everything under this path may be gone.
    Subtree(Arc<Path>),
    Overflow,
}

/// Keeps an endpoint's directory watched for as long as it is held.
pub type Lease = Rc<()>;

/// A directory that could not be listed or watched.
#[derive(Clone)]
pub struct Trouble {
    pub uid: u32,
    pub error: Errno,
}

struct Route {
    /// `None` leads to the list of accounts, where new homes show up.
    role: Option<Role>,
    pattern: usize,
    steps: Vec<Step>,
}

struct Node {
    id: DirId,
    watch: Option<i32>,
    /// Changes may come with no event: the watch failed, or the filesystem is shared.
    blind: bool,
    /// The routes that pass through here.
    routes: Vec<usize>,
    lease: Lease,
}

struct Watch {
    id: DirId,
    uid: u32,
    paths: Vec<Arc<Path>>,
}

pub struct Tree {
    registry: Arc<Registry>,
    watch_limit: usize,
    pub inotify: OwnedFd,
    routes: Vec<Route>,
    nodes: BTreeMap<Arc<Path>, Node>,
    watches: HashMap<i32, Watch>,
    watches_by_user: HashMap<u32, usize>,
    pub troubles: BTreeMap<Arc<Path>, Trouble>,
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
            routes: Vec::new(),
            nodes: BTreeMap::new(),
            watches: HashMap::new(),
            watches_by_user: HashMap::new(),
            troubles: BTreeMap::new(),
            reached: Vec::new(),
            changes: Vec::new(),
        })
    }

    pub fn reconfigure(&mut self, registry: Arc<Registry>, watch_limit: usize) {
        (self.registry, self.watch_limit) = (registry, watch_limit);
    }

    pub fn role_of(&self, path: &Path) -> Option<Role> {
        let excluded = self.registry.exclude.contains(path.file_name()?);
        self.routes.iter().filter(|r| !excluded && leads_to(&r.steps, path)).find_map(|r| r.role)
    }

    /// Whether the registry's glob with this index matches `path`.
    pub fn pattern_matches(&self, index: usize, path: &Path) -> bool {
        self.routes.iter().any(|route| route.pattern == index && leads_to(&route.steps, path))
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
        !self.troubles.is_empty() || self.nodes.values().any(|node| node.blind)
    }

    /// Expands every glob afresh. Files are listed in directories that are new or blind, or with
    /// `relist` in all.
    pub fn scan(&mut self, relist: bool) -> Vec<Change> {
        self.plan_routes();
        self.troubles.clear();
        let mut known = HashMap::new();
        for (path, node) in &mut self.nodes {
            if !std::mem::take(&mut node.routes).is_empty() {
                known.insert(path.clone(), (node.id, !relist && !node.blind));
            }
        }
        for route in 0..self.routes.len() {
            self.enter(Path::new("/").into(), route, &known);
        }
        let unused = self.nodes.iter().filter(|(_, node)| node.routes.is_empty());
        let unused = unused.map(|(path, node)| (path.clone(), Rc::strong_count(&node.lease) > 1));
        for (path, leased) in unused.collect::<Vec<_>>() {
            if known.contains_key(&path) {
                self.changes.push(Change::Subtree(path.clone()));
            }
            if !leased {
                self.forget(&path);
            }
        }
        std::mem::take(&mut self.changes)
    }

    fn plan_routes(&mut self) {
        let in_homes = self.registry.patterns().any(|(_, pattern)| pattern.in_home());
        let homes = if in_homes { paths::homes() } else { Vec::new() };
        self.routes.clear();
        for (pattern, (role, glob)) in self.registry.patterns().enumerate() {
            let routes = glob.expand(&homes).into_iter();
            self.routes.extend(routes.map(|steps| Route { role: Some(role), pattern, steps }));
        }
        self.reached = vec![false; self.registry.patterns().count()];
        if in_homes && identity::is_root() {
            let steps = Path::new(ACCOUNTS).iter().skip(1).map(|s| Step::Literal(s.to_owned()));
            self.routes.push(Route { role: None, pattern: 0, steps: steps.collect() });
        }
    }

    /// Watches `path` before reading it, so that nothing falls between the two.
    fn enter(&mut self, path: Arc<Path>, route: usize, known: &HashMap<Arc<Path>, (DirId, bool)>) {
        let depth = path.iter().count() - 1;
        let Route { role, pattern, ref steps } = self.routes[route];
        let (step, is_last) = (steps[depth].clone(), depth + 1 == steps.len());
        let listing = Dir::open(&path).and_then(|dir| {
            let wants_contents = is_last && role == Some(Role::Record);
            let node = self.watch(&path, &dir, if wants_contents { CONTENTS } else { ENTRIES })?;
            if !node.routes.contains(&route) {
                node.routes.push(route);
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
                Step::Literal(name) if !is_last || role.is_none() => Ok(vec![name.clone()]),
                _ => dir.names(),
            }
        });
        let names = match listing {
            Ok(names) => names,
            Err(error) => return self.trouble(path, error),
        };
        match role {
            _ if !is_last => {
                for name in names.iter().filter(|name| step.matches(name)) {
                    self.enter(path.join(name).into(), route, known);
                }
            }
            Some(role) => {
                self.reached[pattern] = true;
                names.iter().for_each(|name| self.offer(&path, name, &step, role, Seen::Listed));
            }
            None => {}
        }
    }

    fn offer(&mut self, dir: &Path, name: &OsStr, step: &Step, role: Role, seen: Seen) {
        let covers = |name: &OsStr| step.matches(name) && !self.registry.exclude.contains(name);
        if let Some(hidden) = HiddenName::parse(name) {
            if hidden.belongs_to(role, covers) {
                self.changes.push(Change::Hidden { path: dir.join(name).into(), seen });
            }
        } else if covers(name) {
            self.changes.push(Change::File { path: dir.join(name).into(), role, seen });
        }
    }

    fn trouble(&mut self, path: Arc<Path>, error: Errno) {
        let owner = || rustix::fs::lstat(&*path).map_or(identity::own_uid(), |stat| stat.st_uid);
        if is_absent(error) {
            return;
        }
        let uid = owner();
        // A glob such as /tmp/ssh-* also matches other users' directories.
        if error != Errno::ACCESS || identity::is_root() || uid == identity::own_uid() {
            self.troubles.insert(path, Trouble { uid, error });
        }
    }

    /// Watches the directory of an endpoint, which no glob need cover.
    pub fn follow(&mut self, path: &Path, dir: &Dir, id: DirId) -> Result<Lease> {
        match self.nodes.get(path) {
            Some(node) if node.id == id => Ok(node.lease.clone()),
            _ => Ok(self.watch(&path.into(), dir, ENTRIES)?.lease.clone()),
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
            self.troubles.insert(path.clone(), Trouble { uid, error: Errno::NOSPC });
        }
        let watch = added.ok();
        let replaced =
            self.nodes.get(path).is_some_and(|node| (node.id, node.watch) != (id, watch));
        let old = if replaced { self.forget(path) } else { None };
        if let Some(descriptor) = watch {
            let entry = self.watches.entry(descriptor).or_insert_with(|| {
                *self.watches_by_user.entry(uid).or_default() += 1;
                Watch { id, uid, paths: Vec::new() }
            });
            if !entry.paths.contains(path) {
                entry.paths.push(path.clone());
            }
        }
        let (routes, lease) = old.map(|node| (node.routes, node.lease)).unwrap_or_default();
        let blind = watch.is_none() || remote;
        Ok(self.nodes.entry(path.clone()).or_insert(Node { id, watch, blind, routes, lease }))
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
        self.troubles.retain(|path, _| !path.starts_with(root));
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
            let Some(Watch { id, paths, .. }) = self.watches.get(&descriptor) else { continue };
            self.changes.push(Change::Places(id.place(&name)..=id.place(&name)));
            for dir in paths.clone() {
                if !name.is_empty() {
                    self.entry_changed(&dir, &name, flags);
                } else if flags.intersects(ReadFlags::IGNORED | ReadFlags::MOVE_SELF) {
                    // Reached through a link, it has no watched parent to tell us.
                    let routes = self.nodes.get(&dir).map(|n| n.routes.clone()).unwrap_or_default();
                    self.reenter(&dir, &routes);
                }
            }
        }
        std::mem::take(&mut self.changes)
    }

    fn entry_changed(&mut self, dir: &Arc<Path>, name: &OsStr, flags: ReadFlags) {
        let Some(node) = self.nodes.get(dir) else { return };
        let depth = dir.iter().count() - 1;
        let is_removal = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);
        let seen = if is_removal { Seen::Removed } else { Seen::Changed };
        let mut onward = Vec::new();
        for route in node.routes.clone() {
            let Route { role, ref steps, .. } = self.routes[route];
            match role {
                _ if depth + 1 < steps.len() => {
                    onward.extend(steps[depth].matches(name).then_some(route))
                }
                Some(role) => self.offer(dir, name, &steps[depth].clone(), role, seen),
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
            || self.nodes.contains_key(&child) && under(&self.troubles, &child).next().is_none();
        let is_idle = flags.intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE)
            || (flags.contains(ReadFlags::ATTRIB) && is_followed());
        if !onward.is_empty() && !is_idle {
            self.reenter(&child, &onward);
        }
    }

    fn reenter(&mut self, path: &Arc<Path>, routes: &[usize]) {
        self.forget_subtree(path);
        routes.iter().for_each(|route| self.enter(path.clone(), *route, &HashMap::new()));
    }
}

/// The entries at or below `root`, which sort next to each other.
pub fn under<'a, V>(
    map: &'a BTreeMap<Arc<Path>, V>,
    root: &'a Arc<Path>,
) -> impl Iterator<Item = (&'a Arc<Path>, &'a V)> {
    map.range(root.clone()..).take_while(move |(path, _)| path.starts_with(root))
}
