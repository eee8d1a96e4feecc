//! An ordered map for the tables that have an entry for every session.
//!
//! A B-tree's nodes stay half empty when its keys count up, as pids and session keys do, and a hash table
//! is often no fuller. This map is a list of short sorted vectors, each of which has little room to spare.

use alloc::vec::Vec;
use core::{borrow::Borrow, ops::RangeInclusive};

/// A chunk with more entries than this is split in two.
const CHUNK_LIMIT: usize = 128;
/// A chunk grows by room for this many entries.
const GROWTH: usize = 8;

pub struct CompactMap<Key, Value> {
    /// These are in the order of their keys, and none is empty.
    chunks: Vec<Chunk<Key, Value>>,
    /// `bounds[n]` is the lowest key that `chunks[n + 1]` may have.
    bounds: Vec<Key>,
    len: usize,
}

struct Chunk<Key, Value> {
    keys: Vec<Key>,
    values: Vec<Value>,
}

impl<Key, Value> Default for CompactMap<Key, Value> {
    fn default() -> Self {
        Self { chunks: Vec::new(), bounds: Vec::new(), len: 0 }
    }
}

impl<Key: Clone + Ord, Value> CompactMap<Key, Value> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the number of the chunk that has the key or would get it, and the result of a search there.
    fn find<Sought>(&self, key: &Sought) -> (usize, Result<usize, usize>)
    where
        Key: Borrow<Sought>,
        Sought: Ord + ?Sized,
    {
        let number = self.bounds.partition_point(|bound| bound.borrow() <= key);
        match self.chunks.get(number) {
            Some(chunk) => (number, chunk.keys.binary_search_by(|other| other.borrow().cmp(key))),
            None => (0, Err(0)),
        }
    }

    pub fn get<Sought>(&self, key: &Sought) -> Option<&Value>
    where
        Key: Borrow<Sought>,
        Sought: Ord + ?Sized,
    {
        let (number, Ok(index)) = self.find(key) else { return None };
        Some(&self.chunks[number].values[index])
    }

    pub fn contains_key(&self, key: &Key) -> bool {
        self.get(key).is_some()
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Value> {
        let (number, Ok(index)) = self.find(key) else { return None };
        Some(&mut self.chunks[number].values[index])
    }

    /// Returns the value that the key had before.
    pub fn insert(&mut self, key: Key, value: Value) -> Option<Value> {
        let (mut number, mut index) = match self.find(&key) {
            (number, Ok(index)) => {
                return Some(core::mem::replace(&mut self.chunks[number].values[index], value));
            }
            (number, Err(index)) => (number, index),
        };
        if self.chunks.is_empty() {
            self.chunks.push(Chunk::with_capacity(0));
        } else if index == CHUNK_LIMIT && number + 1 == self.chunks.len() {
            // Keys that count up fill one chunk after another, so those chunks need not grow or be split.
            self.bounds.push(key.clone());
            self.chunks.push(Chunk::with_capacity(CHUNK_LIMIT));
            number += 1;
            index = 0;
        }
        let chunk = &mut self.chunks[number];
        chunk.insert(index, key, value);
        self.len += 1;
        if chunk.keys.len() > CHUNK_LIMIT {
            let upper_half = chunk.split();
            self.bounds.insert(number, upper_half.keys[0].clone());
            self.chunks.insert(number + 1, upper_half);
        }
        None
    }

    pub fn remove(&mut self, key: &Key) -> Option<Value> {
        let (number, Ok(index)) = self.find(key) else { return None };
        let chunk = &mut self.chunks[number];
        chunk.keys.remove(index);
        let value = chunk.values.remove(index);
        self.len -= 1;
        if chunk.keys.is_empty() {
            self.remove_chunk(number);
        } else if chunk.keys.len() + GROWTH <= chunk.keys.capacity() / 2 {
            chunk.shrink();
        }
        Some(value)
    }

    fn remove_chunk(&mut self, number: usize) {
        self.chunks.remove(number);
        if !self.bounds.is_empty() {
            self.bounds.remove(number.saturating_sub(1));
        }
        self.chunks.shrink_to(2 * self.chunks.len());
        self.bounds.shrink_to(2 * self.bounds.len());
    }

    /// Returns the entries in the order of their keys.
    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Value)> {
        self.chunks.iter().flat_map(|chunk| chunk.keys.iter().zip(&chunk.values))
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.iter().map(|(key, _)| key)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Key, &mut Value)> {
        self.chunks.iter_mut().flat_map(|chunk| chunk.keys.iter().zip(&mut chunk.values))
    }

    /// Returns the entries from the key `first` on.
    pub fn iter_from<'a>(
        &'a self,
        first: &Key,
    ) -> impl Iterator<Item = (&'a Key, &'a Value)> + use<'a, Key, Value> {
        let (number, Ok(mut index) | Err(mut index)) = self.find(first);
        self.chunks[number..].iter().flat_map(move |chunk| {
            // Only the first of these chunks has entries to leave out.
            let start = core::mem::take(&mut index);
            chunk.keys[start..].iter().zip(&chunk.values[start..])
        })
    }

    pub fn range(&self, keys: RangeInclusive<Key>) -> impl Iterator<Item = (&Key, &Value)> {
        let (first, last) = keys.into_inner();
        self.iter_from(&first).take_while(move |(key, _)| **key <= last)
    }
}

impl<Key, Value> Chunk<Key, Value> {
    fn with_capacity(capacity: usize) -> Self {
        Self { keys: Vec::with_capacity(capacity), values: Vec::with_capacity(capacity) }
    }

    fn insert(&mut self, index: usize, key: Key, value: Value) {
        if self.keys.len() == self.keys.capacity() {
            self.keys.reserve_exact(GROWTH);
            self.values.reserve_exact(GROWTH);
        }
        self.keys.insert(index, key);
        self.values.insert(index, value);
    }

    /// Takes the upper half of the entries away.
    fn split(&mut self) -> Self {
        let middle = self.keys.len() / 2;
        let upper_half =
            Self { keys: self.keys.split_off(middle), values: self.values.split_off(middle) };
        self.shrink();
        upper_half
    }

    fn shrink(&mut self) {
        self.keys.shrink_to_fit();
        self.values.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_btree() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut map = CompactMap::default();
        let mut model = BTreeMap::new();
        for step in 0..20_000 {
            let key = random.u32(..1000);
            // The map fills up, and then empties again.
            if random.u32(..15_000) > step {
                assert_eq!(map.insert(key, step), model.insert(key, step));
            } else {
                assert_eq!(map.remove(&key), model.remove(&key));
            }
            let first = random.u32(..1100);
            let keys = first..=first + random.u32(..200);
            assert_eq!(map.get(&first), model.get(&first));
            assert!(map.range(keys.clone()).eq(model.range(keys)));
            assert_eq!(map.len(), model.len());
        }
        assert!(map.iter().eq(model.iter()));
    }

    #[test]
    fn it_has_little_room_to_spare_and_frees_what_is_removed() {
        let mut map = CompactMap::default();
        let room = |map: &CompactMap<u32, u64>| -> usize {
            map.chunks.iter().map(|chunk| chunk.values.capacity()).sum()
        };
        for key in 0..10_000 {
            map.insert(key, 0);
        }
        assert!(room(&map) < 10_000 + CHUNK_LIMIT);
        for key in (0..10_000).filter(|key| key % 10 != 0) {
            map.remove(&key);
        }
        assert!(room(&map) < 3000);
        for key in 0..10_000 {
            map.remove(&key);
        }
        assert_eq!(map.chunks.capacity(), 0);
    }
}
