//! Each interleaving of a removal and a successor, played step by step on real files.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
};

use super::*;
use crate::sys::identity::own_uid;

struct Scene {
    root: tempfile::TempDir,
    permit: Permit,
}

impl Scene {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), permit: Permit { uid: own_uid() } }
    }

    fn judged_record(&self, name: &str) -> (PathBuf, RecordFile) {
        let path = self.root.path().join(name);
        fs::write(&path, "dead").unwrap();
        let file = RecordFile::open(&path).unwrap();
        (path, file)
    }

    fn judged_socket(&self) -> (PathBuf, Dir, SocketFile) {
        let path = self.root.path().join("a.sock");
        drop(UnixListener::bind(&path).unwrap());
        let dir = Dir::open(self.root.path()).unwrap();
        let file = socket::probe(&dir, "a.sock".as_ref(), None).unwrap();
        fs::remove_file(&path).unwrap();
        (path, dir, file)
    }

    fn held(&self, path: &Path, file: &RecordFile) -> Held {
        match self.permit.retract(path, file, FileKind::Record) {
            Outcome::Done(held) => held,
            other => panic!("not retracted: {other:?}"),
        }
    }

    fn entries(&self) -> usize {
        fs::read_dir(self.root.path()).unwrap().count()
    }
}

#[test]
fn a_socket_rebound_after_the_verdict_stays() {
    let scene = Scene::new();
    let (path, dir, file) = scene.judged_socket();
    let _successor = UnixListener::bind(&path).unwrap();
    assert_eq!(scene.permit.unlink_socket(&dir, &path, &file), Outcome::Successor);
    // Once more, as if it had rebound just after the first check.
    assert_eq!(scene.permit.unlink_socket_unchecked(&dir, &path, &file), Ok(Outcome::Successor));
    UnixStream::connect(&path).unwrap();
    assert_eq!(scene.entries(), 1);
}

#[test]
fn a_successors_dead_socket_is_not_put_back() {
    let scene = Scene::new();
    let (path, dir, file) = scene.judged_socket();
    drop(UnixListener::bind(&path).unwrap());
    assert_eq!(scene.permit.unlink_socket_unchecked(&dir, &path, &file), Ok(Outcome::Done(())));
    assert_eq!(scene.entries(), 0);
}

#[test]
fn a_record_republished_after_the_verdict_stays() {
    let scene = Scene::new();
    let (path, file) = scene.judged_record("a.json");
    fs::write(path.with_extension("new"), "live").unwrap();
    fs::rename(path.with_extension("new"), &path).unwrap();
    assert_eq!(scene.permit.retract(&path, &file, FileKind::Record), Outcome::Successor);
    assert_eq!(
        scene.permit.retract_unchecked(&path, &file, FileKind::Record),
        Ok(Outcome::Successor)
    );
    assert_eq!(fs::read_to_string(&path).unwrap(), "live");
    assert_eq!(scene.entries(), 1);
}

#[test]
fn a_record_rewritten_in_place_during_the_hold_is_put_back() {
    let scene = Scene::new();
    let (path, file) = scene.judged_record("a.json");
    let mut writer = File::options().write(true).open(&path).unwrap();
    let held = scene.held(&path, &file);
    assert!(!path.exists());
    writer.write_all(b"live").unwrap();
    assert_eq!(held.finish(), Outcome::Successor);
    assert_eq!(fs::read_to_string(&path).unwrap(), "live");
}

#[test]
fn putting_back_never_overwrites() {
    let scene = Scene::new();
    let (path, file) = scene.judged_record("a.json");
    let held = scene.held(&path, &file);
    fs::write(&held.hidden, "second").unwrap();
    fs::write(&path, "third").unwrap();
    assert_eq!(held.finish(), Outcome::Detached(held.hidden.clone()));
    assert_eq!(fs::read_to_string(&path).unwrap(), "third");
    assert_eq!(fs::read_to_string(&held.hidden).unwrap(), "second");
}

#[test]
fn a_name_of_any_length_can_be_removed() {
    let scene = Scene::new();
    for length in [1, 213, 214, 250] {
        let (path, file) = scene.judged_record(&format!("{}.json", "n".repeat(length)));
        assert_eq!(scene.held(&path, &file).finish(), Outcome::Done(()));
        assert_eq!(scene.entries(), 0);
    }
}
