//! Sets up `presenced-fleet` from its arguments, runs it, and stops it on a signal or a fatal error.

use std::{io::Write, process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use arcstr::ArcStr;
use presenced_api::text::Escaped;
use presenced_fleet_core::Config;
use presenced_server::{ApiSocket, Audience, serve};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::{
    api,
    args::{Args, host_name},
    driver,
    etcd::{CredentialFiles, Credentials},
    fleet::Fleet,
    identity::Identity,
    monitor::Monitor,
    revision_file::RevisionFile,
};

const FAILED: u8 = 1;
const USAGE: u8 = 2;

pub fn execute(args: &Args) -> ExitCode {
    env_logger::Builder::from_env(
        env_logger::Env::new().filter_or("PRESENCED_LOG", "error,presenced=info"),
    )
    .format(|out, record| writeln!(out, "presenced-fleet: {}", Escaped(&record.args().to_string())))
    .init();
    match start(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err((code, error)) => {
            log::error!("{error:#}");
            code.into()
        }
    }
}

/// Runs the program. An error comes with the status to exit with.
fn start(args: &Args) -> Result<(), (u8, anyhow::Error)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| (FAILED, error.into()))?;
    let host = own_host_name(args).map_err(|error| (USAGE, error))?;
    let mut members: Vec<_> = args.etcd.iter().map(|url| url.trim().to_owned()).collect();
    // Shuffling spreads the hosts over the members.
    fastrand::shuffle(&mut members);
    let files = CredentialFiles::of(args);
    let credentials = files.read().map_err(|error| (USAGE, error))?;
    runtime.block_on(files.check(&credentials, &members)).map_err(|error| (USAGE, error))?;
    runtime.block_on(run(args, host, members, credentials)).map_err(|error| (FAILED, error))
}

fn own_host_name(args: &Args) -> Result<ArcStr> {
    if let Some(name) = &args.host {
        return Ok(name.as_str().into());
    }
    let name = host_name(&rustix::system::uname().nodename().to_string_lossy());
    Ok(name.context("the hostname will not do, so give --host")?.into())
}

async fn run(
    args: &Args,
    host: ArcStr,
    members: Vec<String>,
    credentials: Credentials,
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Each connection takes a descriptor, so the soft limit is raised to the hard one.
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: descriptors.maximum, ..descriptors };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised)?;
    let identity = Identity::open(&args.state_dir)?;
    let (revision_file, highest_revision) = RevisionFile::open(&args.state_dir)?;
    let socket = ApiSocket::bind(&args.socket, Audience::Everyone)?;
    let fleet = Arc::new(Fleet::new(Config {
        host,
        installation: identity.installation.clone(),
        registration: identity.registration.clone(),
        uid: rustix::process::geteuid().as_raw(),
        ttl: args.ttl,
        forget_after: args.forget_after.0,
        prefix: args.prefix.clone(),
        members: members.clone(),
        highest_revision,
        seed: fastrand::u64(..),
    }));
    let monitor = Monitor::new(args.monitor.clone(), args.ttl, fleet.clone());
    let credentials = watch::Sender::new(credentials);
    let files = CredentialFiles::of(args);
    // Dropping `stop` tells the server to finish its replies and return.
    let (stop, stopping) = watch::channel(());
    let mut server = tokio::spawn(serve(socket, api::routes(), fleet.clone(), stopping));
    log::info!("listening on {}, as the host {}", args.socket.display(), fleet.host);
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    // The lease is not revoked on a stop, so that a quick restart loses no claim.
    let result = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        error = driver::run(&fleet, credentials.subscribe(), monitor, &revision_file) => Err(error),
        never = files.follow(&credentials, &members) => match never {},
        failed = &mut server => return failed?,
    };
    fleet.stop();
    drop(stop);
    server.await?.and(result)
}
