//! `presenced claim`, which takes a claim and then execs a command. The command keeps this process's
//! pid, so it is the claim's owner. With `--supervise`, this process stays the owner, and the command
//! runs below it.
//!
//! A *claim* is a name that only one of a user's processes can hold. The monitor releases it when
//! that process exits.

use std::{
    ffi::{CString, OsString},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{ffi::OsStrExt, net::UnixDatagram, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, anyhow};
use presenced_api::{
    Period,
    request::{ClaimBody, Until},
};
use presenced_client::{Client, RETRY_INTERVAL, SessionKey};
use rustix::{
    io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd},
    process::{Resource, getrlimit},
};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Completion, Exit, Failure,
    supervise::{self, Grant, Job, uptime},
};

/// The lowest descriptor for the socket of `--inherit`. It is above those that scripts redirect.
const LOWEST_INHERITED_FD: u64 = 64;
/// Each request gets at least this long, even when `--timeout` has run out.
const SHORTEST_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The claim's id, exclusive among this user's processes
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,

    /// Wait for the holder to end, and for a monitor that is starting or stopping
    #[arg(long)]
    wait: bool,

    /// Give up waiting after this long, such as 30s or 5m, and exit 3
    #[arg(long, value_name = "DURATION", requires = "wait")]
    timeout: Option<Period>,

    /// Hold it until COMMAND's descendants are gone too, as flock(1) does
    #[arg(long)]
    inherit: bool,

    /// Stay as COMMAND's parent, and stop all its descendants when it exits or the claim is lost
    #[arg(long)]
    supervise: bool,

    /// When the supervisor stops the descendants, the longest time between SIGTERM and SIGKILL
    #[arg(long, value_name = "DURATION", default_value = "1s", requires = "supervise")]
    kill_after: Period,

    /// Follow the processes that COMMAND starts, for `ps` and `kill-orphans`
    #[arg(long)]
    tree: bool,

    /// A socket that COMMAND will bind, and that goes when the claim ends
    #[arg(long, value_name = "PATH")]
    endpoint: Option<PathBuf>,

    /// JSON for peers to read, at most 4 KiB
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    meta: Option<Value>,

    /// What to run. It finds its fencing token in PRESENCED_GENERATION
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// A claim that this process holds, with the command that is yet to run under it.
pub struct Held {
    job: Job,
    is_supervised: bool,
    /// The socket must stay open until the exec.
    _inherited_socket: Option<OwnedFd>,
}

impl Held {
    /// Runs the command. No async runtime may be left, since a supervisor forks.
    pub fn run(mut self) -> Completion {
        if self.is_supervised {
            return supervise::run(self.job);
        }
        let error = self.job.command.exec();
        Err(Failure::to_run(&self.job.command, &error))
    }
}

pub async fn take(client: &Client, args: Args) -> Result<Held, Failure> {
    if args.supervise {
        supervise::check_host()?;
    }
    let mut body = ClaimBody { meta: args.meta.clone(), ..ClaimBody::default() };
    if args.tree {
        body.tree = Some(true);
    }
    if let Some(endpoint) = &args.endpoint {
        let endpoint = std::path::absolute(endpoint)?;
        body.endpoint = Some(endpoint.to_str().context("--endpoint is not UTF-8")?.to_owned());
    }
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    let mut inherited_socket = None;
    if args.inherit || args.supervise {
        let socket = make_inherited_socket().context("cannot make a socket to inherit")?;
        body.inherit = Some(socket.as_raw_fd() as u32);
        command.env("PRESENCED_CLAIM_FD", socket.as_raw_fd().to_string());
        inherited_socket = Some(socket);
    }

    let grant = acquire(client, &args, &body).await.map_err(|Failure(exit, error)| {
        let context = format!("cannot claim {}/{}", client.claim_registry(), args.name);
        Failure(exit, error.context(context))
    })?;
    command.env("PRESENCED_GENERATION", grant.reply.value.view.generation.to_string());
    let job = Job { client: client.clone(), grant, command, kill_after: args.kill_after.0 };
    Ok(Held { job, is_supervised: args.supervise, _inherited_socket: inherited_socket })
}

/// Makes a socket that survives exec. The monitor keeps the claim while any process has it open.
fn make_inherited_socket() -> io::Result<OwnedFd> {
    let half_the_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
    let lowest = half_the_limit.min(LOWEST_INHERITED_FD) as i32;
    let socket = fcntl_dupfd_cloexec(UnixDatagram::unbound()?, lowest)?;
    fcntl_setfd(&socket, FdFlags::empty())?;
    Ok(socket)
}

/// Asks for the claim. With `--wait`, it asks again when the holder ends or the server is back.
async fn acquire(client: &Client, args: &Args, body: &ClaimBody) -> Result<Grant, Failure> {
    // A standby takes over sooner if it need not connect again.
    let client = client.keeping_its_connection();
    let deadline = args.timeout.map(|limit| Instant::now() + limit.0);
    let time_left = || deadline.map_or(Duration::MAX, |end| end.duration_since(Instant::now()));
    let timed_out = |cause: anyhow::Error| Failure(Exit::CannotTell, cause.context("timed out"));
    let own_name = rustix::thread::name()?;
    let command_name = Path::new(&args.command[0]).file_name().unwrap_or_default();
    let command_name = CString::new(command_name.as_bytes())?;
    let mut has_warned = false;
    loop {
        // The process asks under the command's name, so that the claim's first event has that as
        // its `comm`. While it waits it has its own name, so that `pkill` can tell the two apart.
        if !args.supervise {
            rustix::thread::set_name(&command_name)?;
        }
        let asked = uptime();
        let limit = time_left().max(SHORTEST_REQUEST_TIMEOUT);
        let error = match timeout(limit, client.claim(&args.name, body)).await {
            Ok(Ok(reply)) => {
                let grant = Grant { reply, asked };
                if args.supervise && grant.is_stale() {
                    continue;
                }
                return Ok(grant);
            }
            Ok(Err(error)) => error,
            Err(_) => return Err(timed_out(anyhow!("{} has not answered", client.server()))),
        };
        rustix::thread::set_name(&own_name)?;
        if !args.wait {
            return Err(error.into());
        }

        if let Some(holder) = error.refusal().and_then(|refusal| refusal.holder.as_ref()) {
            let holder = SessionKey::of(holder);
            let ending = client.wait_across_restarts(&holder, Until::Ended);
            let Ok(ended) = timeout(time_left(), ending).await else {
                return Err(timed_out(error.into()));
            };
            ended?;
            continue;
        }
        if !error.is_temporary() {
            return Err(error.into());
        }
        if time_left().is_zero() {
            return Err(timed_out(error.into()));
        }
        if !has_warned {
            log::warn!("waiting for {}: {error}", client.server());
            has_warned = true;
        }
        sleep(RETRY_INTERVAL.min(time_left())).await;
    }
}
