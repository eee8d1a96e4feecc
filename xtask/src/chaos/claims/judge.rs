//! Reads the contenders' ledger, and finds each overlap of two holders.
//!
//! A line is a pid and a word. A contender writes `enter RESOURCE TOKEN` once it has a claim, `leave` before
//! it gives that up, and `overlap RESOURCE` if the flock is taken. The test writes `kill` before it kills a
//! contender, and `gone` once one has ended.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};

#[derive(Default)]
pub struct Judge {
    pub grants: usize,
    pub holders_killed: usize,
    pub others_killed: usize,
    /// What each holder has entered.
    holders: HashMap<u32, String>,
    /// These are about to die, so another may follow them with no `leave`.
    doomed: HashSet<u32>,
    /// Another has followed these, so they must write nothing more.
    followed: HashSet<u32>,
    last_tokens: HashMap<String, u64>,
}

/// A name or a slot overlaps only itself, and a path also those above and below it.
fn overlap(one: &str, other: &str) -> bool {
    Path::new(one).starts_with(other) || Path::new(other).starts_with(one)
}

impl Judge {
    pub fn read(&mut self, line: &str) -> Result<()> {
        let words: Vec<_> = line.split_whitespace().collect();
        let pid: u32 = words.first().context("a line is empty")?.parse()?;
        match words[1..] {
            // The pid is a new contender's from here on.
            ["gone"] => {
                self.holders.remove(&pid);
                self.doomed.remove(&pid);
                self.followed.remove(&pid);
            }
            ["kill"] => {
                self.doomed.insert(pid);
                if self.holders.contains_key(&pid) {
                    self.holders_killed += 1;
                } else {
                    self.others_killed += 1;
                }
            }
            ["leave"] => {
                ensure!(
                    !self.followed.contains(&pid),
                    "{pid} still ran after its claim had passed on"
                );
                self.holders.remove(&pid);
            }
            ["enter", resource, token] => self.enter(pid, resource, token.parse()?)?,
            ["overlap", resource] => bail!("{pid} got {resource} while another had its flock"),
            _ => bail!("the ledger has a strange line: {line}"),
        }
        Ok(())
    }

    fn enter(&mut self, pid: u32, resource: &str, token: u64) -> Result<()> {
        for (other, held) in self.holders.iter().filter(|(_, held)| overlap(held, resource)) {
            ensure!(self.doomed.contains(other), "{pid} got {resource} while {other} had {held}");
            self.followed.insert(*other);
        }
        for (earlier, last) in self.last_tokens.iter().filter(|(it, _)| overlap(it, resource)) {
            ensure!(token > *last, "{resource} has the token {token}, after {earlier} had {last}");
        }
        self.last_tokens.insert(resource.to_owned(), token);
        self.holders.insert(pid, resource.to_owned());
        self.grants += 1;
        Ok(())
    }

    pub fn holders(&self) -> Vec<u32> {
        self.holders.keys().copied().filter(|pid| !self.doomed.contains(pid)).collect()
    }
}

#[test]
fn each_kind_of_overlap_is_found() {
    let judge = |ledger: &str| {
        let mut judge = Judge::default();
        ledger.split(',').try_for_each(|line| judge.read(line)).is_ok()
    };
    assert!(judge("1 enter /a 1,2 enter /ab 2,1 leave,3 enter /a/b 3,3 kill,1 enter /a 4"));
    assert!(!judge("1 enter /a 1,2 enter /a/b 2"));
    assert!(!judge("1 enter b.0 1,2 enter b.0 2"));
    assert!(!judge("1 enter a 2,1 leave,2 enter a 2"));
    assert!(!judge("1 enter a 1,1 kill,2 enter a 2,1 leave"));
    assert!(!judge("1 enter a 1,1 overlap a"));
}
