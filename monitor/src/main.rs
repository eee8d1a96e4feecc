use std::process::ExitCode;

use clap::Parser;
use presenced::cli::Cli;

fn main() -> ExitCode {
    // In any build, as a monitor that has lost a thread must not go on.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    Cli::parse().execute()
}
