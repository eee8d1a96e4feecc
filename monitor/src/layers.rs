//! A test that the monitor's modules form layers: each may import only those before it in `ORDER`.

use std::path::Path;

use presenced_testkit::layers::assert_layered;

const ORDER: [&str; 18] = [
    "sys",
    "config",
    "registry",
    "evidence",
    "search",
    "sources",
    "reaper",
    "events",
    "hang_checks",
    "pool",
    "dir_watcher",
    "process_finder",
    "catch_up",
    "trees",
    "driver",
    "monitor",
    "api",
    "cli",
];

#[test]
fn each_module_imports_only_those_before_it() {
    assert_layered(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "crate::", &ORDER);
}
