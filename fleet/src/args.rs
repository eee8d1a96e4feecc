//! The command line of `presenced-fleet`. `cargo xtask deb` compiles this file on its own to make
//! the manual page, so it must not use the rest of the crate.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use presenced_api::{FLEET_SOCKET, Period, SYSTEM_SOCKET};

/// etcd grants no shorter lease.
const SHORTEST_TTL: Duration = Duration::from_secs(2);

/// Share this host's sessions with others through etcd, and serve the API for all of them
///
/// It runs without root, as one of the monitor's observers. Ask it with `presenced --fleet`.
#[derive(clap::Parser)]
#[command(name = "presenced-fleet", version, after_long_help = EXIT_STATUS)]
pub struct Args {
    /// The client URLs of etcd's members, separated by commas
    #[arg(long, value_name = "URL", value_delimiter = ',', required = true)]
    pub etcd: Vec<String>,

    /// This host's name, which no other may have [default: its hostname]
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    pub host: Option<String>,

    /// Where the fleet's keys are in etcd
    #[arg(long, default_value = "/presenced")]
    pub prefix: String,

    /// How long this host may be silent before it is unreachable, and loses its claims
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_ttl)]
    pub ttl: Duration,

    /// How long an unreachable host's sessions are kept
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    pub forget_after: Period,

    /// The socket of this host's monitor
    #[arg(long, value_name = "SOCKET", env = "PRESENCED_SOCKET", default_value = SYSTEM_SOCKET)]
    pub monitor: PathBuf,

    /// Where to listen
    #[arg(long, value_name = "PATH", env = "PRESENCED_FLEET_SOCKET", default_value = FLEET_SOCKET)]
    pub socket: PathBuf,

    /// Where this host keeps its identity, and the highest revision of etcd that it has seen
    #[arg(long, value_name = "DIR", default_value = "/var/lib/presenced-fleet")]
    pub state_dir: PathBuf,

    /// The authority of etcd's certificates, as PEM. An https URL needs it
    #[arg(long, value_name = "FILE")]
    pub cacert: Option<PathBuf>,

    /// This host's client certificate, as PEM
    #[arg(long, value_name = "FILE", requires_all = ["key", "cacert"])]
    pub cert: Option<PathBuf>,

    /// Its private key, as PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,

    /// The etcd user to log in as
    #[arg(long, value_name = "NAME", requires = "password_file")]
    pub user: Option<String>,

    /// The file that has that user's password
    #[arg(long, value_name = "FILE", requires = "user")]
    pub password_file: Option<PathBuf>,
}

const EXIT_STATUS: &str = "Exit status: 0 after SIGTERM or SIGINT; 1 if it cannot go on, as when \
    another host has its name; 2 a usage error. It waits for a monitor or an etcd that is absent.";

/// Checks a host's name, which goes into etcd's keys and into metric labels.
pub fn host_name(name: &str) -> Result<String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    ensure!(
        is_plain && (1..=253).contains(&name.len()),
        "a host's name is 1 to 253 letters, digits, dots, hyphens and underscores"
    );
    Ok(name.to_owned())
}

fn parse_ttl(text: &str) -> Result<Duration> {
    let Period(ttl) = text.parse()?;
    ensure!(ttl >= SHORTEST_TTL && ttl.subsec_nanos() == 0, "a lease is 2 or more whole seconds");
    Ok(ttl)
}
