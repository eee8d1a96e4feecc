//! Tests the queue for a claim, and slots. Waiters are served in order of arrival, also across a restart
//! of the monitor, and a client of an earlier release gets its turn among them.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real `presenced`.
//! An actor is a child process that binds, writes, forks or exits on command.

use std::{fs, io::Write, os::unix::net::UnixStream, process::Stdio};

use presenced_testkit::{
    Monitor,
    actor::Process,
    as_user,
    http::{self, Response},
    wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::{Suite, world::*};

const JOB: &str = "/v1/sessions/local/job";

pub fn register(suite: &mut Suite) {
    suite.each_source(EXIT, waiters_run_in_order_of_arrival);
    suite.once(a_waiter_that_is_killed_or_gives_up_leaves_the_queue);
    suite.each_source(EXIT, a_wait_for_another_process_ends_with_that_process);
    suite.once(the_order_survives_a_crash_and_a_clean_stop);
    suite.once(a_waiter_that_does_not_come_back_after_a_restart_loses_its_place);
    suite.once(a_client_that_stands_by_neither_jumps_the_queue_nor_starves);
    suite.once(a_script_that_stands_by_with_curl_gets_its_turn);
    suite.once(waiters_have_their_own_limit_and_keep_no_other_command_out);
    suite.once(a_connection_that_has_waited_serves_nothing_else);
    suite.once(a_monitor_with_no_descriptors_to_spare_still_has_a_queue);
    suite.once(a_waiter_keeps_its_own_name_and_its_claim_gets_the_commands);
    suite.once(each_slot_has_one_holder_and_its_own_token);
    suite.once(two_tickets_of_one_process_are_two_claimants);
    suite.once(a_hook_takes_and_releases_a_claim_for_its_agent);
    suite.once(claims_shows_holders_and_waiters_as_text);
    suite.once(each_user_has_a_queue_of_their_own);
    suite.once(bad_requests_for_claims_name_their_fault);
}

/// Returns the pids of the holders or the waiters of all claims.
pub fn pids_of(monitor: &Monitor, list: &str) -> Vec<u32> {
    let claims = monitor.get("/v1/claims")["claims"].take();
    let members = claims.as_array().unwrap().iter().flat_map(|it| it[list].as_array().unwrap());
    members.map(|member| member["pid"].as_u64().unwrap() as u32).collect()
}

/// Starts `presenced claim --wait`, and returns once it waits or runs. Its command adds `name` to the file
/// `ran`, and goes on until it is killed.
pub fn contend(world: &World, monitor: &Monitor, name: &str, arguments: &[&str]) -> Process {
    let script = format!("echo {name}$PRESENCED_SLOT >> ran; : > started.$$; read -r _");
    let mut command = world.presenced();
    command.args(["claim", "--wait"]).args(arguments).args(["--", "sh", "-c", &script]);
    let process = Process::spawn(command.stdin(Stdio::piped()).stderr(Stdio::null()));
    let started = world.path(format!("started.{}", process.pid));
    let waits = || pids_of(monitor, "waiters").contains(&process.pid);
    wait_until("the contender", || started.exists() || waits());
    process
}

/// Waits until this many commands have run, and asserts which.
#[track_caller]
pub fn expect_ran(world: &World, names: &[&str]) {
    let ran = wait_for("the commands", || {
        let text = fs::read_to_string(world.path("ran")).ok()?;
        Some(text).filter(|text| text.lines().count() >= names.len())
    });
    assert_eq!(Vec::from_iter(ran.lines()), names);
}

fn wait_for_claim(world: &World, body: &Value) -> UnixStream {
    http::send(&world.api(), "PUT", &format!("{JOB}?wait=true"), &body.to_string()).unwrap()
}

fn reply_on(stream: UnixStream) -> (u16, Value) {
    Response::read(stream).unwrap().json()
}

fn waiters_run_in_order_of_arrival(world: World) {
    let monitor = world.start("");
    let names = ["0", "1", "2", "3", "4", "5", "6"];
    let contenders = names.map(|name| contend(&world, &monitor, name, &["job"]));
    for (index, contender) in contenders.iter().enumerate() {
        expect_ran(&world, &names[..=index]);
        contender.kill();
    }
}

fn a_waiter_that_is_killed_or_gives_up_leaves_the_queue(world: World) {
    let monitor = world.start("");
    let [holder, killed] =
        ["holder", "killed"].map(|name| contend(&world, &monitor, name, &["job"]));
    let hangs_up = wait_for_claim(&world, &json!({}));
    wait_until("the second waiter", || pids_of(&monitor, "waiters").len() == 2);
    let last = contend(&world, &monitor, "last", &["job"]);

    let (status, refusal) = monitor.call("PUT", &format!("{JOB}?wait=true&timeout=10ms"), "");
    assert_eq!(status, 409);
    assert_fits(&refusal, json!({ "error": "held", "holder": { "pid": holder.pid } }));
    let timed_out = world.cli(&["claim", "job", "--wait", "--timeout", "10ms", "--", "true"]);
    timed_out.says(3, &["timed out", &format!("held by pid {}", holder.pid), "`sh`"]);
    killed.kill();
    drop(hangs_up);
    wait_until("the others to leave", || pids_of(&monitor, "waiters") == [last.pid]);
    expect_ran(&world, &["holder"]);
    holder.kill();
    expect_ran(&world, &["holder", "last"]);
}

fn a_wait_for_another_process_ends_with_that_process(world: World) {
    let monitor = world.start("");
    let _holder = contend(&world, &monitor, "holder", &["job"]);
    let agent = world.actor();
    let request = wait_for_claim(&world, &json!({ "pid": agent.pid }));
    wait_until("the waiter", || pids_of(&monitor, "waiters") == [agent.pid]);
    agent.kill();
    assert_eq!(reply_on(request).1["error"], "no-such-process");
    assert!(pids_of(&monitor, "waiters").is_empty());
}

fn the_order_survives_a_crash_and_a_clean_stop(world: World) {
    let monitor = world.start("");
    let names = ["0", "1", "2", "3", "4"];
    let contenders = names.map(|name| contend(&world, &monitor, name, &["job"]));
    expect_ran(&world, &names[..1]);
    let before = monitor.get("/v1/claims")["claims"][0]["waiters"].take();
    drop(monitor);
    let monitor = world.start("");
    assert_eq!(monitor.get("/v1/claims")["claims"][0]["waiters"], before);

    // The claim is free when the monitor comes back, and the first waiter is the last to notice.
    contenders[1].freeze();
    monitor.stop();
    contenders[0].kill();
    let _monitor = world.start("");
    world.expect(json!({ "type": "dead", "pid": contenders[0].pid }));
    contenders[1].thaw();
    for (index, contender) in contenders.iter().enumerate().skip(1) {
        expect_ran(&world, &names[..=index]);
        contender.kill();
    }
}

fn a_waiter_that_does_not_come_back_after_a_restart_loses_its_place(world: World) {
    let monitor = world.start("");
    let [holder, stopped, _next] =
        ["holder", "stopped", "next"].map(|name| contend(&world, &monitor, name, &["job"]));
    expect_ran(&world, &["holder"]);
    stopped.freeze();
    drop(monitor);
    holder.kill();
    let _monitor = world.start("");
    expect_ran(&world, &["holder", "next"]);
}

/// This process is the client, and makes the requests that an earlier release's `claim --wait` makes.
fn a_client_that_stands_by_neither_jumps_the_queue_nor_starves(world: World) {
    let monitor = world.start("");
    let earlier = ["0", "1"].map(|name| contend(&world, &monitor, name, &["job"]));
    let mut later = Vec::new();
    for holder in &earlier {
        let (status, refusal) = monitor.call("PUT", JOB, "");
        assert_eq!((status, &refusal["holder"]["pid"]), (409, &json!(holder.pid)));
        let route = format!("{JOB}?wait=ended&generation={}", refusal["holder"]["generation"]);
        let ending = http::send(&world.api(), "GET", &route, "").unwrap();
        wait_until("its place", || pids_of(&monitor, "waiters").contains(&std::process::id()));
        later.push(contend(&world, &monitor, "later", &["job"]));
        holder.kill();
        assert_eq!(reply_on(ending).1["state"], "dead");
    }
    assert_eq!(monitor.call("PUT", JOB, "").0, 201);
    assert_eq!(pids_of(&monitor, "waiters"), [later[0].pid, later[1].pid]);
}

fn a_script_that_stands_by_with_curl_gets_its_turn(world: World) {
    let monitor = world.start("");
    let holder = contend(&world, &monitor, "holder", &["job"]);
    expect_ran(&world, &["holder"]);
    let script = r#"
        call() { "$0" -fs -o /dev/null --unix-socket run/api "$@"; }
        until call -X PUT -d "{\"pid\": $$}" "$1"; do call "$1?wait=ended"; done
        echo script >> ran"#;
    let mut command = world.program("sh");
    command.args(["-c", script]).arg(need_program("curl")).arg(format!("http://localhost{JOB}"));
    let script = Process::spawn(&mut command);
    wait_until("its place", || pids_of(&monitor, "waiters") == [script.pid]);
    let _later = contend(&world, &monitor, "later", &["job"]);
    holder.kill();
    expect_ran(&world, &["holder", "script", "later"]);
}

fn waiters_have_their_own_limit_and_keep_no_other_command_out(world: World) {
    let monitor = world.start("limits = { connections_per_user = 8, waiters_per_user = 1100 }");
    let holder = contend(&world, &monitor, "holder", &["job"]);
    // This is more than a worker has room for among its ordinary requests.
    let mut waiters = Vec::new();
    for ticket in 0..1100 {
        waiters.push(wait_for_claim(&world, &json!({ "ticket": ticket.to_string() })));
        // A look-up is served after the request before it, so that no more than two are new at a time.
        monitor.get(JOB);
    }
    wait_until("all the waiters", || pids_of(&monitor, "waiters").len() == waiters.len());
    world.cli(&["claim", "job", "--wait", "--", "true"]).says(3, &["limits.waiters_per_user"]);
    assert_eq!(pids_of(&monitor, "waiters").len(), waiters.len());
    world.cli(&["claim", "other", "--wait", "--", "true"]).says(0, &[]);
    world.cli(&["status"]).says(0, &["local"]);
    holder.kill();
    assert_eq!(reply_on(waiters.remove(0)).0, 201);
}

/// Otherwise a user could get any number of connections past the limit, by having each wait first.
fn a_connection_that_has_waited_serves_nothing_else(world: World) {
    let _monitor = world.start("");
    let mut stream = UnixStream::connect(world.api()).unwrap();
    write!(stream, "PUT {JOB}?wait=true HTTP/1.1\r\n\r\nGET /v1/progress HTTP/1.1\r\n\r\n")
        .unwrap();
    let replies = Response::read(stream).unwrap().text();
    assert!(replies.contains("generation") && !replies.contains("ready"), "{replies}");
}

fn a_monitor_with_no_descriptors_to_spare_still_has_a_queue(world: World) {
    let mut limited = world.program("sh");
    limited.args(["-c", r#"ulimit -n 128; exec "$0" "$@""#]).arg(world.presenced().get_program());
    world.write_config("");
    let monitor = Monitor::launch(&world, limited, &["--sources", "pidfd"]).ready();
    let holders = [(); 70].map(|()| world.actor());
    for holder in &holders {
        let route = format!("/v1/sessions/local/{}", holder.pid);
        assert_eq!(monitor.call("PUT", &route, &json!({ "pid": holder.pid }).to_string()).0, 201);
    }
    let _waiter = contend(&world, &monitor, "waiter", &[&holders[0].pid.to_string()]);
    holders[0].kill();
    expect_ran(&world, &["waiter"]);
}

fn a_waiter_keeps_its_own_name_and_its_claim_gets_the_commands(world: World) {
    let monitor = world.start("");
    let [holder, waiter] =
        ["holder", "waiter"].map(|name| contend(&world, &monitor, name, &["job"]));
    assert_eq!(fs::read_to_string(format!("/proc/{}/comm", waiter.pid)).unwrap(), "presenced\n");
    holder.kill();
    assert_eq!(world.expect(json!({ "type": "alive", "pid": waiter.pid }))["comm"], "sh");
}

fn each_slot_has_one_holder_and_its_own_token(world: World) {
    let monitor = world.start("");
    let build = |name| contend(&world, &monitor, name, &["job", "--slots", "2"]);
    let a = build("a");
    expect_ran(&world, &["a0"]);
    let [b, c, d] = ["b", "c", "d"].map(build);
    expect_ran(&world, &["a0", "b1"]);
    assert_eq!(monitor.get(JOB)["pid"], b.pid);
    for body in ["", r#"{"slots": 3}"#] {
        let (status, refusal) = monitor.call("PUT", JOB, body);
        assert_eq!((status, &refusal["error"]), (409, &json!("slots-differ")));
    }
    world.cli(&["claim", "job", "--wait", "--", "true"]).says(1, &["in use with 2 slots"]);
    world.cli(&["release", "job"]).says(1, &["several holders"]);

    drop(monitor);
    let monitor = world.start("");
    b.kill();
    expect_ran(&world, &["a0", "b1", "c1"]);
    world.cli(&["release", "job", "--pid", &a.pid.to_string()]).says(0, &[]);
    expect_ran(&world, &["a0", "b1", "c1", "d0"]);
    let claim = monitor.get("/v1/claims")["claims"][0].take();
    assert_eq!(claim["slots"], 2);
    let [older, newer] = [0, 1].map(|index| &claim["holders"][index]);
    assert_fits(older, json!({ "pid": c.pid, "slot": 1 }));
    assert_fits(newer, json!({ "pid": d.pid, "slot": 0 }));
    assert!(older["generation"].as_u64() < newer["generation"].as_u64());
}

fn two_tickets_of_one_process_are_two_claimants(world: World) {
    let take = |monitor: &Monitor, body: Value| monitor.call("PUT", JOB, &body.to_string()).0;
    let one = json!({ "ticket": "one" });
    assert_eq!(take(&world.start(""), one.clone()), 201);
    let monitor = world.start("");
    let statuses = [one, json!({ "ticket": "two" }), json!({})].map(|body| take(&monitor, body));
    assert_eq!(statuses, [200, 409, 409]);

    let release = |ticket| monitor.call("DELETE", &format!("{JOB}?ticket={ticket}"), "").0;
    assert_eq!(["two", "one", "one"].map(release), [409, 204, 404]);
}

fn a_hook_takes_and_releases_a_claim_for_its_agent(world: World) {
    let monitor = world.start("");
    let [agent, other] = [(); 2].map(|()| world.actor());
    let [pid, other_pid] = [&agent, &other].map(|actor| actor.pid.to_string());
    let take = || world.cli(&["claim", "job", "--pid", &pid]).says(0, &[]).lines().remove(0);
    let token = take();
    assert_fits(
        &monitor.get(JOB),
        json!({ "state": "alive", "pid": agent.pid, "generation": token }),
    );
    assert_eq!(take(), token);

    world.cli(&["release", "job", "--pid", &other_pid]).says(1, &[&format!("held by pid {pid}")]);
    world.cli(&["release", "job", "--generation", "1"]).says(1, &["held by"]);
    let releases = [
        vec!["--generation".to_owned(), token.to_string()],
        vec!["--pid".into(), pid.clone()],
        vec![],
    ];
    for arguments in releases {
        take();
        Ran::of(world.presenced().args(["release", "job"]).args(arguments)).says(0, &[]);
        world.cli(&["release", "job"]).says(1, &["nobody holds it"]);
    }

    take();
    let mut hook = world.presenced();
    let mut hook = Process::spawn(
        hook.args(["claim", "job", "--wait", "--pid", &other_pid]).stdout(Stdio::null()),
    );
    wait_until("the waiter", || pids_of(&monitor, "waiters") == [other.pid]);
    agent.kill();
    assert_eq!(hook.exit_code(), Some(0));
    let reply = world.cli(&["claim", "job", "--json", "--pid", &other_pid]).lines().remove(0);
    assert_fits(&reply, json!({ "pid": other.pid, "last_holder": { "outcome": "killed" } }));
    world.cli(&["claim", "job", "--pid", &pid]).says(2, &["not running"]);
}

fn claims_shows_holders_and_waiters_as_text(world: World) {
    let monitor = world.start("");
    let meta = json!({ "task": "fix\u{1b}[2J\nit" });
    let arguments = ["job", "--meta", &meta.to_string()];
    let [holder, waiter] =
        ["holder", "waiter"].map(|name| contend(&world, &monitor, name, &arguments));
    let listed = world.cli(&["claims", "--json"]).lines().remove(0)["claims"][0].take();
    assert_fits(&listed, json!({ "id": "job", "slots": 1 }));
    assert_fits(&listed["holders"][0], json!({ "pid": holder.pid, "meta": meta }));
    assert_fits(&listed["waiters"][0], json!({ "pid": waiter.pid, "comm": "sh", "meta": meta }));

    let escaped = r#"{"task":"fix\u001b[2J\nit"}"#;
    world.cli(&["claims"]).says(0, &["holds", "waits #1", &waiter.pid.to_string(), escaped]);
    world.cli(&["claim", "job", "--", "true"]).says(1, &["running `sh`", escaped]);
}

fn each_user_has_a_queue_of_their_own(world: World) {
    let alice = world.actor_of(ALICE);
    let monitor = world.start("");
    let _roots = ["holder", "waiter"].map(|name| contend(&world, &monitor, name, &["job"]));
    as_user(ALICE, || {
        assert_eq!(monitor.get("/v1/claims"), json!({ "claims": [] }));
        assert_eq!(monitor.call("DELETE", &format!("{JOB}?any=true"), "").0, 404);
        assert_eq!(monitor.call("DELETE", &format!("{JOB}?any=true&uid=0"), "").0, 403);
        assert_eq!(reply_on(wait_for_claim(&world, &json!({ "pid": alice.pid }))).0, 201);
    });
    assert_eq!(pids_of(&monitor, "holders").len(), 2);
    world.cli(&["release", "job", "--uid", &ALICE.to_string()]).says(0, &[]);
    assert!(!pids_of(&monitor, "holders").contains(&alice.pid));
}

fn bad_requests_for_claims_name_their_fault(world: World) {
    let monitor = world.start("");
    for (method, query, body, fault) in [
        ("PUT", "", json!({ "slots": 0 }), "from 1 to 1024"),
        ("PUT", "", json!({ "slots": 70_000 }), "from 1 to 1024"),
        ("PUT", "", json!({ "path": "app" }), "absolute"),
        ("PUT", "", json!({ "path": "/a/../b" }), "`..`"),
        ("PUT", "", json!({ "path": "/a".repeat(2048) }), "4,095"),
        ("PUT", "", json!({ "path": "/a", "slots": 2 }), "no `slots`"),
        ("PUT", "?wait=soon", json!({}), "wait"),
        ("PUT", "?wait=true&timeout=soon", json!({}), "duration"),
        ("DELETE", "", json!({}), "one of `generation`"),
        ("DELETE", "?pid=1&any=true", json!({}), "one of `generation`"),
    ] {
        let (status, refusal) = monitor.call(method, &format!("{JOB}{query}"), &body.to_string());
        assert!(status == 400 && refusal["message"].as_str().unwrap().contains(fault), "{refusal}");
    }
    for (arguments, fault) in [
        (&["claim", "job", "--path", ".", "--", "true"][..], "--path"),
        (&["claim", "job", "--pid", "1", "--", "true"], "--pid"),
        (&["claim", "job", "--slots", "0", "--", "true"], "1024"),
        (&["--fleet", "claim", "job", "--slots", "2", "--", "true"], "--slots is for one host"),
        (&["--fleet", "claim", "--path", ".", "--", "true"], "--path is for one host"),
        (&["release"], "NAME"),
    ] {
        world.cli(arguments).says(2, &[fault]);
    }
}
