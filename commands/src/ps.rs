//! `presenced ps`, which prints the processes in sessions' trees. A *tree* is a session's owner with all
//! of its descendants, and an *orphan* is one of those that still runs after the owner has exited.

use std::io::{self, IsTerminal, Write, stdout};

use presenced_api::{ListedProcess, TreeProcess, request::ProcessQuery};
use presenced_client::{Client, SessionKey};

use crate::{
    Common, Completion, Exit,
    narrate::{self, text_or_dash},
    options::parse_name,
};

/// A terminal gets this many characters of a command line.
const COMMAND_WIDTH: usize = 80;

pub(crate) const INCOMPLETE: &str = "some processes may be missing: a tree is complete only if `tree` is on and eBPF has seen every fork";

#[derive(clap::Args)]
pub struct Args {
    /// Only the processes of this session [default: of all that have a tree]
    #[arg(value_name = "REGISTRY/ID", value_parser = parse_name)]
    name: Option<SessionKey>,
    /// Only those that have outlived their session's owner
    #[arg(long)]
    orphans: bool,
    #[command(flatten)]
    common: Common,
}

pub async fn run(client: &Client, args: Args) -> Completion {
    let (registry, id) = args.name.map(|name| (name.registry, name.id)).unzip();
    let query = ProcessQuery { registry, id, generation: None, orphans: args.orphans };
    let reply = client.for_user(args.common.uid).processes(&query).await?;
    if args.common.json {
        stdout().write_all(&reply.json)?;
        return Ok(Exit::Yes);
    }
    print_table(&reply.value.processes)?;
    if !reply.value.complete {
        log::warn!("{INCOMPLETE}");
    }
    Ok(Exit::Yes)
}

fn print_table(processes: &[ListedProcess]) -> io::Result<()> {
    let width = if stdout().is_terminal() { COMMAND_WIDTH } else { usize::MAX };
    let rows = processes.iter().map(|ListedProcess { process, command, .. }| {
        let listening = process.listening.as_ref().filter(|addresses| !addresses.is_empty());
        let command = command.as_ref().or(process.comm.as_ref());
        [
            narrate::name(&process.registry, Some(&process.id)),
            process.pid.to_string(),
            text_or_dash(process.ppid),
            text_or_dash(process.uid),
            text_or_dash(process.rss_bytes.map(narrate::bytes)),
            state(process),
            text_or_dash(listening.map(|addresses| addresses.join(","))),
            text_or_dash(command.map(|command| String::from_iter(command.chars().take(width)))),
        ]
    });
    narrate::table(
        ["SESSION", "PID", "PPID", "UID", "MEMORY", "STATE", "LISTENING", "COMMAND"],
        rows,
    )
}

fn state(process: &TreeProcess) -> String {
    let mut words = Vec::new();
    if process.orphan {
        words.push("orphan");
    }
    words.extend(process.spared.as_deref());
    text_or_dash(Some(words.join(",")).filter(|state| !state.is_empty()))
}
