//! `presenced explain`, which says which registry covers a file and why the file is still there. It
//! asks the running monitor, or with `--config` makes a dry run of its own.

use std::{
    io::{self, Write, stdout},
    path::{Path, PathBuf},
};

use presenced_api::{
    reply::Explanation,
    text::{Escaped, json_line},
};
use presenced_client::Reply;
use tokio::sync::Semaphore;

use super::{Client, Completion, Exit, Failure, narrate, sweep};
use crate::config::ConfigArgs;

#[derive(clap::Args)]
pub struct Args {
    /// A record, a socket or a companion
    path: PathBuf,

    /// Judge by this configuration instead of asking the monitor. Nothing is removed
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Print the API's reply
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, args: Args) -> Completion {
    let path = std::path::absolute(&args.path)?;
    let mut reply = ask(client, &args, &path).await?;
    // A filesystem that hangs for the monitor would hang this command too.
    let may_touch_path = reply.value.stalled.is_empty();
    // A registry may know the file by its path without symlinks or `..`.
    if may_touch_path
        && reply.value.registries.is_empty()
        && let Some(real) = resolve_parent(&path)
        && real != path
    {
        reply = ask(client, &args, &real).await?;
    }

    if args.json {
        stdout().write_all(&reply.json)?;
    } else {
        let stat_error = if may_touch_path { path.symlink_metadata().err() } else { None };
        print(&reply.value, stat_error)?;
    }
    if !reply.value.registries.is_empty() {
        Ok(Exit::Yes)
    } else if reply.value.stalled.is_empty() {
        Ok(Exit::No)
    } else {
        Ok(Exit::CannotTell)
    }
}

/// Resolves every part of the path but the last.
fn resolve_parent(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

fn print(explanation: &Explanation, stat_error: Option<io::Error>) -> io::Result<()> {
    let mut out = stdout().lock();
    match stat_error {
        Some(error) => writeln!(out, "{}: {error}", Escaped(&explanation.path))?,
        None => writeln!(out, "{}", Escaped(&explanation.path))?,
    }
    for found in &explanation.registries {
        writeln!(out, "  registry: {}, as a {}", Escaped(&found.registry), Escaped(&found.kind))?;
        if let Some(session) = &found.session {
            writeln!(out, "  session: {}", narrate::session(session))?;
        }
        for line in &found.evidence {
            writeln!(out, "  {}", Escaped(line))?;
        }
        match &found.kept {
            Some(reason) => writeln!(out, "  why: {} [{}]", Escaped(&found.why), Escaped(reason))?,
            None => writeln!(out, "  why: {}", Escaped(&found.why))?,
        }
    }
    for name in &explanation.stalled {
        let name = Escaped(name);
        writeln!(out, "  the registry {name} cannot say, because a filesystem is stalled")?;
    }
    if explanation.registries.is_empty() && explanation.stalled.is_empty() {
        writeln!(out, "  no registry covers this file, so presenced never touches it")?;
    }
    Ok(())
}

/// Asks the running monitor, or with `--config` a monitor that is started just for this question.
async fn ask(client: &Client, args: &Args, path: &Path) -> Result<Reply<Explanation>, Failure> {
    if args.config.is_none() {
        return Ok(client.explain(path).await?);
    }
    let watched = ConfigArgs { config: args.config.clone(), ..ConfigArgs::default() };
    let dry_run = true;
    let monitor = sweep::start_once(&watched, dry_run)?;
    let all_users = None;
    monitor.scanned(all_users).await;
    let one_walk_at_a_time = Semaphore::new(1).into();
    let explained = monitor.explain(path.into(), all_users, one_walk_at_a_time).await;
    monitor.stop().await;
    // Going through JSON gives exactly the reply that a running monitor would send.
    let json = json_line(&explained);
    Ok(Reply { value: serde_json::from_str(&json)?, json: json.into(), log: None })
}
