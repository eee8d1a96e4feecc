//! Converts between the engine's plain data and the types of the etcd client.

use etcd_client::{
    Compare, CompareOp, DeleteOptions, GetOptions, PutOptions, ResponseHeader, TxnOp,
    TxnOpResponse, TxnResponse,
};
use presenced_fleet_core::etcd::{Condition, Get, KeyValue, Op, Reply, Txn};

pub fn txn(Txn { when, then, otherwise }: Txn) -> etcd_client::Txn {
    etcd_client::Txn::new()
        .when(when.into_iter().map(condition).collect::<Vec<_>>())
        .and_then(then.into_iter().map(op).collect::<Vec<_>>())
        .or_else(otherwise.into_iter().map(op).collect::<Vec<_>>())
}

fn condition(condition: Condition) -> Compare {
    match condition {
        Condition::CreatedAt { key, revision } => {
            Compare::create_revision(key, CompareOp::Equal, revision)
        }
        Condition::WrittenAt { key, revision } => {
            Compare::mod_revision(key, CompareOp::Equal, revision)
        }
        Condition::WrittenAtOrAfter { key, revision } => {
            Compare::mod_revision(key, CompareOp::Greater, revision - 1)
        }
    }
}

fn op(op: Op) -> TxnOp {
    match op {
        Op::Get(Get { key, is_prefix, omits_value, at_revision }) => {
            let mut options = GetOptions::new().with_revision(at_revision.unwrap_or(0));
            if is_prefix {
                options = options.with_prefix();
            }
            if omits_value {
                options = options.with_keys_only();
            }
            TxnOp::get(key, Some(options))
        }
        Op::Put { key, value, lease } => {
            TxnOp::put(key, value, lease.map(|id| PutOptions::new().with_lease(id)))
        }
        Op::Delete { key, is_prefix: true } => {
            TxnOp::delete(key, Some(DeleteOptions::new().with_prefix()))
        }
        Op::Delete { key, is_prefix: false } => TxnOp::delete(key, None),
    }
}

/// Returns a reply that has only what a header tells.
pub fn header(header: Option<&ResponseHeader>) -> Reply {
    let Some(header) = header else { return Reply::default() };
    Reply { revision: header.revision(), term: header.raft_term(), ..Reply::default() }
}

pub fn txn_reply(response: &TxnResponse) -> Reply {
    let mut reply = Reply { succeeded: response.succeeded(), ..header(response.header()) };
    for response in response.op_responses() {
        if let TxnOpResponse::Get(found) = response {
            reply.keys.extend(found.kvs().iter().map(key_value));
        }
    }
    reply
}

pub fn key_value(stored: &etcd_client::KeyValue) -> KeyValue {
    KeyValue {
        key: stored.key().to_vec(),
        value: stored.value().to_vec(),
        created: stored.create_revision(),
        revision: stored.mod_revision(),
        version: stored.version(),
        lease: stored.lease(),
    }
}
