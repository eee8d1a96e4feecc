//! `presenced release`, which gives a claim up while its holder still runs.

use anyhow::{Context, Result, bail, ensure};
use presenced_api::{FLEET, request::ReleaseQuery};
use presenced_client::{Client, Server, SessionKey};

use crate::{Completion, Exit, claim::target::TargetArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Only if this process holds it
    #[arg(long, conflicts_with = "generation")]
    pid: Option<u32>,
    /// Only if its holder has this fencing token
    #[arg(long, value_name = "N")]
    generation: Option<u64>,
    /// As root, this user's claim
    #[arg(long)]
    uid: Option<u32>,
}

pub async fn run(client: &Client, args: Args) -> Completion {
    let id = args.target.resolve(client)?.id;
    let client = client.for_user(args.uid);
    let released = release(&client, &id, &args).await;
    released.with_context(|| format!("cannot release {}/{id}", client.claim_registry()))?;
    Ok(Exit::Yes)
}

async fn release(client: &Client, id: &str, args: &Args) -> Result<()> {
    let Args { pid, generation, .. } = *args;
    let any = pid.is_none() && generation.is_none();
    let mut which = ReleaseQuery { generation, pid, ticket: None, any };
    // The fleet releases a claim only by its generation.
    if client.server() == Server::Fleet && generation.is_none() {
        let uid = args.uid.unwrap_or(rustix::process::geteuid().as_raw());
        let key = SessionKey {
            registry: FLEET.into(),
            id: id.into(),
            uid: Some(uid),
            ..SessionKey::default()
        };
        let holder = client.look_up(&key).await?.value;
        ensure!(!holder.has_ended(), "nobody holds it");
        ensure!(pid.is_none() || pid == holder.view.pid, "another process holds it");
        which =
            ReleaseQuery { generation: Some(holder.view.generation), ..ReleaseQuery::default() };
    }
    match client.release(id, which).await {
        Err(error) if error.has_code("unknown-session") => bail!("nobody holds it"),
        Err(error) if error.has_code("held") => bail!("that is not its holder: {error}"),
        released => Ok(released?),
    }
}
