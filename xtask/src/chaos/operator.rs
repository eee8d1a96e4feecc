//! The part of `cargo xtask chaos` that plays the operator: it looks up and reaps sessions, and stops,
//! kills and restarts the monitor.

use presenced_testkit::Monitor;
use rustix::process::Signal;

use super::Chaos;

impl Chaos {
    /// Returns the monitor, after waiting for it if it is still starting.
    pub(super) fn monitor(&mut self) -> &Monitor {
        let monitor = self.monitor.take().expect("a monitor always runs");
        self.monitor.insert(monitor.ready())
    }

    /// Whether the monitor has this session as alive, with this owner.
    pub(super) fn is_known(&mut self, registry: &str, id: usize, pid: u32) -> bool {
        let (_, session) = self.monitor().call("GET", &format!("/v1/sessions/{registry}/{id}"), "");
        session["state"] == "alive" && session["pid"] == pid
    }

    /// Asks the monitor to reap a session, and returns whether it did.
    pub(super) fn reap(&mut self, registry: &str, id: usize) -> bool {
        let route = format!("/v1/sessions/{registry}/{id}/reap");
        let granted = self.monitor().call("POST", &route, "").0 == 200;
        self.truth.reaps += 1;
        if granted {
            self.truth.reaps_granted += 1;
        }
        granted
    }

    /// Reaps a session that ended lately. Its files may be a later session's by now, and must then stay.
    pub(super) fn reap_an_ended_session(&mut self) {
        let count = self.truth.lives.len();
        let mut recent = count.saturating_sub(self.rng.usize(1..super::MAX_SESSIONS))..count;
        if let Some(number) = recent.find(|number| self.truth.lives[*number].has_ended()) {
            self.reap("reg", number);
        }
    }

    /// Kills the monitor, and starts another.
    pub(super) fn crash(&mut self) {
        drop(self.monitor.take());
        self.truth.crashes += 1;
        self.launch();
    }

    /// Restarts the monitor with SIGTERM, and kills one session while it is stopping.
    pub(super) fn stop_cleanly(&mut self) {
        self.monitor().process.signal(Signal::TERM);
        let mut monitor = self.monitor.take().expect("a monitor always runs");
        if let Some(session) = self.live.pop() {
            self.kill(session);
        }
        assert_eq!(monitor.process.exit_code(), Some(0), "{}", monitor.stderr());
        self.truth.stops += 1;
        self.launch();
    }

    fn launch(&mut self) {
        let sources = &self.sources[self.rng.usize(..self.sources.len())];
        self.monitor =
            Some(Monitor::launch(&self.sandbox, self.sandbox.presenced(), &["--sources", sources]));
    }
}
