//! `presenced --fleet forget`, which retires a host that is lost.

use presenced_client::Client;

use crate::{Completion, Exit};

#[derive(clap::Args)]
pub struct Args {
    /// The host, as `presenced --fleet status` names it
    #[arg(value_name = "HOST", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
}

pub async fn run(client: &Client, args: Args) -> Completion {
    client.forget_host(&args.name).await?;
    Ok(Exit::Yes)
}
