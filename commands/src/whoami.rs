//! `presenced whoami`, which tells a hook or a script under which agent it runs.

use std::io::{Write, stdout};

use presenced_client::Client;

use crate::{Completion, Exit, narrate};

#[derive(clap::Args)]
pub struct Args {
    /// Print the API's reply, which also has the pid to give to `claim --pid`
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, args: Args) -> Completion {
    let reply = client.whoami().await?;
    if args.json {
        stdout().write_all(&reply.json)?;
    }
    let Some(session) = &reply.value.session else {
        log::warn!("neither this process nor any of its ancestors has a session");
        return Ok(Exit::No);
    };
    if !args.json {
        writeln!(stdout(), "{}", narrate::session_name(session))?;
    }
    Ok(Exit::Yes)
}
