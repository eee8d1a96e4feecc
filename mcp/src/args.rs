//! The command line of `presenced-mcp`. `cargo xtask deb` also reads this file, for the manual page.

use std::path::PathBuf;

/// Let an agent see its peers and take turns with them, through MCP
///
/// An agent tool starts this server, and speaks the Model Context Protocol to it on standard input and
/// output. The server only asks a running presenced monitor, and has no tool that kills. Its claims end
/// when it exits, which it does when its input ends or its agent exits.
#[derive(clap::Parser)]
#[command(name = "presenced-mcp", version)]
pub struct Args {
    /// The monitor's socket [default: the user's own, then /run/presenced/presenced.sock]
    #[arg(long, env = "PRESENCED_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
}
