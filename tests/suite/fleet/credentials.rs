//! Tests logging in to etcd with a certificate or a password, and changing either without a restart.
//!
//! Each test builds a `Lab` (lab.rs): a real etcd, and hosts on a private network. A host runs a
//! monitor and the `presenced-fleet` daemon. `LONG` gives the length of its lease in etcd.

use std::fs;

use presenced_testkit::{fleet::FLEET_USER, wait_until};
use serde_json::json;

use super::lab::*;
use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(it_speaks_tls_with_a_client_certificate);
    suite.once(certificates_are_read_again_when_they_change);
    suite.once(a_version_1_certificate_is_named_as_the_cause);
    suite.once(it_logs_in_with_a_password_that_can_change);
}

const HTTPS: &str = "https://10.0.0.1:2379";
const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

fn openssl(lab: &Lab, words: &str) {
    Ran::of(lab.world.program(need_program("openssl")).args(words.split_whitespace())).says(0, &[]);
}

/// Makes `NAME.pem` and `NAME.key`. With no `authority`, the certificate is one.
fn issue(lab: &Lab, name: &str, authority: Option<&str>) {
    let signed = authority.map_or(String::new(), |ca| {
        format!(
            "-CA {ca}.pem -CAkey {ca}.key -addext basicConstraints=CA:false \
             -addext subjectAltName=IP:10.0.0.1"
        )
    });
    let files = format!("-keyout {name}.key -out {name}.pem");
    openssl(lab, &format!("req -x509 {NEW_KEY} -subj /CN={name} {files} {signed}"));
    std::os::unix::fs::chown(lab.world.path(format!("{name}.key")), Some(FLEET_USER), None)
        .unwrap();
}

/// Starts an etcd that wants a certificate from the authority `ca`, and issues one as `host`.
fn lab_with_tls(world: World) -> Lab {
    let mut lab = Lab::bare(world);
    issue(&lab, "ca", None);
    for name in ["etcd", "host"] {
        issue(&lab, name, Some("ca"));
    }
    let secure = [
        "--cert-file=etcd.pem",
        "--key-file=etcd.key",
        "--trusted-ca-file=ca.pem",
        "--client-cert-auth",
    ];
    lab.add_member(1, "https", &secure);
    lab
}

/// Starts a host that trusts this authority, and has this certificate.
fn launch_with(lab: &mut Lab, name: &str, authority: &str, identity: Option<&str>) -> Machine {
    let option = |flag: &str, file: String| format!("--{flag}={}", lab.world.path(file).display());
    let mut options = vec![option("cacert", format!("{authority}.pem"))];
    if let Some(identity) = identity {
        options.push(option("cert", format!("{identity}.pem")));
        options.push(option("key", format!("{identity}.key")));
    }
    let options: Vec<_> = options.iter().map(String::as_str).collect();
    let mut host = lab.unstarted(name, &[LONG, &["--etcd", HTTPS], &options].concat());
    host.launch();
    host
}

fn it_speaks_tls_with_a_client_certificate(world: World) {
    let mut lab = lab_with_tls(world);
    issue(&lab, "other", None);
    let a = launch_with(&mut lab, "a", "ca", Some("host"));
    a.await_joined();
    a.run(&["claim", "job", "--", "true"]).says(0, &[]);
    launch_with(&mut lab, "b", "ca", None).expect_logged("received fatal alert");
    launch_with(&mut lab, "c", "other", Some("host")).expect_logged("invalid peer certificate");
    assert_eq!(a.get("/v1/status")["hosts"].as_object().unwrap().len(), 1);
}

fn certificates_are_read_again_when_they_change(world: World) {
    let mut lab = lab_with_tls(world);
    let a = launch_with(&mut lab, "a", "ca", Some("host"));
    a.await_joined();
    let holder = a.actor();
    let token = a.claim("job", &holder).1["generation"].take();

    // The certificate is replaced before its key, and the two do not match in between.
    issue(&lab, "next", Some("ca"));
    let install = |file: &str| {
        let text = fs::read_to_string(lab.world.path(format!("next.{file}"))).unwrap();
        fs::write(lab.world.path(format!("host.{file}")), text.replace('\n', "\r\n")).unwrap();
    };
    install("pem");
    a.expect_logged("the credentials from before stay in use");
    a.get("/v1/sessions");
    install("key");
    a.expect_logged("etcd accepts the new ones");

    // Then the authority changes, on the host first.
    issue(&lab, "ca", None);
    issue(&lab, "host", Some("ca"));
    a.expect_logged("the new ones do not work");
    a.get("/v1/sessions");
    issue(&lab, "etcd", Some("ca"));
    lab.members[0].restart();
    wait_until("etcd to answer", || a.call("GET", "/v1/sessions", "").0 == 200);
    a.expect("fleet/job", json!({ "state": "alive", "generation": token }));
}

fn a_version_1_certificate_is_named_as_the_cause(world: World) {
    let mut lab = lab_with_tls(world);
    openssl(&lab, "req -new -key host.key -subj /CN=old -out old.csr");
    openssl(&lab, "x509 -req -in old.csr -CA ca.pem -CAkey ca.key -out old.pem");
    let text = Ran::of(lab.world.program("openssl").args(["x509", "-text", "-in", "old.pem"])).out;
    if !text.contains("Version: 1") {
        skip("openssl-3.0", "this openssl makes only version 3 certificates");
    }
    fs::hard_link(lab.world.path("host.key"), lab.world.path("old.key")).unwrap();
    let mut a = launch_with(&mut lab, "a", "ca", Some("old"));
    assert_eq!(a.daemon.as_mut().unwrap().exit_code(), Some(2));
    a.expect_logged("old.pem is an X.509 version 1 certificate");

    for file in ["pem", "key"] {
        fs::copy(lab.world.path(format!("old.{file}")), lab.world.path(format!("etcd.{file}")))
            .unwrap();
    }
    lab.members[0].restart();
    launch_with(&mut lab, "b", "ca", Some("host"))
        .expect_logged("etcd's own certificate is an X.509 version 1");
}

fn it_logs_in_with_a_password_that_can_change(world: World) {
    let mut lab = Lab::bare(world);
    // Its tokens expire long before the host next renews its lease.
    lab.add_member(1, "http", &["--auth-token-ttl=1", "--bcrypt-cost=4"]);
    wait_until("etcd", || lab.members[0].is_healthy());
    for words in [
        "user add root:admin",
        "user grant-role root root",
        "role add fleet",
        "role grant-permission fleet --prefix readwrite /presenced/",
        "user add fleet:first",
        "user grant-role fleet fleet",
    ] {
        lab.etcdctl(words);
    }
    let file = lab.world.path("password");
    fs::write(&file, "\u{feff}first\r\n").unwrap();
    let login = ["--ttl", "15s", "--user", "fleet", "--password-file", file.to_str().unwrap()];
    // The host has its password before etcd asks for one.
    let a = lab.host("a", &login);
    let holder = a.actor();
    let token = a.claim("job", &holder).1["generation"].take();
    lab.etcdctl("auth enable");
    let b = lab.host("b", &login);
    let mut anonymous = lab.unstarted("c", LONG);
    anonymous.launch();
    anonymous.expect_logged("give --user and --password-file");
    drop(anonymous);

    let logins = || lab.members[0].metric("grpc_server_started_total", "\"Authenticate\"");
    let before = logins();
    wait_until("the tokens to expire", || logins() >= before + 2);
    let as_root = format!("etcdctl --endpoints {} --user root:admin", lab.members[0].url());
    let change = format!("echo second | {as_root} user passwd fleet --interactive=false");
    Ran::of(lab.world.program("sh").args(["-c", &change])).says(0, &[]);
    a.expect_logged(
        "cannot log in to etcd at http://10.0.0.1:2379: etcdserver: authentication failed",
    );
    fs::write(&file, "second\n").unwrap();
    let _agent = a.announce("x");
    b.expect_state("x", "alive");
    a.expect("fleet/job", json!({ "state": "alive", "generation": token }));
    assert!(!a.fleet_log().contains("first") && !a.fleet_log().contains("second"));
}
