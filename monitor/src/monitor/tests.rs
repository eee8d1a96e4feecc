//! Tests of the monitor whose order of events cannot be forced from outside its process.

use std::fs;

use presenced_testkit::{
    mounts::{self, HungMount},
    wait_until,
};

use super::Monitor;
use crate::{
    config::{Config, ConfigArgs},
    driver::Services,
    sources::testing::say_skipped,
};

/// `sweep` takes its exit code from this, and may ask long after the stall if another registry is slow.
#[tokio::test]
async fn a_stall_in_the_first_scan_is_reported_even_after_it_has_ended() {
    let dir = tempfile::tempdir().unwrap();
    let point = dir.path().join("hung");
    let hung = match mounts::unshare().and_then(|()| HungMount::new(&point, 0)) {
        Ok(hung) => hung,
        Err(error) => {
            say_skipped(&format!("cannot mount a FUSE filesystem: {error}"));
            return;
        }
    };
    let file = dir.path().join("config.toml");
    let text = format!("[[registry]]\nname = 'reg'\nrecords = ['{}/*.json']", point.display());
    fs::write(&file, text).unwrap();
    let config = Config::load(&ConfigArgs { config: Some(file), ..ConfigArgs::default() }).unwrap();
    let dry_run = true;
    let services = Services::for_one_pass(config.settings.limits, dry_run);
    let monitor = Monitor::start(services, config).unwrap();
    let registry = monitor.registry("reg").unwrap();

    monitor.scanned(None).await;
    assert!(registry.is_stalled(None));
    drop(hung);
    wait_until("the registry to recover", || !registry.is_stalled(None));

    assert!(monitor.report_stalls());
    monitor.stop().await;
}
