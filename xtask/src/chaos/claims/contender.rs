//! One contender: a process that takes claims at random, and writes in the ledger while it has one.
//!
//! It also takes an flock that stands for the claim, without waiting. So the kernel itself says whether
//! another holder, or one that has been killed and is still exiting, is in the way.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use presenced_testkit::http::{self, Response};
use serde_json::{Value, json};

const NAMES: [&str; 2] = ["leader", "deploy"];
const SLOTTED: [(&str, u64); 2] = [("build", 2), ("test", 5)];
const PATHS: [&str; 7] = ["/w", "/w/a", "/w/a/x", "/w/a/y", "/w/ab", "/w/b", "/w/b/x"];

#[derive(clap::Args)]
pub struct Args {
    /// The monitor's socket
    api: PathBuf,
    /// The directory of the ledger and of the lock files
    dir: PathBuf,
    presenced: PathBuf,
    seed: u64,
}

#[derive(Clone, Copy)]
enum Wanted {
    Name(&'static str),
    Slot(&'static str, u64),
    /// This is relative to `Args::dir`.
    Path(&'static str),
}

struct Contender {
    args: Args,
    rng: Rng,
    ledger: File,
}

pub fn run(args: Args) -> Result<()> {
    let ledger = File::options().append(true).open(args.dir.join("ledger"))?;
    let mut contender = Contender { rng: Rng::with_seed(args.seed), args, ledger };
    loop {
        contender.take_a_turn()?;
    }
}

impl Contender {
    fn take_a_turn(&mut self) -> Result<()> {
        let wanted = match self.rng.u32(..4) {
            0 => Wanted::Name(NAMES[self.rng.usize(..NAMES.len())]),
            1 => {
                let (name, slots) = SLOTTED[self.rng.usize(..SLOTTED.len())];
                Wanted::Slot(name, slots)
            }
            _ => Wanted::Path(PATHS[self.rng.usize(..PATHS.len())]),
        };
        let Some(claim) = self.take(wanted)? else { return Ok(()) };
        let slot = claim["slot"].as_u64().unwrap_or(0);
        let resource = match wanted {
            Wanted::Name(name) => name.to_owned(),
            Wanted::Slot(name, slots) => {
                ensure!(slot < slots, "{name} has no slot {slot}");
                format!("{name}.{slot}")
            }
            Wanted::Path(path) => path.to_owned(),
        };
        self.write(&format!("enter {resource} {}", claim["generation"]))?;
        let locks = self.lock(&resource)?;
        if let Wanted::Path(path) = wanted
            && self.rng.u32(..20) == 0
        {
            self.claim_below(path)?;
        }
        sleep(Duration::from_micros(self.rng.u64(..500)));
        self.write("leave")?;
        if self.rng.u32(..50) == 0 {
            // The locks stay until the kernel closes them.
            std::process::exit(0);
        }
        drop(locks);
        self.release(&claim)
    }

    fn path(&self, relative: &str) -> String {
        format!("{}{relative}", self.args.dir.display())
    }

    /// Returns `None` if it is refused, or gives up.
    fn take(&mut self, wanted: Wanted) -> Result<Option<Value>> {
        let (id, body) = match wanted {
            Wanted::Name(name) => (name, json!({})),
            Wanted::Slot(name, slots) => (name, json!({ "slots": slots })),
            Wanted::Path(path) => ("path", json!({ "path": self.path(path) })),
        };
        let route = format!("/v1/sessions/local/{id}");
        let style = self.rng.u32(..100);
        let query = match style {
            0 => return self.take_by_command(wanted).map(Some),
            1..10 => "?wait=false",
            10..20 => "?wait=true&timeout=10ms",
            20..40 if matches!(wanted, Wanted::Name(_)) => "",
            _ => "?wait=true",
        };
        loop {
            let (status, reply) = self.call("PUT", &format!("{route}{query}"), &body);
            match status {
                200 | 201 => return Ok(Some(reply)),
                // This is how a client of an earlier release waits.
                409 if query.is_empty() && reply["error"] == "held" => {
                    let generation = &reply["holder"]["generation"];
                    self.call("GET", &format!("{route}?wait=ended&generation={generation}"), &body);
                }
                409 if style < 20 && reply["error"] != "slots-differ" => return Ok(None),
                _ => bail!("PUT {route}{query}: {status} {reply}"),
            }
        }
    }

    fn take_by_command(&self, wanted: Wanted) -> Result<Value> {
        let mut command = Command::new(&self.args.presenced);
        command.args(["claim", "--wait", "--timeout", "60s", "--json", "--pid"]);
        command.arg(std::process::id().to_string());
        match wanted {
            Wanted::Name(name) => command.arg(name),
            Wanted::Slot(name, slots) => command.args([name, "--slots", &slots.to_string()]),
            Wanted::Path(path) => command.args(["--path", &self.path(path)]),
        };
        let output = command.output()?;
        let printed = serde_json::from_slice(&output.stdout);
        printed.with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    /// Claims a path below one that this process holds, which must be granted at once. This process already
    /// blocks everyone who waits for that path, so it goes ahead of them.
    fn claim_below(&mut self, path: &str) -> Result<()> {
        let body = json!({ "path": self.path(&format!("{path}/x")) });
        let (status, reply) = self.call("PUT", "/v1/sessions/local/path?wait=false", &body);
        ensure!(
            status == 200 || status == 201,
            "a holder is refused a path below its own: {reply}"
        );
        self.release(&reply)
    }

    fn release(&self, claim: &Value) -> Result<()> {
        let id = claim["id"].as_str().context("a claim has no id")?.replace('/', "%2F");
        let route = format!("/v1/sessions/local/{id}?generation={}", claim["generation"]);
        let (status, reply) = self.call("DELETE", &route, &Value::Null);
        // A monitor may have been killed between the release and its reply.
        ensure!(matches!(status, 204 | 404 | 409), "DELETE {route}: {status} {reply}");
        Ok(())
    }

    /// Asks until a monitor has given a whole answer.
    fn call(&self, method: &str, route: &str, body: &Value) -> (u16, Value) {
        let body = if method == "PUT" { body.to_string() } else { String::new() };
        loop {
            let response =
                http::send(&self.args.api, method, route, &body).and_then(Response::read);
            if let Ok((status, reply)) = response.map(Response::json)
                && status != 503
                && (status == 204 || reply.is_object())
            {
                return (status, reply);
            }
            sleep(Duration::from_millis(10));
        }
    }

    /// Locks the resource's own file, and shares the lock of each directory above it.
    fn lock(&mut self, resource: &str) -> Result<Vec<File>> {
        let mut locks = Vec::new();
        for part in Path::new(resource).ancestors().filter(|part| part.parent().is_some()) {
            let name = format!("lock{}", part.display()).replace('/', "_");
            let file = File::create(self.args.dir.join(name))?;
            let locked = if locks.is_empty() { file.try_lock() } else { file.try_lock_shared() };
            if locked.is_err() {
                self.write(&format!("overlap {resource}"))?;
            }
            locks.push(file);
        }
        Ok(locks)
    }

    /// A line is one `write` to a file that is open for appending, so lines never mix.
    fn write(&mut self, words: &str) -> Result<()> {
        Ok(self.ledger.write_all(format!("{} {words}\n", std::process::id()).as_bytes())?)
    }
}
