//! A model of what etcd's members agree on: the keys with their history, and the leases.

use std::{collections::BTreeMap, time::Duration};

use presenced_fleet_core::etcd::{Condition, Failure, Get, KeyValue, Op, Reply, Txn};

#[derive(Clone, Default)]
pub struct Store {
    pub revision: i64,
    /// The revisions before this one can no longer be read.
    pub compacted: i64,
    pub is_full: bool,
    /// Whether the hosts lack the permission to write.
    pub is_read_only: bool,
    /// The changes of each revision.
    pub history: BTreeMap<i64, Vec<KeyValue>>,
    /// Each key's values and deletions, oldest first.
    versions: BTreeMap<Vec<u8>, Vec<KeyValue>>,
    /// The length of each lease. When one expires is known only to the leader.
    pub leases: BTreeMap<i64, Duration>,
}

impl Store {
    pub fn at(revision: i64) -> Self {
        Self { revision, compacted: revision, ..Self::default() }
    }

    pub fn get(&self, key: &str) -> Option<KeyValue> {
        self.range(key, false, self.revision).pop()
    }

    pub fn range(&self, key: &str, is_prefix: bool, revision: i64) -> Vec<KeyValue> {
        let key = key.as_bytes();
        let mut found = Vec::new();
        for (name, versions) in self.versions.range(key.to_vec()..) {
            if name != key && !(is_prefix && name.starts_with(key)) {
                break;
            }
            let version = versions.iter().rfind(|version| version.revision <= revision);
            found.extend(version.filter(|version| !version.is_deleted()).cloned());
        }
        found
    }

    pub fn txn(&mut self, txn: &Txn) -> Result<Reply, Failure> {
        let is_put = |op: &Op| matches!(op, Op::Put { .. });
        if self.is_full && txn.then.iter().chain(&txn.otherwise).any(is_put) {
            return Err(Failure::Full);
        }
        if self.is_read_only && txn.then.iter().any(is_put) {
            return Err(Failure::Refused("permission denied".to_owned()));
        }
        let succeeded = txn.when.iter().all(|condition| self.holds(condition));
        let mut keys = Vec::new();
        let mut changes = Vec::new();
        for op in if succeeded { &txn.then } else { &txn.otherwise } {
            match op {
                Op::Get(get) => keys.extend(self.read(get)?),
                Op::Put { lease: Some(id), .. } if !self.leases.contains_key(id) => {
                    return Err(Failure::Refused("requested lease not found".to_owned()));
                }
                Op::Put { key, value, lease } => {
                    let earlier = self.get(key);
                    changes.push(KeyValue {
                        key: key.as_bytes().to_vec(),
                        value: value.as_bytes().to_vec(),
                        created: earlier.as_ref().map_or(self.revision + 1, |key| key.created),
                        revision: self.revision + 1,
                        version: earlier.map_or(1, |key| key.version + 1),
                        lease: lease.unwrap_or(0),
                    });
                }
                Op::Delete { key, is_prefix } => {
                    let found = self.range(key, *is_prefix, self.revision);
                    changes.extend(found.iter().map(|key| self.deletion(key)));
                }
            }
        }
        self.commit(changes);
        Ok(Reply { succeeded, keys, ..Reply::default() })
    }

    fn holds(&self, condition: &Condition) -> bool {
        let written = |key: &str| self.get(key).map_or(0, |key| key.revision);
        match condition {
            Condition::CreatedAt { key, revision } => {
                self.get(key).map_or(0, |key| key.created) == *revision
            }
            Condition::WrittenAt { key, revision } => written(key) == *revision,
            Condition::WrittenAtOrAfter { key, revision } => written(key) >= *revision,
        }
    }

    fn read(&self, get: &Get) -> Result<Vec<KeyValue>, Failure> {
        let revision = get.at_revision.unwrap_or(self.revision);
        if !(self.compacted..=self.revision).contains(&revision) {
            return Err(Failure::NoSuchRevision);
        }
        let mut found = self.range(&get.key, get.is_prefix, revision);
        if get.omits_value {
            found.iter_mut().for_each(|key| key.value.clear());
        }
        Ok(found)
    }

    /// Deletes a lease and its keys. Returns whether it existed.
    pub fn revoke(&mut self, lease: i64) -> bool {
        let keys = self.range("", true, self.revision);
        let attached = keys.iter().filter(|key| key.lease == lease);
        self.commit(attached.map(|key| self.deletion(key)).collect());
        self.leases.remove(&lease).is_some()
    }

    fn deletion(&self, key: &KeyValue) -> KeyValue {
        KeyValue { key: key.key.clone(), revision: self.revision + 1, ..KeyValue::default() }
    }

    fn commit(&mut self, changes: Vec<KeyValue>) {
        if changes.is_empty() {
            return;
        }
        self.revision += 1;
        for change in &changes {
            self.versions.entry(change.key.clone()).or_default().push(change.clone());
        }
        self.history.insert(self.revision, changes);
    }
}
