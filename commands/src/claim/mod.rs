//! `presenced claim`, which takes a claim and then execs a command. The command keeps this process's
//! pid, so it is the claim's owner. With `--supervise`, this process stays the owner, and the command
//! runs below it. With `--pid`, another process is the owner, and there is no command.
//!
//! A *claim* is a name or a path that one of a user's processes holds. The monitor releases it when
//! that process exits.

mod acquire;
pub(crate) mod target;

use std::{
    ffi::{CString, OsString},
    io::{self, Write, stdout},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{ffi::OsStrExt, net::UnixDatagram, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, anyhow};
use presenced_api::{LastHolder, Period, SLOT_LIMIT, reply::Session, request::ClaimBody};
use presenced_client::{Client, Server};
use rustix::{
    io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd},
    process::{Resource, getrlimit},
};
use serde_json::Value;

use self::{
    acquire::{Request, acquire},
    target::TargetArgs,
};
use crate::{
    Completion, Exit, Failure,
    supervise::{self, Job},
    usage,
};

/// The lowest descriptor for the socket of `--inherit`. It is above those that scripts redirect.
const LOWEST_INHERITED_FD: u64 = 64;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,

    /// Let up to N processes hold it at once. COMMAND finds its slot, from 0, in PRESENCED_SLOT
    #[arg(long, value_name = "N", conflicts_with = "path")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(SLOT_LIMIT)))]
    slots: Option<u16>,

    /// Wait in turn for it, and for a monitor that is starting or stopping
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

    /// Take it for this running process in place of a COMMAND, print the fencing token, and return
    #[arg(long, conflicts_with_all = ["command", "inherit", "supervise"])]
    pid: Option<u32>,

    /// With --pid, print the API's reply
    #[arg(long, requires = "pid", conflicts_with = "command")]
    json: bool,

    /// What to run. It finds its fencing token in PRESENCED_GENERATION, and how the last holder ended
    /// in PRESENCED_PREDECESSOR
    #[arg(last = true, required_unless_present = "pid")]
    command: Vec<OsString>,
}

/// A claim that has been granted, with the command that is yet to run under it, if there is one.
pub struct Held {
    job: Option<Job>,
    is_supervised: bool,
    /// The socket must stay open until the exec.
    _inherited_socket: Option<OwnedFd>,
}

impl Held {
    /// Runs the command. No async runtime may be left, since a supervisor forks.
    pub fn run(self) -> Completion {
        let Some(mut job) = self.job else { return Ok(Exit::Yes) };
        if self.is_supervised {
            return supervise::run(job);
        }
        let error = job.command.exec();
        Err(Failure::to_run(&job.command, &error))
    }
}

pub async fn take(client: &Client, args: Args) -> Result<Held, Failure> {
    if args.supervise {
        supervise::check_host()?;
    }
    let mut request = request_for(client, &args)?;
    let mut inherited_socket = None;
    if args.inherit || args.supervise {
        let socket = make_inherited_socket().context("cannot make a socket to inherit")?;
        request.body.inherit = Some(socket.as_raw_fd() as u32);
        inherited_socket = Some(socket);
    }
    let grant = acquire(client, &request).await.map_err(|Failure(exit, error)| {
        let context = format!("cannot claim {}/{}", client.claim_registry(), request.id);
        Failure(exit, error.context(context))
    })?;

    let mut job = None;
    if let Some((program, arguments)) = args.command.split_first() {
        let mut command = Command::new(program);
        command.args(arguments);
        describe_claim(&mut command, &grant.reply.value)?;
        if let Some(fd) = request.body.inherit {
            command.env("PRESENCED_CLAIM_FD", fd.to_string());
        }
        job = Some(Job { client: client.clone(), grant, command, kill_after: args.kill_after.0 });
    } else if args.json {
        stdout().write_all(&grant.reply.json)?;
    } else {
        writeln!(stdout(), "{}", grant.reply.value.view.generation)?;
    }
    Ok(Held { job, is_supervised: args.supervise, _inherited_socket: inherited_socket })
}

fn request_for(client: &Client, args: &Args) -> Result<Request, Failure> {
    if args.slots.is_some() && client.server() == Server::Fleet {
        return Err(usage(anyhow!("--slots is for one host, so it cannot go with --fleet")));
    }
    let target = args.target.resolve(client)?;
    let mut body = ClaimBody {
        pid: args.pid.map(Value::from),
        meta: args.meta.clone(),
        slots: args.slots.map(i64::from),
        path: target.path,
        ..ClaimBody::default()
    };
    if args.tree {
        body.tree = Some(true);
    }
    if let Some(endpoint) = &args.endpoint {
        let endpoint = std::path::absolute(endpoint)?;
        body.endpoint = Some(endpoint.to_str().context("--endpoint is not UTF-8")?.to_owned());
    }
    let mut command_name = None;
    if let Some(program) = args.command.first()
        && !args.supervise
    {
        let name = Path::new(program).file_name().unwrap_or_default();
        command_name = Some(CString::new(name.as_bytes())?);
    }
    Ok(Request {
        id: target.id,
        body,
        waits: args.wait,
        timeout: args.timeout.map(|period| period.0),
        command_name,
        is_supervised: args.supervise,
    })
}

/// Puts what the command needs to know of its claim into its environment.
fn describe_claim(command: &mut Command, claim: &Session) -> serde_json::Result<()> {
    let view = &claim.view;
    command.env("PRESENCED_GENERATION", view.generation.to_string());
    command.env("PRESENCED_OWNER", std::process::id().to_string());
    // A claim with no slots leaves this as it is, so that it can run inside one that has them.
    if let Some(slot) = view.slot {
        command.env("PRESENCED_SLOT", slot.to_string());
    }
    // The server gives only the last holder's generation if it has forgotten the rest, or is of an earlier
    // release.
    let generation_alone = view.predecessor.map(|generation| LastHolder {
        id: view.id.clone(),
        generation: generation.get(),
        reason: None,
        outcome: None,
        meta: None,
    });
    match claim.last_holder.as_ref().or(generation_alone.as_ref()) {
        Some(last) => command.env("PRESENCED_PREDECESSOR", serde_json::to_string(last)?),
        None => command.env_remove("PRESENCED_PREDECESSOR"),
    };
    Ok(())
}

/// Makes a socket that survives exec. The monitor keeps the claim while any process has it open.
fn make_inherited_socket() -> io::Result<OwnedFd> {
    let half_the_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
    let lowest = half_the_limit.min(LOWEST_INHERITED_FD) as i32;
    let socket = fcntl_dupfd_cloexec(UnixDatagram::unbound()?, lowest)?;
    fcntl_setfd(&socket, FdFlags::empty())?;
    Ok(socket)
}
