//! A session's `meta`: a claim's own JSON, or the `fields` of a record.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};

/// As compact JSON.
pub const META_LIMIT: usize = 4 << 10;

/// Kept as text, because a parsed tree takes many times the memory.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Meta(Arc<RawValue>);

impl PartialEq for Meta {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get()
    }
}

impl Meta {
    /// `None` if it is past the limit.
    pub fn new(value: &Value) -> Option<Self> {
        let text = serde_json::value::to_raw_value(value).ok()?;
        (text.get().len() <= META_LIMIT).then(|| Self(text.into()))
    }

    /// A field that the record lacks is left out. The longest values give way to null, until all fit.
    pub fn of_record(record: &Value, fields: &BTreeMap<String, String>) -> Option<Self> {
        if fields.is_empty() {
            return None;
        }
        let found = fields.iter().filter_map(|(name, at)| Some((name, record.pointer(at)?)));
        let mut found: Vec<_> =
            found.map(|(name, value)| (name, value, value.to_string().len())).collect();
        let nulls = found.iter().map(|(name, ..)| ((*name).clone(), Value::Null));
        let mut meta = Value::from(nulls.collect::<Map<_, _>>());
        let mut size = meta.to_string().len();
        found.sort_by_key(|(.., length)| *length);
        for (name, value, length) in found {
            size = size + length - "null".len();
            if size <= META_LIMIT {
                meta[name] = value.clone();
            }
        }
        Self::new(&meta)
    }
}
