use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    presenced_fleet::Args::parse().execute()
}
