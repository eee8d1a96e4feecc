//! The command line of `presenced-top`. `cargo xtask deb` also reads this file, for the manual page.

use std::path::PathBuf;

/// Show a host's agents, claims, deaths and orphans on one live screen
///
/// It only asks a running presenced monitor. If you tell it to kill a session's orphans, it signals them
/// with your own rights, as `presenced kill-orphans` does.
#[derive(clap::Parser)]
#[command(name = "presenced-top", version, after_long_help = KEYS)]
pub struct Args {
    /// The monitor's socket [default: the user's own, then /run/presenced/presenced.sock]
    #[arg(long, env = "PRESENCED_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// As root or an observer, only this user's sessions
    #[arg(long)]
    pub uid: Option<u32>,
}

const KEYS: &str = "Keys: the arrows, Page Up, Page Down, Home and End move; Tab goes to the next list; \
    Enter opens a session; k kills its orphans, after asking; / filters the agents; Esc goes back; q quits.";
