//! Parses the command line of `presenced`, runs the command, and turns its result into an exit
//! status. The commands that look at this host's files are in this folder. Those that only talk to
//! a monitor are in `presenced-commands`.

mod discover;
mod doctor;
mod explain;
mod home_directories;
mod inspect;
mod journald;
mod presets;
mod run;
mod sweep;
mod watchdog;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::anyhow;
use clap::{Parser, Subcommand};
use presenced_api::text::Escaped;

use presenced_client::Client;
use presenced_commands::{
    Common, Completion, Exit, Failure, Named, check, claim, claims, events, forget, kill_orphans,
    list, metrics, narrate, ps, reap, release, status, usage, wait, whoami, why,
};

use crate::{
    config::paths,
    events::{log::Log, stored_log_id},
};

/// Retract the presence records and UNIX sockets of dead processes, at once
///
/// presenced learns of a process exit or a socket close from the kernel. It removes a file only on
/// proof that its owner is gone, and the monitor never signals a process.
#[derive(Parser)]
#[command(name = "presenced", version, after_long_help = EXIT_STATUS)]
pub struct Cli {
    /// The monitor's socket [default: the user's own, then /run/presenced/presenced.sock]
    #[arg(long, global = true, env = "PRESENCED_SOCKET", value_name = "PATH", display_order = 100)]
    socket: Option<PathBuf>,

    /// Ask about every host, at the socket of presenced-fleet: PRESENCED_FLEET_SOCKET, or else
    /// /run/presenced-fleet/fleet.sock
    #[arg(long, global = true, display_order = 101)]
    fleet: bool,

    /// With --fleet, only this host
    #[arg(long, global = true, value_name = "NAME", display_order = 102)]
    host: Option<String>,

    #[command(subcommand)]
    command: Command,
}

const EXIT_STATUS: &str = "Exit status: 0 success; 1 no, refused or failed; 2 a usage or configuration \
    error; 3 cannot tell, because of a timeout, a doubt or an unreachable monitor.";

#[derive(Subcommand)]
enum Command {
    /// Run the monitor in the foreground
    Run(run::Args),
    /// Make one pass with no monitor, and report
    Sweep(sweep::Args),
    /// Print a configuration for what there is to watch on this host. It changes nothing
    Discover(discover::Args),
    /// List the presets, or print one
    Presets(presets::Args),
    /// List sessions
    List(list::Args),
    /// Check one session: exit 0 if it is alive, 1 if it is gone, 3 if that cannot be told
    Check(check::Args),
    /// Wait until a session ends
    Wait(wait::Args),
    /// Say how a session ended, who caused that, and what it left running
    Why(Named),
    /// Name the session under which this command runs
    Whoami(whoami::Args),
    /// List the processes that sessions have started
    Ps(ps::Args),
    /// Kill the processes that ended sessions have left running
    KillOrphans(kill_orphans::Args),
    /// Show the event log, count outcomes, or run a command for each event
    Events(events::Args),
    /// Take a claim on a name or a path, which lasts until its holder exits, then run COMMAND
    ///
    /// A claim on a path also excludes the claims on the paths above and below it.
    Claim(claim::Args),
    /// Give up a claim
    Release(release::Args),
    /// List who holds each claim, and who waits for it
    Claims(Common),
    /// Remove a session that is protected, in its grace or indeterminate
    Reap(Named),
    /// With --fleet, drop a lost host and its sessions
    Forget(forget::Args),
    /// Say which registry covers a file, and why it is still there
    Explain(explain::Args),
    /// Show the sources and the registries
    Status(Common),
    /// Print the metrics as Prometheus text, for a textfile collector
    Metrics(metrics::Args),
    /// Say what works on this host, and what to do about the rest
    Doctor(doctor::Args),
}

impl Cli {
    pub fn execute(self) -> ExitCode {
        env_logger::Builder::from_env(
            env_logger::Env::new().filter_or("PRESENCED_LOG", "error,presenced=info,probes=warn"),
        )
        .format(|out, record| writeln!(out, "presenced: {}", Escaped(&record.args().to_string())))
        .init();
        let exit = match self.dispatch() {
            Ok(exit) => exit,
            Err(Failure(_, error)) if is_closed_pipe(&error) => Exit::Yes,
            Err(Failure(exit, error)) => {
                // A configuration error quotes the faulty part of the file, over several lines.
                let lines: Vec<_> =
                    format!("{error:#}").lines().map(|line| Escaped(line).to_string()).collect();
                let _ = writeln!(std::io::stderr(), "presenced: {}", lines.join("\n  "));
                exit
            }
        };
        ExitCode::from(exit as u8)
    }

    /// Makes the client that `--socket`, `--fleet` and `--host` ask for.
    fn client(&self) -> Result<Client, Failure> {
        use Command::*;
        let refuse = |message| Err(usage(anyhow!("{message}")));
        if !self.fleet {
            if self.host.is_some() {
                return refuse("--host needs --fleet");
            }
            if matches!(self.command, Forget(_)) {
                return refuse("`forget` needs --fleet");
            }
            let sockets = match &self.socket {
                Some(socket) => vec![socket.clone()],
                None => presenced_client::paths::monitor_sockets(),
            };
            return Ok(Client::of_monitor(sockets));
        }
        match &self.command {
            Claim(_) if self.host.is_some() => {
                refuse("a claim is taken on this host, so it has no --host")
            }
            Release(_) if self.host.is_some() => {
                refuse("a claim is released on its holder's host, so it has no --host")
            }
            Forget(_) if self.host.is_some() => refuse("`forget` takes the host without --host"),
            List(_) | Check(_) | Wait(_) | Why(_) | Events(_) | Claim(_) | Release(_)
            | Forget(_) | Status(_) | Metrics(_) => {
                // clap also fills `socket` from PRESENCED_SOCKET, which names the monitor's socket
                // and not the fleet's.
                let variable = std::env::var_os("PRESENCED_SOCKET").map(PathBuf::from);
                let socket = self.socket.clone().filter(|socket| Some(socket) != variable.as_ref());
                Ok(Client::of_fleet(socket.unwrap_or_else(paths::fleet_socket), self.host.clone()))
            }
            _ => refuse("this command is for one host: run it there, without --fleet"),
        }
    }

    fn dispatch(self) -> Completion {
        let client = self.client()?;
        match self.command {
            Command::Run(args) => run::run(args, self.socket),
            Command::Sweep(args) => block_on(sweep::run(args)),
            Command::Discover(args) => discover::run(args),
            Command::Presets(args) => presets::run(args),
            Command::List(args) => block_on(list::run(&client, args)),
            Command::Check(args) => block_on(check::run(&client, args)),
            Command::Wait(args) => block_on(wait::run(&client, args)),
            Command::Why(args) => block_on(why::run(&client, args)),
            Command::Whoami(args) => block_on(whoami::run(&client, args)),
            Command::Ps(args) => block_on(ps::run(&client, args)),
            Command::KillOrphans(args) => block_on(kill_orphans::run(&client, args)),
            Command::Events(args) => block_on(events::run(&client, args, read_log)),
            Command::Claim(args) => block_on(claim::take(&client, args))?.run(),
            Command::Release(args) => block_on(release::run(&client, args)),
            Command::Claims(args) => block_on(claims::run(&client, args)),
            Command::Forget(args) => block_on(forget::run(&client, args)),
            Command::Reap(args) => block_on(reap::run(&client, args)),
            Command::Explain(args) => block_on(explain::run(&client, args)),
            Command::Status(args) => block_on(status::run(&client, args)),
            Command::Metrics(args) => block_on(metrics::run(&client, args)),
            Command::Doctor(args) => block_on(doctor::run(&client, args)),
        }
    }
}

/// Opens the log for `presenced events --state-dir`.
fn read_log(dir: &Path, since: u64) -> anyhow::Result<Option<events::StoredLog>> {
    let log = Log::open(dir)?;
    if log.is_absent() {
        return Ok(None);
    }
    Ok(Some(events::StoredLog {
        id: stored_log_id(dir),
        first_seq: log.first_seq(),
        batches: Box::new(log.history(since)),
    }))
}

/// Runs a command on this thread. Whenever the thread is about to sleep, it returns to real-time
/// priority if it has been given that, as in `presenced run`.
fn block_on<T>(command: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().on_thread_park(crate::sys::priority::rest);
    builder.build()?.block_on(command)
}

/// A closed pipe is no failure: `presenced events | head` has done its job when `head` exits.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}
