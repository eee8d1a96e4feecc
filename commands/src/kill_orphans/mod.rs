//! `presenced kill-orphans`, which ends the processes that dead sessions have left running.
//!
//! The monitor signals nobody. It lists the orphans and says which are spared, `presenced_core::KillPlan`
//! decides what to send, and this command sends that with its caller's rights.

mod target;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{Write, stdout},
    time::{Duration, Instant},
};

use anyhow::anyhow;
use presenced_api::{Period, Processes, TreeProcess, request::ProcessQuery};
use presenced_client::{Client, SessionKey};
use presenced_core::{KillPlan, KillSignal, KillStep, ListedOrphan, Moment, Process, Spared};

use self::target::Target;
use crate::{
    Completion, Exit, Failure,
    narrate::{self, text},
    options::parse_name,
    ps::INCOMPLETE,
};

const DEFAULT_TIMEOUT: &str = "5s";

/// The orphans are listed again after this long, or as soon as all that were signalled have exited.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("which").required(true).args(["name", "all"])))]
pub struct Args {
    /// The session whose orphans are killed
    #[arg(value_name = "REGISTRY/ID", value_parser = parse_name)]
    name: Option<SessionKey>,
    /// Kill the orphans of every session that has ended
    #[arg(long)]
    all: bool,
    /// Only those of the session that has this generation
    #[arg(long, value_name = "N")]
    generation: Option<u64>,
    /// Say what would be killed and spared, and send no signal
    #[arg(long)]
    dry_run: bool,
    /// Also kill those that are serving a client
    #[arg(long)]
    force: bool,
    /// The time between SIGTERM and SIGKILL
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_TIMEOUT)]
    timeout: Period,
    /// As root, only this user's sessions
    #[arg(long)]
    uid: Option<u32>,
    /// If this is set, no other process is signalled, whatever has become of it since it was spared.
    #[arg(skip)]
    only: Option<Targets>,
}

/// The processes that a dry run would kill.
#[derive(Clone, Default)]
pub struct Targets(BTreeSet<Process>);

impl Targets {
    pub fn count(&self) -> usize {
        self.0.len()
    }
}

impl Args {
    /// Returns the arguments for a dry run on exactly this session.
    pub fn dry_run_for(key: &SessionKey) -> Self {
        Self {
            name: Some(SessionKey::new(&key.registry, &key.id)),
            all: false,
            generation: key.generation,
            dry_run: true,
            force: false,
            timeout: DEFAULT_TIMEOUT.parse().expect("the default is a duration"),
            uid: key.uid,
            only: None,
        }
    }

    /// Returns the arguments that kill what such a dry run has shown, and nothing else.
    pub fn confirmed_for(key: &SessionKey, targets: Targets) -> Self {
        Self { dry_run: false, only: Some(targets), ..Self::dry_run_for(key) }
    }
}

/// A closed pipe must not leave the work half done, so an error in printing is ignored.
pub async fn run(client: &Client, args: Args) -> Completion {
    let (exit, _) = kill(client, args, &mut |line| drop(writeln!(stdout(), "{line}"))).await?;
    Ok(exit)
}

/// Does the command's work, and gives each line of its output to `print`. Returns the exit status, and
/// for a dry run what it would kill.
pub async fn kill(
    client: &Client,
    args: Args,
    print: &mut impl FnMut(String),
) -> Result<(Exit, Targets), Failure> {
    let client = client.for_user(args.uid);
    let (registry, id) = args.name.clone().map(|name| (name.registry, name.id)).unzip();
    let query = ProcessQuery { registry, id, generation: args.generation, orphans: true };
    if let Some(name) = &args.name {
        let key = SessionKey { generation: args.generation, ..name.clone() };
        refuse_unless_ended(&client, &key, &query).await?;
    }
    let mut plan = KillPlan::new(args.force, args.timeout.0, target::self_and_ancestors()?);
    let mut listing = list(&client, &query, args.only.as_ref()).await?;
    let mut signalled = BTreeSet::new();
    let mut survivors = Vec::new();
    if !args.dry_run {
        let began = Instant::now();
        survivors = loop {
            let orphans: Vec<_> = listing.processes.iter().map(|it| orphan(&it.process)).collect();
            match plan.step(&orphans, Moment::ZERO + began.elapsed()) {
                KillStep::Done { survivors } => break survivors,
                KillStep::Continue(signals) => {
                    send(&signals, &listing, &mut plan, &mut signalled, print);
                }
            }
            pause(&signalled, LONGEST_PAUSE.min(args.timeout.0)).await;
            listing = list(&client, &query, args.only.as_ref()).await?;
        };
        // The monitor stops listing a process before the kernel has freed its memory and its ports.
        if survivors.is_empty() {
            pause(&signalled, Duration::from_secs(5)).await;
        }
    }

    let mut targets = Targets::default();
    for process in listing.processes.iter().map(|listed| &listed.process) {
        let orphan = orphan(process);
        print(match &process.spared {
            _ if plan.is_own(&orphan) => line("spared", process, Some("it runs this command")),
            Some(reason) if !plan.is_target(&orphan) => line("spared", process, Some(reason)),
            _ if orphan.start.is_none() => {
                line("cannot kill", process, Some("it is another user's"))
            }
            _ if args.dry_run => {
                targets.0.extend(identity(process));
                line("would kill", process, None)
            }
            _ => line("survived:", process, None),
        });
    }
    if listing.processes.is_empty() && signalled.is_empty() {
        print("there are no orphans".to_owned());
    }
    if !listing.complete {
        log::warn!("{INCOMPLETE}");
    }
    let exit = if survivors.is_empty() { Exit::Yes } else { Exit::No };
    Ok((exit, targets))
}

/// Fails if the named session has not ended, or if its owner still runs.
async fn refuse_unless_ended(
    client: &Client,
    key: &SessionKey,
    query: &ProcessQuery,
) -> Result<(), Failure> {
    let session = match client.look_up(key).await {
        Ok(reply) => reply.value,
        // Orphans can outlast the ten minutes for which their session can be looked up.
        Err(error) if error.has_code("unknown-session") => return Ok(()),
        Err(error) => return Err(error.into()),
    };
    if !session.has_ended() {
        return Err(Failure(
            Exit::No,
            anyhow!("nothing is killed: {}", narrate::session(&session)),
        ));
    }
    let whole_tree = ProcessQuery { orphans: false, ..query.clone() };
    let listing = client.processes(&whole_tree).await?.value;
    let mut members = listing.processes.iter().map(|listed| &listed.process);
    if members.any(|process| Some(process.pid) == session.view.pid && !process.orphan) {
        let name = narrate::session_name(&session);
        return Err(Failure(
            Exit::No,
            anyhow!("nothing is killed: the owner of {name} still runs"),
        ));
    }
    Ok(())
}

async fn list(
    client: &Client,
    query: &ProcessQuery,
    only: Option<&Targets>,
) -> Result<Processes, Failure> {
    let mut listing = client.processes(query).await?.value;
    target::check_namespace(listing.pid_namespace)
        .map_err(|error| Failure(Exit::CannotTell, error))?;
    listing.processes.retain(|listed| listed.process.orphan);
    if let Some(Targets(only)) = only {
        listing
            .processes
            .retain(|listed| identity(&listed.process).is_some_and(|it| only.contains(&it)));
    }
    Ok(listing)
}

fn identity(process: &TreeProcess) -> Option<Process> {
    Some(Process { pid: process.pid, start: process.start_ticks? })
}

fn orphan(process: &TreeProcess) -> ListedOrphan {
    // A reason that a later release has added must spare the process too.
    let spared =
        process.spared.as_ref().map(|reason| reason.parse().unwrap_or(Spared::Unverifiable));
    ListedOrphan {
        generation: process.generation,
        pid: process.pid,
        start: process.start_ticks,
        spared,
    }
}

fn send(
    signals: &[(Process, KillSignal)],
    listing: &Processes,
    plan: &mut KillPlan,
    signalled: &mut BTreeSet<Process>,
    print: &mut impl FnMut(String),
) {
    let by_pid: BTreeMap<_, _> =
        listing.processes.iter().map(|it| (it.process.pid, &it.process)).collect();
    for &(process, signal) in signals {
        let listed = by_pid[&{ process.pid }];
        match Target(process).signal(signal) {
            Ok(true) if signal == KillSignal::Term => print(line("sent SIGTERM to", listed, None)),
            Ok(true) => print(line("sent SIGKILL to", listed, None)),
            Ok(false) => continue,
            Err(error) => {
                print(line("cannot signal", listed, Some(&error.to_string())));
                plan.note_refused(process);
                continue;
            }
        }
        signalled.insert(process);
    }
}

/// Waits until all that have been signalled have exited, or for `limit`.
async fn pause(signalled: &BTreeSet<Process>, limit: Duration) {
    let began = Instant::now();
    tokio::time::sleep(SHORTEST_PAUSE).await;
    for &process in signalled {
        while !Target(process).has_exited() && began.elapsed() < limit {
            tokio::time::sleep(SHORTEST_PAUSE).await;
        }
    }
}

/// Returns one line of output about a process.
fn line(action: &str, process: &TreeProcess, reason: Option<&str>) -> String {
    let name = narrate::process(Some(process.pid), process.comm.as_deref()).unwrap_or_default();
    let session = narrate::name(&process.registry, Some(&process.id));
    let reason = reason.map_or(String::new(), |reason| format!(": {}", text(reason)));
    format!("{action} {name} of {session}{reason}")
}
