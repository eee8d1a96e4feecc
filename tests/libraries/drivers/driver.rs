//! Makes the calls that ../driver.rs asks for, through the Rust library.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use presenced_client::{
    Claim, ClaimOptions, ClaimTarget, Client, Cursor, Error, SessionKey, Wait,
    api::{
        Envelope, Filter,
        request::{Position, ProcessQuery, Until},
    },
};
use serde_json::{Value, json};

static CLIENT: LazyLock<Client> = LazyLock::new(Client::new);
static CLAIMS: LazyLock<Mutex<HashMap<Value, Arc<Claim>>>> = LazyLock::new(Mutex::default);

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let runtime = tokio::runtime::Handle::current();
    let read_calls = move || {
        for line in std::io::stdin().lines() {
            runtime.spawn(run(serde_json::from_str(&line.unwrap()).unwrap()));
        }
    };
    tokio::task::spawn_blocking(read_calls).await.unwrap();
}

async fn run(call: Value) {
    let result = tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c(), if call["cancellable"] == true => {
            Err(json!({ "kind": "cancelled", "message": "" }))
        }
        result = make(&call) => result.map_err(describe),
    };
    match result {
        Ok(value) => send(&call, value),
        Err(error) => println!("{}", json!({ "number": call["number"], "error": error })),
    }
}

fn send(call: &Value, value: Value) {
    println!("{}", json!({ "number": call["number"], "value": value }));
}

fn describe(error: Error) -> Value {
    let kind = match &error {
        Error::Unreachable(..) => "unreachable",
        Error::Refused(_) if error.has_code("held") => "held",
        Error::Refused(_) => "refused",
        Error::ClaimLost => "claim-lost",
        Error::EventsLost => "events-lost",
        _ => "other",
    };
    let code = error.refusal().map(|refusal| &refusal.code);
    let holder = error.refusal().and_then(|refusal| Some(refusal.holder.as_ref()?.view.generation));
    json!({ "kind": kind, "message": error.to_string(), "code": code, "holder": holder })
}

async fn make(call: &Value) -> Result<Value, Error> {
    let text = |name: &str| call[name].as_str().map(str::to_owned);
    let key =
        SessionKey::new(text("registry").unwrap_or("reg".into()), text("id").unwrap_or_default());
    let filter = Filter { r#type: text("type"), ..Filter::default() };
    Ok(match call["op"].as_str().unwrap() {
        "sessions" => {
            let sessions = CLIENT.list(None, None).await?.value.sessions;
            sessions.iter().map(|session| json!(session.view.id)).collect()
        }
        "session" => {
            let view = CLIENT.look_up(&key).await?.value.view;
            json!({ "state": view.state, "pid": view.pid })
        }
        "wait" => {
            json!(CLIENT.wait_across_restarts(&key, Until::Ended).await?.unwrap().value.view.state)
        }
        "whoami" => json!(CLIENT.whoami().await?.value.session.map(|session| session.view.id)),
        "processes" => {
            let query = ProcessQuery {
                registry: Some(key.registry),
                id: Some(key.id),
                ..Default::default()
            };
            CLIENT
                .processes(&query)
                .await?
                .value
                .processes
                .iter()
                .map(|it| it.process.pid)
                .collect()
        }
        "claims" => {
            let mut pids = json!({});
            for claim in CLIENT.claims().await?.value.claims {
                pids[claim.id] = claim.holders.iter().map(|holder| holder.view.pid).collect();
            }
            pids
        }
        "claim" => take_claim(call).await?,
        "release" => {
            let claim = CLAIMS.lock().unwrap().remove(&call["claim"]).unwrap();
            json!(Arc::into_inner(claim).unwrap().release().await?)
        }
        "lost" => {
            let claim = CLAIMS.lock().unwrap()[&call["claim"]].clone();
            claim.lost().await;
            json!("lost")
        }
        "history" => {
            let mut stream =
                CLIENT.events(Position { since: None, follow: false }, &filter).await?;
            let mut ids = Vec::new();
            while let Some(line) = stream.next_line().await? {
                ids.push(Envelope::parse(&line).unwrap().about.unwrap().id);
            }
            json!(ids)
        }
        "follow" => follow(call, filter).await?,
        other => panic!("there is no op {other}"),
    })
}

async fn take_claim(call: &Value) -> Result<Value, Error> {
    let target = match call["name"].as_str() {
        Some(name) => ClaimTarget::name(name),
        None => ClaimTarget::path(call["path"].as_str().unwrap())?,
    };
    let wait = match call["timeout_ms"].as_u64() {
        Some(limit) => Wait::For(Duration::from_millis(limit)),
        None if call["wait"] == true => Wait::Forever,
        None => Wait::No,
    };
    let slots = call["slots"].as_u64().map(|slots| slots as u16);
    let claim =
        CLIENT.claim(target, ClaimOptions { slots, wait, meta: call.get("meta").cloned() }).await?;
    let last_holder = claim.last_holder().map(|last| &last.reason);
    let value = json!({ "generation": claim.generation(), "slot": claim.slot(), "last_holder": last_holder });
    CLAIMS.lock().unwrap().insert(call["number"].clone(), Arc::new(claim));
    Ok(value)
}

async fn follow(call: &Value, filter: Filter) -> Result<Value, Error> {
    let mut cursor = call["since"].as_u64().map(|seq| Cursor { seq, log: None });
    if call["from_listing"] == true {
        let listing = CLIENT.list(None, None).await?;
        send(call, listing.value.seq.into());
        cursor = Some(Cursor::of(&listing));
    }
    let mut events = CLIENT.follow(cursor, filter).await?;
    loop {
        let Envelope { seq, event, about, .. } = events.next().await?;
        send(
            call,
            json!({ "seq": seq, "type": event.type_name(), "id": about.and_then(|it| it.id) }),
        );
    }
}
