//! `presenced list`, which prints sessions as a table. A terminal gets the one in `overview.rs`. A pipe
//! gets the columns here, which scripts rely on.

mod entry;
pub mod fit;
mod overview;

use std::io::{self, Write, stdout};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use presenced_api::{State, reply::Session};
use presenced_client::{Client, Server};
use strum::VariantNames;

pub use self::entry::Entry;
use crate::{
    Common, Completion, Exit,
    narrate::{self, text_or_dash},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only sessions of this registry
    #[arg(long, value_name = "NAME")]
    registry: Option<String>,
    /// Only sessions in this state [default: alive and indeterminate]
    #[arg(long, value_parser = state_parser())]
    state: Option<State>,
    #[command(flatten)]
    common: Common,
}

fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::VARIANTS).try_map(|name| name.parse::<State>())
}

pub async fn run(client: &Client, args: Args) -> Completion {
    let client = client.for_user(args.common.uid);
    let reply = client.list(args.registry.as_deref(), args.state).await?;
    if args.common.json {
        stdout().write_all(&reply.json)?;
    } else if let Some(width) = terminal_width() {
        overview::print(&client, &reply.value.sessions, width).await?;
    } else {
        print_table(&reply.value.sessions, client.server())?;
    }
    Ok(Exit::Yes)
}

/// Returns `None` unless standard output is a terminal.
fn terminal_width() -> Option<usize> {
    match rustix::termios::tcgetwinsize(stdout()).ok()?.ws_col {
        // A terminal that nobody has given a size, such as a serial line, has the traditional one.
        0 => Some(80),
        columns => Some(columns.into()),
    }
}

/// A column's title, and the function that gives a session's cell in it.
type Column = (&'static str, fn(&Session) -> String);

const USUAL_COLUMNS: [Column; 7] = [
    ("SESSION", narrate::session_name),
    ("STATE", |session| <&str>::from(session.view.state).to_owned()),
    ("UID", |session| session.view.uid.to_string()),
    ("PID", |session| text_or_dash(session.view.pid)),
    ("COMMAND", |session| text_or_dash(session.view.comm.as_ref())),
    ("FOR", |session| narrate::age(Some(session.view.since))),
    ("REASON", |session| text_or_dash(session.view.reason.as_ref())),
];

/// The columns that are usually empty appear only when some session has a value for them.
fn print_table(sessions: &[Session], server: Server) -> io::Result<()> {
    let mut columns: Vec<Column> = Vec::new();
    if server == Server::Fleet || sessions.iter().any(|session| session.host.is_some()) {
        columns.push(("HOST", |session| text_or_dash(session.host.as_ref())));
    }
    columns.extend(USUAL_COLUMNS);
    if sessions.iter().any(|session| session.unresponsive.is_some()) {
        columns.push(("UNRESPONSIVE", |session| text_or_dash(session.unresponsive.as_ref())));
    }
    if sessions.iter().any(|session| session.outcome.is_some()) {
        columns.push(("OUTCOME", |session| text_or_dash(session.outcome.as_ref())));
    }
    if sessions.iter().any(|session| session.view.meta.is_some()) {
        columns
            .push(("META", |session| text_or_dash(session.view.meta.as_ref().map(narrate::meta))));
    }
    let titles = columns.iter().map(|(title, _)| *title);
    let rows = sessions.iter().map(|session| columns.iter().map(move |(_, cell)| cell(session)));
    narrate::table(titles, rows)
}
