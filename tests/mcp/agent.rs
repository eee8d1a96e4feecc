//! A stand-in for an agent: a shell that announces itself, and starts `presenced-mcp` under a wrapper.
//!
//! The test is the server's client. It has the pipes, so they stay open when the agent is killed.

use std::{
    fs,
    process::{Command, Stdio},
    sync::LazyLock,
};

use presenced_testkit::{Monitor, actor::Process, patience, wait_for, wait_until, world::*};
use rmcp::{
    RoleClient, ServiceExt,
    model::{CallToolRequest, CallToolRequestParams, ClientRequest, ServerResult},
    service::{PeerRequestOptions, RequestHandle, RunningService},
};
use serde_json::{Value, json};
use tokio::{net::unix::pipe, runtime::Handle};

pub const SERVER: &str = env!("CARGO_BIN_EXE_presenced-mcp");

/// Configures `reg` as the agents' presets are.
pub const AGENTS: &str = "[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']
    fields = { name = '/name', status = '/status' }\ntree = true\norphans_after = '50ms'\n";

/// The clients run here, so that they go on while a test waits for something else.
static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
});

#[track_caller]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(patience(), future).await }).expect("no reply")
}

pub struct Agent {
    pub process: Process,
    pub server: Process,
    pub client: RunningService<RoleClient, ()>,
}

/// A call whose reply has not been read.
pub struct Call(RequestHandle<RoleClient>);

impl Agent {
    /// Starts the agent `reg/ID`, which works in the directory `work`.
    pub fn start(world: &World, id: &str) -> Self {
        let wrapper = format!("sh -c 'echo $$ > ../{id}.pid; exec \"$SERVER\"'; exit");
        let mut command = world.program("sh");
        command
            .args(["-c", "sh -c \"$WRAPPER\"; exit"])
            .env("WRAPPER", wrapper)
            .env("SERVER", SERVER);
        let (process, client) = connect(command.current_dir(world.shared_dir("work")));
        announce(world, id, json!({ "pid": process.pid, "name": format!("agent {id}") }));
        let pid = fs::read_to_string(world.path(format!("{id}.pid"))).unwrap();
        Self { process, server: Process::adopt(pid.trim().parse().unwrap()), client }
    }

    /// Starts only a server, which has no agent that the monitor knows.
    pub fn of_command(command: &mut Command) -> Self {
        let (process, client) = connect(command);
        Self { server: Process::adopt(process.pid), process, client }
    }

    pub fn begin(&self, tool: &'static str, arguments: Value) -> Call {
        let parameters =
            CallToolRequestParams::new(tool).with_arguments(arguments.as_object().unwrap().clone());
        let request = ClientRequest::CallToolRequest(CallToolRequest::new(parameters));
        let sending =
            self.client.send_cancellable_request(request, PeerRequestOptions::no_options());
        Call(block_on(sending).unwrap())
    }

    #[track_caller]
    pub fn call(&self, tool: &'static str, arguments: Value) -> Value {
        self.begin(tool, arguments).reply()
    }

    /// Calls a tool, and asserts that its reply has the fields of `pattern`.
    #[track_caller]
    pub fn expect(&self, tool: &'static str, arguments: Value, pattern: Value) -> Value {
        let reply = self.call(tool, arguments);
        assert_fits(&reply, pattern);
        reply
    }
}

impl Call {
    /// Returns the structured reply, after checking that its text and its error flag agree with it.
    #[track_caller]
    pub fn reply(self) -> Value {
        let ServerResult::CallToolResult(result) = block_on(self.0.await_response()).unwrap()
        else {
            panic!("that is no tool's result");
        };
        let text = &result.content[0].as_text().unwrap().text;
        // The SDK itself refuses parameters that do not fit, and gives only a text.
        let Some(reply) = result.structured_content else {
            assert_eq!(result.is_error, Some(true), "{text}");
            return json!({ "error": "bad-request", "message": text });
        };
        assert!(!text.contains(char::is_control), "{text:?}");
        assert_eq!(serde_json::from_str::<Value>(text).unwrap(), reply);
        assert_eq!(result.is_error, Some(reply["error"].is_string()), "{reply}");
        reply
    }

    pub fn cancel(self) {
        block_on(self.0.cancel(None)).unwrap();
    }
}

fn connect(command: &mut Command) -> (Process, RunningService<RoleClient, ()>) {
    let mut process =
        Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()));
    let child = process.child.as_mut().unwrap();
    let input = child.stdin.take().unwrap();
    let output = child.stdout.take().unwrap();
    let client = block_on(async {
        let reader = pipe::Receiver::from_owned_fd(output.into()).unwrap();
        let writer = pipe::Sender::from_owned_fd(input.into()).unwrap();
        ().serve((reader, writer)).await.unwrap()
    });
    (process, client)
}

/// Writes the record `reg/ID.json`, and waits until its session is alive.
pub fn announce(world: &World, id: &str, record: Value) {
    fs::write(world.path("reg/new"), record.to_string()).unwrap();
    fs::rename(world.path("reg/new"), world.record(id)).unwrap();
    world.expect(json!({ "type": "alive", "id": id, "pid": record["pid"] }));
}

/// Waits until this many wait for the only claim.
pub fn expect_waiters(monitor: &Monitor, count: usize) {
    wait_for(&format!("{count} waiters"), || {
        let claims = monitor.get("/v1/claims");
        if claims["claims"][0]["waiters"].as_array()?.len() == count { Some(()) } else { None }
    });
}

pub fn expect_no_claims(monitor: &Monitor) {
    wait_until("the claims to end", || monitor.get("/v1/claims")["claims"] == json!([]));
}
