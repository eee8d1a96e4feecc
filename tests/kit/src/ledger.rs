//! A file that each leader of a claim writes to for as long as it runs, and that shows afterwards
//! whether two ever ran at once.
//!
//! A leader is a shell script with a worker that is as hard to stop as workers get: it is in a session
//! of its own, its parent has exited, it ignores SIGTERM, and it does not have the claim's descriptor.
//! All of them share an flock, so the kernel itself tells the next leader whether any is left.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    time::SystemTime,
};

use crate::{Sandbox, actor::Process};

/// The script that a leader runs. Its argument is the ledger's path. Each line that it writes there is a
/// word, the claim's fencing token, and perhaps pids.
const LEADER: &str = r#"
    exec 9>>"$0.lock" >>"$0" {PRESENCED_CLAIM_FD}>&-
    flock --nonblock 9 || echo overlap $PRESENCED_GENERATION
    trap 'echo terminated $PRESENCED_GENERATION; exit' TERM
    setsid --fork sh -c 'trap "" TERM
        echo start $PRESENCED_GENERATION $0 $1 $$
        while echo work $PRESENCED_GENERATION; do sleep 0.05; done' $PPID $$
    while :; do sleep 600 & wait; done
"#;

pub struct Ledger(PathBuf);

/// One leader's token and processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leader {
    pub token: u64,
    /// The script's parent, which is the inner of the two supervisors.
    pub supervisor: u32,
    pub script: u32,
    pub worker: u32,
}

impl Ledger {
    pub fn new(sandbox: &Sandbox) -> Self {
        let path = sandbox.path("ledger");
        fs::write(&path, "").unwrap();
        Self(path)
    }

    /// Starts a contender for the claim `job`. `presenced` is that program, perhaps with `--fleet`.
    pub fn contender(&self, presenced: &mut Command) -> Process {
        presenced.args(["claim", "job", "--wait", "--supervise", "--", "bash", "-c", LEADER]);
        let log = fs::File::options().append(true).create(true).open(self.0.with_extension("log"));
        Process::spawn(presenced.arg(&self.0).stdout(Stdio::null()).stderr(log.unwrap()))
    }

    /// Returns what the contenders have printed.
    pub fn messages(&self) -> String {
        fs::read_to_string(self.0.with_extension("log")).unwrap()
    }

    /// Returns each whole line, as its word and its numbers.
    fn lines(&self) -> Vec<(String, Vec<u64>)> {
        let mut lines = Vec::new();
        for line in fs::read_to_string(&self.0).unwrap().split_inclusive('\n') {
            if let Some((word, numbers)) = line.strip_suffix('\n').and_then(|it| it.split_once(' '))
            {
                lines.push((
                    word.to_owned(),
                    numbers.split(' ').map(|n| n.parse().unwrap()).collect(),
                ));
            }
        }
        lines
    }

    /// Returns the leaders so far, in order.
    pub fn leaders(&self) -> Vec<Leader> {
        let starts = self.lines().into_iter().filter(|(word, _)| word == "start");
        let leader = |(_, numbers): (_, Vec<u64>)| Leader {
            token: numbers[0],
            supervisor: numbers[1] as u32,
            script: numbers[2] as u32,
            worker: numbers[3] as u32,
        };
        starts.map(leader).collect()
    }

    /// Waits for the leader with this index.
    #[track_caller]
    pub fn leader(&self, index: usize) -> Leader {
        crate::wait_for("a leader", || self.leaders().get(index).copied())
    }

    /// Returns whether this leader's script has got SIGTERM.
    pub fn was_terminated(&self, leader: Leader) -> bool {
        self.lines().contains(&("terminated".to_owned(), vec![leader.token]))
    }

    pub fn last_write(&self) -> SystemTime {
        fs::metadata(&self.0).unwrap().modified().unwrap()
    }

    /// Returns each overlap of two leaders, and each token that has gone back or come twice.
    pub fn violations(&self) -> Vec<String> {
        let mut violations = Vec::new();
        let mut highest = 0;
        for (word, numbers) in self.lines() {
            let token = numbers[0];
            if word == "overlap" {
                violations.push(format!("{token} began before all of the last leader was gone"));
            } else if token < highest {
                violations.push(format!("{token} wrote after {highest}"));
            }
            highest = highest.max(token);
        }
        for pair in self.leaders().windows(2).filter(|pair| pair[0].token == pair[1].token) {
            violations.push(format!("two leaders had {}", pair[0].token));
        }
        violations.dedup();
        violations
    }

    #[track_caller]
    pub fn assert_sound(&self) {
        assert_eq!(self.violations(), [""; 0]);
    }
}
