//! A session as the API shows it, and as the state directory remembers it.

use std::{borrow::Cow, num::NonZeroU64, sync::Arc, time::Duration};

use presenced_core::{Inheritance, Kind, Process, SocketId, Stamp, Symptom};
use serde::{Deserialize, Serialize};

use super::{
    About, Context, Time,
    exit::{ExitCause, Outcome},
};
use crate::{
    registry::meta::Meta,
    text::{BytePath, ShownPath, StoredPath},
};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Alive,
    Indeterminate,
    Dead,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub session: View,
    pub memory: Memory,
}

/// The API's Session.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct View {
    pub registry: Arc<str>,
    pub id: Arc<str>,
    /// 0 until the journal gives it one.
    pub generation: u64,
    pub predecessor: Option<NonZeroU64>,
    pub state: State,
    pub reason: Option<Cow<'static, str>>,
    pub uid: u32,
    pub pid: Option<u32>,
    pub comm: Option<Arc<str>>,
    pub endpoint: Option<ShownPath<BytePath>>,
    pub record: Option<ShownPath>,
    pub since: Time,
    pub meta: Option<Meta>,
    pub unresponsive: Option<Symptom>,
    pub exit: Option<Arc<ExitCause>>,
    pub outcome: Option<Outcome>,
}

/// What a later start needs to know the session again.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub kind: Kind,
    pub path: StoredPath,
    pub endpoint: Option<StoredPath<BytePath>>,
    pub named_pid: Option<u32>,
    pub named_start: Option<u64>,
    pub owner: Option<KnownOwner>,
    pub socket: Option<SocketId>,
    pub seen_bound: bool,
    /// The version of the record that `owner` and `seen_bound` hold for.
    pub stamp: Stamp,
    /// Milliseconds since boot.
    pub began: u64,
    pub stuck: bool,
    /// A version whose pid several processes had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contested: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub other_host: bool,
    /// The record's inode, if it was seen locked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lock_file: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terms: Option<Box<ClaimTerms>>,
    /// When the last of its files was dealt with.
    pub finished: Option<Time>,
}

/// What a claim asked for beyond the usual.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ClaimTerms {
    /// Zero for none.
    pub heartbeat: Duration,
    pub inheritance: Option<Inheritance>,
    /// The first exit of an inherited claim's owners that was not clean.
    pub failure: Option<ExitCause>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownOwner {
    pub process: Process,
    /// The boot and the pid namespace in which `process` has its meaning.
    pub boot: u64,
    pub pid_namespace: u64,
    /// Another user's, so the session's user learns nothing about it.
    pub foreign: bool,
    pub cgroup: Option<Arc<str>>,
}

impl View {
    pub fn about(&self) -> About {
        About {
            registry: self.registry.clone(),
            id: Some(self.id.clone()),
            generation: Some(self.generation),
            uid: self.uid,
            pid: self.pid,
            comm: self.comm.clone(),
        }
    }

    pub fn context(&self) -> Context {
        Context {
            meta: self.meta.clone(),
            record: self.record.clone(),
            endpoint: self.endpoint.clone(),
        }
    }

    pub fn set_exit(&mut self, exit: Option<ExitCause>) {
        (self.outcome, self.exit) = (exit.as_ref().map(ExitCause::outcome), exit.map(Arc::new));
    }

    /// As its own user may see it.
    pub fn redacted(&self) -> Cow<'_, Self> {
        match &self.exit {
            None => Cow::Borrowed(self),
            Some(exit) => {
                Cow::Owned(Self { exit: Some(exit.redacted_for(self.uid).into()), ..self.clone() })
            }
        }
    }
}
