//! Checks that a program can use the protocol's types, or the client, without building a server or
//! a command-line parser, and that the service has none of its clients' libraries.

use std::process::Command;

/// Returns the name of every crate that `package` is built from.
fn dependencies(package: &str) -> Vec<String> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--offline", "--edges", "normal", "--prefix", "none", "--package", package])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    tree.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

fn assert_does_not_need(package: &str, unwanted: &[&str]) {
    let names = dependencies(package);
    assert!(names.iter().any(|name| name == "serde"), "the tree was not read: {names:?}");
    for name in names {
        let is_unwanted = unwanted.iter().any(|prefix| name.starts_with(prefix));
        assert!(!is_unwanted, "{package} depends on {name}");
    }
}

#[test]
fn the_types_need_no_server_runtime_or_argument_parser() {
    assert_does_not_need("presenced-api", &["axum", "hyper", "tokio", "clap"]);
}

#[test]
fn the_client_needs_no_server_or_argument_parser() {
    assert_does_not_need("presenced-client", &["axum", "clap", "presenced-server"]);
}

#[test]
fn the_service_needs_neither_the_mcp_sdk_nor_the_terminal_library() {
    assert_does_not_need("presenced", &["rmcp", "ratatui", "crossterm"]);
}
