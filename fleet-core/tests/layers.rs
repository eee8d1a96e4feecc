//! Tests that no two files of the fleet import each other: each may import only those before it here.

use std::path::Path;

use presenced_testkit::layers::assert_layered;

#[track_caller]
fn check(dir: &str, root: &str, order: &str) {
    let order: Vec<_> = order.split_whitespace().collect();
    assert_layered(&Path::new(env!("CARGO_MANIFEST_DIR")).join(dir), root, &order);
}

#[test]
fn the_engines_modules_form_layers() {
    let order =
        "clock config pending problem health etcd monitor symptom_compat keys event replica messages connection
        monitor_link context revisions quorum snapshot mirror lease lost_hosts namesake membership
        backing guarantee publisher full_etcd member_status requests engine";
    check("src", "crate::", order);
    check("src/publisher", "super::", "host_keys writer reconcile claims");
}

#[test]
fn the_programs_modules_form_layers() {
    check(
        "../fleet/src",
        "crate::",
        "args identity revision_file fleet etcd monitor driver api run",
    );
    check("../fleet/src/etcd", "super::", "convert failure credentials");
    let order = "session refusals scope claims events hosts list look_up status metrics";
    check("../fleet/src/api", "super::", order);
}
