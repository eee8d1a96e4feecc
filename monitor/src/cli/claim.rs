//! `presenced claim`: the process that holds the claim becomes the command, pid and all.

use std::{
    ffi::OsString, io::ErrorKind, os::unix::process::CommandExt, path::PathBuf, process::Command,
};

use anyhow::anyhow;
use hyper::Method;
use serde_json::{Value, json};

use super::{
    Completion, Exit, Failure,
    client::{Client, RETRY, Route},
};
use crate::config::LOCAL;

#[derive(clap::Args)]
pub struct Args {
    /// The claim's id, exclusive among this user's processes
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,

    /// If it is held, wait for the holder to end
    #[arg(long)]
    wait: bool,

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

pub async fn run(client: &Client, args: Args) -> Completion {
    let route = Route::new("/v1/sessions").segment(LOCAL).segment(&args.name);
    let endpoint = args.endpoint.map(std::path::absolute).transpose()?;
    let body =
        json!({ "endpoint": serde_json::to_value(endpoint)?, "meta": args.meta }).to_string();
    let mut has_waited = false;
    let claim = loop {
        let answer = match client.call(Method::PUT, &route, body.clone()).await {
            Err(Failure(Exit::CannotTell, _)) if has_waited => {
                tokio::time::sleep(RETRY).await;
                continue;
            }
            other => other?,
        };
        if !(args.wait && answer.is("held")) {
            let context = format!("cannot claim {LOCAL}/{}", args.name);
            break answer
                .success()
                .map_err(|Failure(exit, error)| Failure(exit, error.context(context)))?;
        }
        let holder = &answer.json["holder"];
        client
            .wait_for_end(&route.clone().param("uid", Some(holder["uid"].to_string())), holder)
            .await?;
        has_waited = true;
    };
    let mut command = Command::new(&args.command[0]);
    let error = command
        .args(&args.command[1..])
        .env("PRESENCED_GENERATION", claim.json["generation"].to_string())
        .exec();
    let exit =
        if error.kind() == ErrorKind::NotFound { Exit::NoSuchCommand } else { Exit::CannotExecute };
    Err(Failure(exit, anyhow!("cannot run {}: {error}", args.command[0].display())))
}
