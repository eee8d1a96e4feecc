use std::process::ExitCode;

use clap::Parser;
use presenced::cli::Cli;

fn main() -> ExitCode {
    Cli::parse().execute()
}
