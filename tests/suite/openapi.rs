//! Tests that `docs/openapi.yaml` describes the real API. Every request and reply is validated
//! against the document's schemas, every documented success is tried, and the routes in the source
//! code must be those of the document.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record.

use std::{collections::BTreeSet, fs, path::PathBuf};

use presenced_testkit::{
    Op,
    http::{self, Response},
    wait_until,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub const SESSION: &str = "/v1/sessions/{registry}/{id}";

pub fn register(suite: &mut Suite) {
    suite.once(the_monitor_answers_as_the_document_says);
    suite.once(the_document_has_the_routers_routes);
}

/// Makes requests, and checks each against the document.
pub struct Auditor {
    socket: PathBuf,
    document: Value,
    /// The responses that have been seen, as JSON pointers into the document.
    seen: BTreeSet<String>,
}

fn document() -> Value {
    serde_norway::from_str(include_str!("../../docs/openapi.yaml")).unwrap()
}

/// Makes every schema reject fields that it does not list. A client must allow for new fields, but
/// the document must have all of today's.
fn forbid_other_fields(value: &mut Value) {
    if let Value::Object(fields) = value {
        for field in fields.values_mut() {
            forbid_other_fields(field);
        }
        if fields.contains_key("properties") {
            fields.insert("additionalProperties".into(), false.into());
        }
    }
}

/// Escapes a key for use in a JSON pointer.
fn escaped(key: &str) -> String {
    key.replace('/', "~1")
}

impl Auditor {
    pub fn new(socket: PathBuf) -> Self {
        let mut document = document();
        forbid_other_fields(&mut document);
        Self { socket, document, seen: BTreeSet::new() }
    }

    fn at(&self, pointer: &str) -> &Value {
        self.resolved(self.document.pointer(pointer).unwrap_or_else(|| panic!("no {pointer}")))
    }

    /// Follows `value`'s `$ref`, if it has one.
    fn resolved<'a>(&'a self, value: &'a Value) -> &'a Value {
        value["$ref"].as_str().map_or(value, |to| self.at(&to[1..]))
    }

    /// Asserts that each value fits the schema in `described`, which is the document's entry for a
    /// request body or a response.
    fn validate(&self, described: &Value, content_type: &str, values: &[Value]) {
        let mut document = self.document.clone();
        document["subject"] = described["content"][content_type]["schema"].clone();
        assert!(document["subject"].is_object(), "no {content_type} in {described}");
        let mut compiler = boon::Compiler::new();
        let mut schemas = boon::Schemas::new();
        compiler.enable_format_assertions();
        compiler.add_resource("file:///api", document).unwrap();
        let schema = compiler.compile("file:///api#/subject", &mut schemas).unwrap();
        for value in values {
            schemas.validate(value, schema).unwrap_or_else(|error| panic!("{value}: {error:#}"));
        }
    }

    /// Sends a request, asserts its status, and checks both directions against the document. `path`
    /// is the document's template, and `route` is that filled in. Returns the reply's last line.
    #[track_caller]
    pub fn ask(
        &mut self,
        method: &str,
        path: &str,
        route: &str,
        body: Value,
        status: u16,
    ) -> Value {
        let item = format!("/paths/{}", escaped(path));
        let operation = format!("{item}/{}", method.to_lowercase());
        for pair in route.split(['?', '&']).skip(1) {
            let lists = [&item, &operation].map(|owner| self.at(owner)["parameters"].as_array());
            let mut names =
                lists.into_iter().flatten().flatten().map(|one| &self.resolved(one)["name"]);
            assert!(names.any(|name| name == pair.split('=').next().unwrap()), "no {pair}");
        }
        let sent = if body.is_null() { String::new() } else { body.to_string() };
        if !body.is_null() {
            self.validate(&self.at(&operation)["requestBody"], "application/json", &[body]);
        }
        let reply =
            http::send(&self.socket, method, route, &sent).and_then(Response::read).unwrap();
        let got = reply.status;
        let kind = reply.content_type.clone();
        let text = reply.text();
        assert_eq!(got, status, "{method} {route}: {text}");
        let key = if status < 400 { status.to_string() } else { "default".to_owned() };
        let response = format!("{operation}/responses/{key}");
        let parse = |line| {
            if kind.contains("json") { serde_json::from_str(line).unwrap() } else { json!(line) }
        };
        let mut values: Vec<Value> = text.lines().map(parse).collect();
        if values.is_empty() {
            assert!(self.at(&response)["content"].is_null(), "{method} {route} is empty");
        } else {
            self.validate(self.at(&response), kind.split(';').next().unwrap(), &values);
        }
        self.seen.insert(response);
        values.pop().unwrap_or_default()
    }

    #[track_caller]
    pub fn get(&mut self, route: &str) -> Value {
        self.ask("GET", route.split('?').next().unwrap(), route, Value::Null, 200)
    }
}

fn the_monitor_answers_as_the_document_says(world: World) {
    let keys =
        "protected = ['kept']\nunresponsive_after = '100ms'\ntree = true\norphans_after = '0'";
    let _monitor = world.start(&format!("{REG}{keys}"));
    let mut api = Auditor::new(world.api());
    let [killed, kept, stopped] = ["killed", "kept", "stopped"].map(|id| {
        let server = world.serve(id);
        world.expect_alive(id, &server);
        server
    });
    let mut parent = world.announce("parent");
    world.expect_alive("parent", &parent);
    let _orphan = parent.fork();
    api.get("/v1/processes?registry=reg&id=parent&orphans=false");
    parent.run(Op::ExitOn(libc::SIGTERM));
    parent.signal(Signal::TERM);
    killed.kill();
    kept.kill();
    stopped.freeze();
    for kind in ["removed", "kept", "unresponsive", "orphans"] {
        world.expect(json!({ "type": kind }));
    }
    api.get("/v1/sessions?registry=reg&state=dead");
    api.get(&format!("/v1/explain?path={}", world.record("kept").display()));
    api.ask("GET", SESSION, "/v1/sessions/reg/killed?wait=exited&timeout=1s", Value::Null, 200);
    api.ask("GET", SESSION, "/v1/sessions/reg/never", Value::Null, 404);
    api.ask("POST", &format!("{SESSION}/reap"), "/v1/sessions/reg/kept/reap", Value::Null, 200);

    let holder = world.actor();
    let job = "/v1/sessions/local/job";
    let claim = json!({ "pid": holder.pid, "meta": { "a": 1 }, "heartbeat": "1h", "tree": true });
    let token = api.ask("PUT", SESSION, job, claim.clone(), 201)["generation"].take();
    api.ask("PUT", SESSION, job, claim, 200);
    api.ask("PUT", SESSION, job, Value::Null, 409);
    api.ask("DELETE", SESSION, &format!("{job}?generation={token}"), Value::Null, 204);
    api.ask("PUT", SESSION, job, json!({ "slots": 1, "ticket": "t" }), 201);
    let waiting = format!("{job}?wait=true&timeout=1h&comm=make");
    let _waiter = http::send(&world.api(), "PUT", &waiting, "").unwrap();
    wait_until("the waiter", || api.get("/v1/claims")["claims"][0]["waiters"][0].is_object());
    api.ask("PUT", SESSION, "/v1/sessions/local/path?wait=false", json!({ "path": "/a" }), 201);
    api.ask("DELETE", SESSION, "/v1/sessions/local/path:%2Fa?any=true", Value::Null, 204);
    fs::write(world.record("broken"), "{").unwrap();
    world.expect(json!({ "reason": "unreadable" }));
    for route in ["/v1/events?since=0", "/v1/sessions", "/v1/status", "/v1/progress", "/metrics"] {
        api.get(route);
    }
    api.get("/v1/whoami");
    let is_root = rustix::process::geteuid().is_root();
    api.ask("GET", "/v1/outline", "/v1/outline", Value::Null, if is_root { 200 } else { 403 });

    for (path, item) in api.document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            let statuses =
                operation["responses"].as_object().into_iter().flat_map(|all| all.keys());
            for status in statuses.filter(|status| *status != "default") {
                let response = format!("/paths/{}/{method}/responses/{status}", escaped(path));
                // Only the fleet has hosts, and its own tests try that route.
                let is_excused = (!is_root && path == "/v1/outline") || path == "/v1/hosts/{host}";
                assert!(api.seen.contains(&response) || is_excused, "{response} was not tried");
            }
        }
    }
}

fn the_document_has_the_routers_routes(_: World) {
    let sources =
        [include_str!("../../monitor/src/api/mod.rs"), include_str!("../../fleet/src/api/mod.rs")];
    let calls = sources.into_iter().flat_map(|source| source.split(".route(").skip(1));
    let routed: BTreeSet<_> = calls.map(|call| call.split('"').nth(1).unwrap()).collect();
    let document = document();
    assert_eq!(routed, document["paths"].as_object().unwrap().keys().map(String::as_str).collect());
}
