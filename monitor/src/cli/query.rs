//! The commands that are one request each: `list`, `status`, `check`, `wait` and `reap`.

use std::{
    io::{Write, stdout},
    time::Duration,
};

use anyhow::anyhow;
use hyper::Method;
use serde_json::Value;

use super::{
    Completion, Exit, Failure,
    client::{ApiResponse, Client, Route},
    narrate::{self, age, table, text},
};
use crate::{config::Period, events::State, text::Inert};

#[derive(clap::Args)]
pub struct List {
    /// Only sessions of this registry
    #[arg(long, value_name = "NAME")]
    registry: Option<String>,
    /// Only sessions in this state [default: alive and indeterminate]
    #[arg(long)]
    state: Option<State>,
    #[command(flatten)]
    common: Status,
}

#[derive(clap::Args)]
pub struct Status {
    /// As root, only this user's sessions
    #[arg(long)]
    uid: Option<u32>,
    /// Print the API's reply
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Check {
    /// The session
    #[arg(value_name = "REGISTRY/ID", value_parser = split_name)]
    name: (String, String),
    #[command(flatten)]
    common: Status,
}

#[derive(clap::Args)]
pub struct Wait {
    #[command(flatten)]
    session: Check,
    /// Give up after this long, such as 30s or 5m, and exit 3
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Period>,
}

fn split_name(text: &str) -> Result<(String, String), &'static str> {
    let parts =
        text.split_once('/').filter(|(registry, id)| !registry.is_empty() && !id.is_empty());
    parts
        .map(|(registry, id)| (registry.to_owned(), id.to_owned()))
        .ok_or("expected REGISTRY/ID, such as gentle-pi/a1")
}

impl Status {
    fn narrow(&self, route: Route) -> Route {
        route.param("uid", self.uid.map(|uid| uid.to_string()))
    }

    fn print(
        &self,
        answer: &ApiResponse,
        for_people: impl FnOnce(&Value) -> std::io::Result<()>,
    ) -> Completion {
        if self.json { stdout().write_all(&answer.text) } else { for_people(&answer.json) }?;
        Ok(Exit::Yes)
    }
}

impl Check {
    fn route(&self) -> Route {
        Route::new("/v1/sessions").segment(&self.name.0).segment(&self.name.1)
    }

    fn print(&self, answer: &ApiResponse) -> Completion {
        self.common.print(answer, |session| match answer.is("unknown-session") {
            true => {
                writeln!(stdout(), "{}/{} is not known", Inert(&self.name.0), Inert(&self.name.1))
            }
            false => writeln!(stdout(), "{}", narrate::session(session)),
        })
    }

    async fn look_up(&self, client: &Client) -> Result<ApiResponse, Failure> {
        let answer = client.get(&self.common.narrow(self.route())).await?;
        if answer.is("unknown-session") { Ok(answer) } else { answer.success() }
    }
}

pub async fn list(client: &Client, args: List) -> Completion {
    let route = Route::new("/v1/sessions")
        .param("registry", args.registry)
        .param("state", args.state.map(<&str>::from));
    args.common.print(&client.get(&args.common.narrow(route)).await?.success()?, |list| {
        let rows = list["sessions"].as_array().into_iter().flatten().map(|session| {
            let [state, uid, pid, comm, reason] =
                ["state", "uid", "pid", "comm", "reason"].map(|f| text(&session[f]));
            [narrate::name(session), state, uid, pid, comm, age(&session["since"]), reason]
        });
        table(["SESSION", "STATE", "UID", "PID", "COMMAND", "FOR", "REASON"], rows)
    })
}

pub async fn status(client: &Client, args: Status) -> Completion {
    args.print(&client.get(&args.narrow(Route::new("/v1/status"))).await?.success()?, |status| {
        let entries =
            |field: &str| status[field].as_object().cloned().unwrap_or_default().into_iter();
        let mode = if status["dry_run"] == true { ", dry run" } else { "" };
        let (version, up) = (text(&status["version"]), age(&status["started"]));
        writeln!(stdout(), "presenced {version}, pid {}, up {up}{mode}\n", status["pid"])?;
        let yes_or_no = |value: &Value| if *value == true { "yes" } else { "no" }.to_owned();
        let sources =
            entries("sources").map(|(name, s)| [name, yes_or_no(&s["active"]), text(&s["detail"])]);
        table(["SOURCE", "ACTIVE", "DETAIL"], sources)?;
        writeln!(stdout())?;
        let registries = entries("registries").map(|(name, registry)| {
            let [alive, doubtful, dead] =
                ["alive", "indeterminate", "dead"].map(|field| text(&registry[field]));
            let scan = if registry["stalled"] == true {
                "stalled".to_owned()
            } else {
                age(&registry["last_scan"]) + " ago"
            };
            [Inert(&name).to_string(), alive, doubtful, dead, yes_or_no(&registry["reap"]), scan]
        });
        table(["REGISTRY", "ALIVE", "INDETERMINATE", "DEAD", "REAPS", "LAST SCAN"], registries)?;
        for (name, registry) in entries("registries") {
            let mut errors = registry["errors"].as_array().into_iter().flatten();
            errors.try_for_each(|error| {
                writeln!(stdout(), "error in {}: {}", Inert(&name), text(error))
            })?;
        }
        entries("drops")
            .filter(|(_, count)| *count != 0)
            .try_for_each(|(queue, n)| writeln!(stdout(), "drops in {queue}: {n}"))
    })
}

pub async fn check(client: &Client, args: Check) -> Completion {
    let answer = args.look_up(client).await?;
    // The status is the answer, even if no one reads the text.
    let _ = args.print(&answer);
    Ok(match answer.json["state"].as_str() {
        Some("alive") => Exit::Yes,
        Some("dead") => Exit::No,
        _ if answer.is("unknown-session") => Exit::No,
        _ => Exit::CannotTell,
    })
}

pub async fn wait(client: &Client, Wait { session: args, timeout }: Wait) -> Completion {
    let started = std::time::Instant::now();
    let first = args.look_up(client).await?;
    if first.is("unknown-session") || first.json["state"] == "dead" {
        return args.print(&first);
    }
    let route = args.route().param("uid", Some(first.json["uid"].to_string()));
    let left = timeout.map_or(Duration::MAX, |timeout| timeout.0.saturating_sub(started.elapsed()));
    match tokio::time::timeout(left, client.wait_for_end(&route, &first.json)).await {
        Ok(ended) => ended?.map_or(Ok(Exit::Yes), |answer| args.print(&answer)),
        Err(_) => {
            Err(Failure(Exit::CannotTell, anyhow!("timed out: {}", narrate::session(&first.json))))
        }
    }
}

pub async fn reap(client: &Client, args: Check) -> Completion {
    let answer = client
        .call(Method::POST, &args.common.narrow(args.route().segment("reap")), String::new())
        .await?;
    let name = format!("{}/{}", Inert(&args.name.0), Inert(&args.name.1));
    let answer = answer.success().map_err(|Failure(exit, error)| {
        Failure(exit, error.context(format!("cannot reap {name}")))
    })?;
    args.common.print(&answer, |_| writeln!(stdout(), "reaped {name}"))
}
