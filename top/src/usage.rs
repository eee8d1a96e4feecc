//! Keeps the latest listing of processes, and works out from two listings how much CPU each is using.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use presenced_api::{ListedProcess, Processes};

/// CPU time is counted in ticks of 10 ms, so a rate over less than this would be mostly noise.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(900);

/// What a CPU time is counted for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum CpuKey {
    /// The tree of the session with this generation.
    Tree(u64),
    /// A pid with its start time.
    Process(u32, Option<u64>),
}

#[derive(Default)]
pub struct Usage {
    /// The members of each session's tree, by its generation.
    trees: HashMap<u64, Vec<ListedProcess>>,
    /// When the CPU times were last counted, and how many milliseconds they came to.
    counted: Option<(Instant, HashMap<CpuKey, u64>)>,
    /// The share of one core, in percent, between the last two counts.
    percent: HashMap<CpuKey, u64>,
}

impl Usage {
    pub fn update(&mut self, listing: Processes, now: Instant) {
        if self.counted.as_ref().is_none_or(|(then, _)| now - *then >= SHORTEST_INTERVAL) {
            self.count(&listing.processes, now);
        }
        self.trees.clear();
        for listed in listing.processes {
            self.trees.entry(listed.process.generation).or_default().push(listed);
        }
    }

    fn count(&mut self, processes: &[ListedProcess], now: Instant) {
        let mut totals = HashMap::new();
        for listed in processes {
            let Some(own) = listed.cpu_ms else { continue };
            totals.insert(cpu_key_of(listed), own);
            // A compiler that has come and gone between two listings shows only in its parent's total.
            *totals.entry(CpuKey::Tree(listed.process.generation)).or_default() +=
                own + listed.children_cpu_ms.unwrap_or(0);
        }
        self.percent.clear();
        if let Some((then, earlier)) = &self.counted {
            let interval_ms = (now - *then).as_millis() as u64;
            for (key, total) in &totals {
                // A tree's total falls when a member is waited for by a process outside the tree.
                if let Some(before) = earlier.get(key) {
                    self.percent.insert(*key, total.saturating_sub(*before) * 100 / interval_ms);
                }
            }
        }
        self.counted = Some((now, totals));
    }

    /// Returns the members of a session's tree, oldest first. There are none if it is not followed.
    pub fn tree(&self, generation: u64) -> &[ListedProcess] {
        self.trees.get(&generation).map_or(&[], Vec::as_slice)
    }

    pub fn processes(&self) -> impl Iterator<Item = &ListedProcess> {
        self.trees.values().flatten()
    }

    pub fn tree_memory(&self, generation: u64) -> Option<u64> {
        let members = self.trees.get(&generation)?;
        Some(members.iter().filter_map(|listed| listed.process.rss_bytes).sum())
    }

    pub fn tree_cpu(&self, generation: u64) -> Option<u64> {
        self.percent.get(&CpuKey::Tree(generation)).copied()
    }

    pub fn process_cpu(&self, listed: &ListedProcess) -> Option<u64> {
        self.percent.get(&cpu_key_of(listed)).copied()
    }
}

fn cpu_key_of(listed: &ListedProcess) -> CpuKey {
    CpuKey::Process(listed.process.pid, listed.process.start_ticks)
}

#[cfg(test)]
mod tests {
    use presenced_api::TreeProcess;

    use super::*;

    /// Each process is given as its pid, its own CPU time and its children's.
    fn listing(processes: &[(u32, u64, u64)]) -> Processes {
        let listed = |&(pid, own, children): &(u32, u64, u64)| ListedProcess {
            process: TreeProcess { generation: 7, pid, ..TreeProcess::default() },
            command: None,
            cpu_ms: Some(own),
            children_cpu_ms: Some(children),
        };
        Processes {
            complete: true,
            pid_namespace: 0,
            processes: processes.iter().map(listed).collect(),
        }
    }

    #[test]
    fn a_trees_cpu_includes_the_children_that_have_exited_and_counts_none_twice() {
        let start = Instant::now();
        let mut usage = Usage::default();
        usage.update(listing(&[(1, 5000, 0), (2, 800, 0)]), start);
        assert_eq!(usage.tree_cpu(7), None);

        usage.update(listing(&[(1, 5200, 1800)]), start + Duration::from_secs(2));
        assert_eq!(usage.tree_cpu(7), Some(60));
        assert_eq!(usage.process_cpu(&usage.tree(7)[0]), Some(10));

        usage.update(listing(&[(3, 10, 0)]), start + Duration::from_secs(4));
        assert_eq!(usage.tree_cpu(7), Some(0));
    }
}
