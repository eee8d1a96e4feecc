//! Prepares the engine's queries: adds the facts about real files that each one needs, and passes it to
//! the thread that can answer it. Every answer comes back through the worker's inbox.
//!
//! The *engine* makes the decisions and does no I/O. A *query* is a question of its that is too
//! slow to answer on the spot, such as a search of /proc or a wait for the disk.

use std::os::fd::OwnedFd;

use presenced_api::text::BytePath;
use presenced_core::{Answer, FilePath, Query, QueryId, SearchRequest, Session, SessionKey, Usage};
use rustix::{io::Errno, time::ClockId};

use super::{
    Driver,
    background::{Asker, FilesInUse, LockQuery},
    tools::Tools,
};
use crate::{
    catch_up::Depth,
    pool::{Inbox, Message},
    registry::record::FileId,
    search::{SearchJob, companions::GlobJob, usage::UsageQuery},
    sys::{self, as_path, clock, dir::Dir, doubt, identity::as_user},
};

/// After this many searches in a first scan, one pass over every process costs less than several
/// passes over the newest ones.
const MANY_SEARCHES: usize = 64;

pub fn prepare(id: QueryId, query: Query, driver: &Driver, tools: &mut Tools) {
    let asker = Asker { uid: driver.uid, query: id };
    match query {
        Query::Search(key, request) => {
            let job = search_job(key, *request, driver, tools);
            tools.background.add_search(asker, key, job, driver.engine.is_in_first_scan());
        }
        Query::LocksOnRecord(key) => {
            let file = driver.reporter.details(key).record_id;
            tools.background.add_lock_query(asker, LockQuery::One(file));
        }
        Query::LocksOnHiddenFile(path) => {
            let file = driver.open_files.plain(&path).map(|file| file.id()).unwrap_or_default();
            tools.background.add_lock_query(asker, LockQuery::One(file));
        }
        Query::LockedRecords(keys) => {
            let all_records = driver.reporter.all_records();
            tools.background.add_lock_query(asker, LockQuery::Many { keys, all_records });
        }
        Query::Usage(paths) => match usage_queries(&paths, driver.uid) {
            Ok(files) => {
                let assume_local = tools.registry().assume_local;
                tools.background.add_usage_query(asker, FilesInUse { files, assume_local });
            }
            Err(error) => answer(&tools.inbox, asker, Answer::Usage(Usage::Unknown(doubt(error)))),
        },
        Query::CompanionGlobs(query) => {
            let job = GlobJob { query, registry: tools.registry().clone(), uid: driver.uid };
            tools.background.add_glob_query(asker, job);
        }
        Query::RecordsDelivered => {
            let threads = tools.threads.clone();
            let inbox = tools.inbox.clone();
            tools.services.runtime.spawn(async move {
                // Root's records can name any user's socket, so root's engine must have read them too.
                let has_caught_up = threads.catch_up(Some(0), Depth::Queue).await.is_ok();
                answer(&inbox, asker, Answer::RecordsDelivered(has_caught_up));
            });
        }
        Query::Stored => {
            let inbox = tools.inbox.clone();
            let event_store = &tools.services.event_store;
            event_store
                .when_written(move |is_stored| answer(&inbox, asker, Answer::Stored(is_stored)));
        }
    }
}

fn answer(inbox: &Inbox, asker: Asker, answer: Answer) {
    inbox.post(Message::Answers(vec![asker.answered(answer)]));
}

fn search_job(
    key: SessionKey,
    request: SearchRequest,
    driver: &Driver,
    tools: &Tools,
) -> SearchJob {
    let session = driver.engine.session(key).expect("a session asks while it is in the table");
    let endpoint = session.info().endpoint.as_ref().unwrap_or(session.path());
    let socket = driver.open_files.socket(endpoint);
    let socket_dir = match socket {
        Some((dir, _)) if request.overlay => {
            std::fs::read_link(sys::fd_path(dir)).map_err(sys::errno)
        }
        _ => Err(Errno::NOENT),
    };
    let open_record = driver.open_files.plain(session.path());
    let record = match open_record {
        Some(record) if tools.registry().containers => {
            let name = as_path(session.path()).file_name().unwrap_or_default();
            let dir = std::fs::read_link(sys::fd_path(&record.dir)).map_err(sys::errno);
            dir.map(|dir| dir.join(name))
        }
        _ => Err(Errno::NOENT),
    };
    // `SearchJob::written` is when the record was last written, in nanoseconds since boot.
    let written = open_record.map_or(0, |record| {
        i128::from(record.stat.st_mtime) * 1_000_000_000 + i128::from(record.stat.st_mtime_nsec)
    });
    let booted =
        clock(ClockId::Realtime).as_nanos() as i128 - clock(ClockId::Boottime).as_nanos() as i128;
    let has_many = tools.background.search_count() >= MANY_SEARCHES;
    SearchJob {
        request,
        registry: tools.registry().clone(),
        uid: driver.reporter.details(key).profile().proxy_for.unwrap_or(driver.uid),
        written: written - booted,
        record,
        owner_lock: owner_lock_of(session, tools),
        endpoint: BytePath(endpoint.clone()),
        socket_file: socket.map_or((0, 0), |(_, file)| (file.stat.st_dev, file.stat.st_ino)),
        socket_dir,
        expected_pid: session.owner().map(|owner| owner.pid).or(session.info().pid),
        named: session.names_owner(),
        is_one_of_many: has_many && driver.engine.is_in_first_scan(),
    }
}

fn owner_lock_of(session: &Session, tools: &Tools) -> Option<FileId> {
    let path = tools.registry().owner_lock_at(as_path(session.path()))?;
    let stat = as_user(session.uid(), || Dir::stat_at(&path)).ok()?;
    Some(FileId { device: stat.st_dev, inode: stat.st_ino })
}

/// The files are not kept open during the search. The engine uses the answer only if it then finds the
/// same versions of them, which a file that has been replaced cannot have.
fn usage_queries(paths: &[FilePath], uid: u32) -> Result<Vec<UsageQuery>, Errno> {
    let mut queries = Vec::new();
    for path in paths {
        let pin: OwnedFd = as_user(uid, || {
            let (dir, name) = Dir::containing(as_path(path))?;
            Ok(dir.pin(name)?.0)
        })?;
        queries.push(UsageQuery::of(&pin)?);
    }
    Ok(queries)
}
