//! The arguments that several commands share, and the look-up that `check` and `wait` start with.

use std::io::{self, Write, stdout};

use presenced_api::reply::Session;
use presenced_client::{Client, Error, Refusal, Reply, SessionKey};

use crate::narrate;

#[derive(clap::Args)]
pub struct Common {
    /// As root or an observer, only this user's sessions
    #[arg(long)]
    pub(crate) uid: Option<u32>,
    /// Print the API's reply
    #[arg(long)]
    pub(crate) json: bool,
}

// The arguments of a command that is about one session. A doc comment would show in its help.
#[derive(clap::Args)]
pub struct Named {
    /// The session
    #[arg(value_name = "REGISTRY/ID", value_parser = parse_name)]
    pub(crate) name: SessionKey,
    #[command(flatten)]
    pub(crate) common: Common,
}

/// Reads a session's name, which is `REGISTRY/ID`.
pub fn parse_name(text: &str) -> Result<SessionKey, &'static str> {
    match text.split_once('/') {
        Some((registry, id)) if !registry.is_empty() && !id.is_empty() => {
            Ok(SessionKey::new(registry, id))
        }
        _ => Err("expected REGISTRY/ID, such as gentle-pi/a1"),
    }
}

impl Named {
    /// Returns `REGISTRY/ID`, safe to print.
    pub(crate) fn shown_name(&self) -> String {
        narrate::name(&self.name.registry, Some(&self.name.id))
    }

    /// Looks the session up. The inner error says that the server does not know the session, which
    /// is an answer and not a failure.
    pub(crate) async fn look_up(
        &self,
        client: &Client,
        generation: Option<u64>,
    ) -> Result<Result<Reply<Session>, Box<Refusal>>, Error> {
        let key = SessionKey { generation, uid: self.common.uid, ..self.name.clone() };
        match client.look_up(&key).await {
            Ok(reply) => Ok(Ok(reply)),
            Err(Error::Refused(refusal)) if refusal.code == "unknown-session" => Ok(Err(refusal)),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn print_session(&self, reply: &Reply<Session>) -> io::Result<()> {
        if self.common.json {
            stdout().write_all(&reply.json)
        } else {
            writeln!(stdout(), "{}", narrate::session(&reply.value))
        }
    }

    pub(crate) fn print_unknown(&self, refusal: &Refusal) -> io::Result<()> {
        if self.common.json {
            stdout().write_all(&refusal.json)
        } else {
            writeln!(stdout(), "{} is not known", self.shown_name())
        }
    }
}
