//! `presenced run`, which runs the monitor in the foreground until SIGTERM or SIGINT.
//!
//! The order of the start matters. The *sources*, which are the kernel's ways to report a death
//! (eBPF probes, pidfds and inotify), need capabilities that the monitor then drops. Threads are
//! started only after that, because each keeps the capabilities that it began with.
//!
//! The API listens at once. systemd is told that the monitor is ready only after the *first scan*,
//! which judges the files that already exist. SIGHUP reloads the configuration.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use presenced_api::{Event, label};
use presenced_server::{ApiSocket, Audience};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use super::{Completion, Exit, block_on, home_directories, journald::JournaldForwarder, usage};
use crate::{
    api,
    config::{Config, ConfigArgs, paths},
    driver::Services,
    events::{EventStore, note_boot},
    evidence::{HOST, Host, is_at_least},
    monitor::{Handle, Monitor},
    pool::is_making_progress,
    process_finder::ProcessFinder,
    registry::provenance::KNOWN_BOOTS,
    sources::{Source, Sources},
    sys::{identity, priority, raw, waker::Waker},
    trees::Trees,
};

/// While a start, a reload or a stop makes progress, systemd is asked each second to wait this much
/// longer.
const TIMEOUT_EXTENSION: Duration = Duration::from_secs(30);
/// A skipped eBPF probe is rare, and checking each second would be a third of an idle monitor's work.
const DROP_CHECK_PERIOD: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    watched: ConfigArgs,

    /// Where the event log and the sessions are kept [default: /var/lib/presenced, or its XDG equivalent]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// Judge and log, but remove nothing
    #[arg(long)]
    dry_run: bool,

    /// Also send deaths and other notable events to systemd's journal, or if there is none, to standard error
    #[arg(long)]
    log_events: bool,

    /// Use only these sources and `probe`, and fail if one cannot start [default: all that work here]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    sources: Option<Vec<Source>>,
}

pub fn run(args: Args, socket: Option<PathBuf>) -> Completion {
    let config = Config::load(&args.watched).map_err(usage)?;
    let state_dir = match &args.state_dir {
        Some(dir) => dir.clone(),
        None => paths::state_dir().map_err(usage)?,
    };
    let socket_path = match socket {
        Some(path) => path,
        None => paths::socket().map_err(usage)?,
    };
    for dir in &args.watched.dirs {
        if !dir.exists() {
            log::warn!("{} does not exist; it will be watched once it does", dir.display());
        }
    }
    Host::check_proc()?;
    raw::map_large_buffers();
    // Each session can take a descriptor, so the soft limit is raised to the hard one.
    let descriptors = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors })?;
    block_on(serve_until_stopped(args, config, &state_dir, socket_path))
}

async fn serve_until_stopped(
    args: Args,
    config: Config,
    state_dir: &Path,
    socket_path: PathBuf,
) -> Completion {
    // The handlers come first, so that a signal during the start waits for the loop below.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    // With a handler, a write past the limit on file size fails instead of killing the monitor.
    let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;

    let audience = if identity::is_root() { Audience::Everyone } else { Audience::OwnUser };
    let socket = ApiSocket::bind(&socket_path, audience)?;
    let event_store = Arc::new(EventStore::open(state_dir, config.settings.limits)?);
    KNOWN_BOOTS.get_or_init(|| note_boot(state_dir));
    let sources =
        Arc::new(Sources::start(args.sources.as_deref(), config.settings.limits.ring_bytes)?);
    // Before Linux 5.19, `unprivileged_bpf_disabled` also forbids the use of a map that is open.
    let keeps_bpf = sources.probes.is_some() && !is_at_least(5, 19);
    identity::drop_capabilities(keeps_bpf)?;

    event_store.start()?;
    let journald =
        if args.log_events { Some(JournaldForwarder::start(event_store.clone())?) } else { None };
    log_started_event(&event_store, &sources, args.dry_run);
    let services = Services {
        trees: Trees::new(
            event_store.clone(),
            sources.clone(),
            Some(&std::path::absolute(state_dir)?),
        ),
        finder: ProcessFinder::new(sources.clone()),
        event_store,
        sources,
        hang_state: Arc::default(),
        runtime: tokio::runtime::Handle::current(),
        dry_run: args.dry_run,
        is_one_pass: false,
    };
    let monitor = Arc::new(Monitor::start(services, config)?);

    // Dropping `stop_server` tells the server to finish its replies and return.
    let (stop_server, server_must_stop) = watch::channel(());
    let routes = api::routes(monitor.clone());
    let mut server =
        tokio::spawn(presenced_server::serve(socket, routes, monitor.clone(), server_must_stop));
    tokio::spawn(check_for_drops(monitor.services.sources.clone(), Waker::new()?));
    let (request_reload, reload_requests) = watch::channel(());
    tokio::spawn(announce_when_ready(monitor.clone(), socket_path));
    if args.watched.is_empty() {
        let watched: Vec<String> = monitor.names().iter().map(|name| name.to_string()).collect();
        let thread = std::thread::Builder::new().name("preset-hint".into());
        thread.spawn(move || home_directories::mention_unwatched_agents(&watched))?;
    }
    tokio::spawn(reload_on_request(monitor.clone(), args.watched, reload_requests));
    if let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::spawn(feed_watchdog(monitor.clone(), limit / 3));
    }

    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => request_reload.send_replace(()),
            // The server has not been told to stop, so it can only have failed.
            result = &mut server => {
                result??;
                return Ok(Exit::No);
            }
        }
    }

    // The server stops after the event store, so that subscribers get the last events.
    notify(&[NotifyState::Stopping]);
    extending_systemd_timeout(monitor.stop()).await;
    monitor.services.event_store.close();
    drop(stop_server);
    server.await??;
    if let Some(journald) = journald {
        journald.finish().await;
    }
    Ok(Exit::Yes)
}

fn log_started_event(event_store: &EventStore, sources: &Sources, dry_run: bool) {
    let started = Event::Started {
        version: label(env!("CARGO_PKG_VERSION")),
        boot_id: HOST.boot_id.clone(),
        sources: sources.active().into_iter().map(label).collect(),
        dry_run,
    };
    event_store.lock().note(None, &started);
}

/// Tells systemd's watchdog at each `period` that the monitor works.
///
/// Every thread needs the event store's lock, so taking it shows that none is stuck while holding
/// it. A disk that hangs does not stop these messages. The monitor still removes dead sessions'
/// files then, and a restart would put an end to that.
async fn feed_watchdog(monitor: Arc<Monitor>, period: Duration) {
    loop {
        drop(monitor.services.event_store.lock());
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(period).await;
    }
}

/// Polls the eBPF probes' counters, because the kernel wakes nobody when it drops a report.
///
/// `waker` names the one thread that need not be woken for a recovered report. It belongs to no
/// worker, so every worker that gets such a report is woken.
async fn check_for_drops(sources: Arc<Sources>, waker: Arc<Waker>) {
    let Some(probes) = &sources.probes else { return };
    loop {
        tokio::time::sleep(DROP_CHECK_PERIOD).await;
        probes.check_for_drops(&waker);
    }
}

/// Runs `work`, and keeps systemd from timing out for as long as the monitor's threads make
/// progress.
async fn extending_systemd_timeout<T>(work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        match tokio::time::timeout(Duration::from_secs(1), &mut work).await {
            Ok(done) => return done,
            Err(_) if is_making_progress() => {
                notify(&[NotifyState::ExtendTimeoutUsec(TIMEOUT_EXTENSION.as_micros() as u32)])
            }
            Err(_) => {}
        }
    }
}

/// Reloads the configuration after each SIGHUP. Any number of signals during a reload cause one
/// more.
async fn reload_on_request(
    monitor: Arc<Monitor>,
    watched: ConfigArgs,
    mut requests: watch::Receiver<()>,
) {
    while requests.changed().await.is_ok() {
        reload(&monitor, &watched).await;
    }
}

/// Waits for the first scan, logs what is being watched, and tells systemd that the monitor is
/// ready.
async fn announce_when_ready(monitor: Arc<Monitor>, socket: PathBuf) {
    extending_systemd_timeout(monitor.scanned(None)).await;
    monitor.report_stalls();
    raw::release_memory();
    let sources: Vec<&str> =
        monitor.services.sources.active().into_iter().map(Into::into).collect();
    log::info!(
        "watching {} with {}; listening on {}",
        monitor.names().join(", "),
        sources.join(", "),
        socket.display()
    );
    let has_sessions = monitor.services.event_store.lock().table.rows(None).next().is_some();
    if !has_sessions && !monitor.registries().iter().any(Handle::found_configured_directory) {
        log::info!(
            "nothing that is watched exists yet: `presenced discover` finds what there is on this host"
        );
    }
    // This thread serves the API, whose replies must not wait behind a dying process.
    priority::enable();
    notify(&[NotifyState::Ready]);
}

/// Reads the configuration again and applies it. A bad one is logged, and changes nothing.
async fn reload(monitor: &Monitor, watched: &ConfigArgs) {
    let mut states = vec![NotifyState::Reloading];
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        states.push(now);
    }
    notify(&states);
    let load_and_apply = async { monitor.reload(Config::load(watched)?).await };
    // A success gives the names of the registries whose threads are stuck in a filesystem.
    match extending_systemd_timeout(load_and_apply).await {
        Ok(stalled) if stalled.is_empty() => log::info!("reloaded the configuration"),
        Ok(stalled) => log::warn!(
            "the new configuration is in force, except in the stalled {}, which will take it up on waking",
            stalled.join(", ")
        ),
        Err(error) => {
            log::error!("the old configuration stays in force, because the new one is bad:");
            for line in format!("{error:#}").lines() {
                log::error!("  {line}");
            }
        }
    }
    notify(&[NotifyState::Ready]);
}

/// Sends these states to systemd. It does nothing if the monitor was not started by systemd.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        log::debug!("cannot notify the service manager: {error}");
    }
}
