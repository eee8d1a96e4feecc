//! `GET /v1/claims`, which lists who holds each claim and who waits for it. The listing is copied from
//! the event store's table, and checks no process.

use std::{collections::BTreeMap, sync::Arc};

use arcstr::ArcStr;
use axum::{Extension, extract::State};
use presenced_api::{LOCAL, text::json_line};
use presenced_server::listing;
use serde_json::Value;

use super::{Account, Caller, Reply, WithMonitor};
use crate::events::{Row, WaiterRow};

#[derive(Default)]
struct Rows {
    holders: Vec<Arc<Row>>,
    waiters: Vec<Arc<WaiterRow>>,
}

/// One claim can have megabytes of `meta`, so each holder and waiter is written by itself. `before` and
/// `after` are the JSON around it. The server puts a comma between two pieces. So a claim with two holders
/// and no waiter is the three pieces `{"id":…,"holders":[A`, `B]` and `"waiters":[]}`.
#[derive(Default)]
struct Piece {
    before: String,
    member: Option<Member>,
    after: &'static str,
}

enum Member {
    Holder(Arc<Row>),
    Waiter(Arc<WaiterRow>),
}

impl Piece {
    fn text(&self) -> String {
        let member = match &self.member {
            // A session that has not ended has no `exit`, so it has nothing to hide from its user.
            Some(Member::Holder(row)) => json_line(&row.session),
            Some(Member::Waiter(row)) => json_line(&row.shown),
            None => String::new(),
        };
        format!("{}{}{}", self.before, member.trim_end(), self.after)
    }
}

pub async fn list(
    State(monitor): WithMonitor,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
) -> Reply {
    // The permit limits how many listings one user has in memory at a time.
    let permit = account.listing().await;
    let (holders, waiters): (Vec<_>, Vec<_>) = {
        let table = &monitor.services.event_store.lock().table;
        let claims = table.unfinished(LOCAL, caller.scope);
        let holders = claims.filter(|row| row.session.state != presenced_api::State::Dead);
        (holders.cloned().collect(), table.waiters(caller.scope).cloned().collect())
    };
    let mut claims: BTreeMap<(ArcStr, u32), Rows> = BTreeMap::new();
    for row in holders {
        claims.entry((row.session.id.clone(), row.session.uid)).or_default().holders.push(row);
    }
    for row in waiters {
        claims.entry((row.waiter.id.clone(), row.uid)).or_default().waiters.push(row);
    }
    let mut pieces = Vec::new();
    for ((id, uid), Rows { holders, waiters }) in claims {
        let of_holder = holders.first().map(|row| row.memory.exclusion());
        let exclusion = of_holder.or(waiters.first().map(|row| row.waiter.exclusion));
        let slots = exclusion.unwrap_or_default().slot_count();
        let head =
            format!(r#"{{"id":{},"uid":{uid},"slots":{slots},"holders":["#, Value::from(&*id));
        pieces.extend(array(head, holders.into_iter().map(Member::Holder), "]"));
        let head = r#""waiters":["#.to_owned();
        pieces.extend(array(head, waiters.into_iter().map(Member::Waiter), "]}"));
    }
    Ok(listing::reply(r#"{"claims":["#.to_owned(), pieces, Piece::text, permit).await)
}

/// Returns the pieces of one array, which may be empty.
fn array(before: String, members: impl Iterator<Item = Member>, after: &'static str) -> Vec<Piece> {
    let mut pieces: Vec<_> =
        members.map(|member| Piece { member: Some(member), ..Piece::default() }).collect();
    if pieces.is_empty() {
        pieces.push(Piece::default());
    }
    let last = pieces.len() - 1;
    pieces[0].before = before;
    pieces[last].after = after;
    pieces
}
