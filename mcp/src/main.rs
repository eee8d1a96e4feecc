//! `presenced-mcp`, an MCP server through which an agent sees its peers and takes turns with them.
//!
//! `tools.rs` describes the tools to the agent. `peers.rs` and `claims.rs` carry them out by asking the
//! monitor, and `own_agent.rs` ties this process's life to its agent's.

mod args;
mod claim_listing;
mod claimants;
mod claims;
mod own_agent;
mod parameters;
mod peers;
mod reply;
mod tools;

use std::{
    io::{Write, stderr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result};
use clap::Parser;
use presenced_client::{Client, paths};
use rmcp::{ServiceExt, service::ServerInitializeError, transport::stdio};

use crate::{args::Args, claims::Claims, own_agent::OwnAgent, peers::Peers, tools::Tools};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let client = Client::of_monitor(sockets(Args::parse()));
    let agent = Arc::new(OwnAgent::new(client.clone()));
    let claims = Arc::new(Claims::new(client.clone(), agent.clone()));
    let tools = Tools { peers: Peers::new(client, agent.clone()), claims: claims.clone() };

    let result = tokio::select! {
        result = serve(tools) => result,
        () = agent.exited() => Ok(()),
    };
    let message = match result {
        Err(error) => format!("{error:#}"),
        // The next holder is told how this process ended. A clean exit would say that the work was done.
        Ok(()) if claims.holds_any() => {
            "the agent has gone without releasing its claims".to_owned()
        }
        // Returning would wait for the thread that reads standard input, which may never end.
        Ok(()) => std::process::exit(0),
    };
    let _ = writeln!(stderr(), "presenced-mcp: {message}");
    std::process::exit(1);
}

/// Answers requests until standard input ends.
async fn serve(tools: Tools) -> Result<()> {
    match tools.serve(stdio()).await {
        Ok(server) => server.waiting().await.map(drop).context("the server has failed"),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(error).context("the client does not speak MCP"),
    }
}

fn sockets(args: Args) -> Vec<PathBuf> {
    if let Some(socket) = args.socket {
        return vec![socket];
    }
    let mut sockets = paths::monitor_sockets();
    // Some agent tools hide XDG_RUNTIME_DIR from their servers. This one must still find the monitor that
    // the user's shell finds, or their claims would not exclude each other.
    let uid = rustix::process::geteuid();
    if paths::runtime_dir().is_none() && !uid.is_root() {
        sockets.insert(0, paths::socket_in(format!("/run/user/{}", uid.as_raw()).into()));
    }
    sockets
}
