//! What is done to the monitor: look-ups, reaps, stops and crashes.

use presenced_testkit::Monitor;
use rustix::process::Signal;

use super::Chaos;

impl Chaos {
    /// Waits for a monitor that is still starting.
    pub(super) fn monitor(&mut self) -> &Monitor {
        let monitor = self.monitor.take().expect("a monitor always runs");
        self.monitor.insert(monitor.ready())
    }

    /// Whether the monitor has this session as alive, with this owner.
    pub(super) fn is_known(&mut self, registry: &str, id: usize, pid: u32) -> bool {
        let (_, session) = self.monitor().call("GET", &format!("/v1/sessions/{registry}/{id}"), "");
        session["state"] == "alive" && session["pid"] == pid
    }

    /// Whether it was granted.
    pub(super) fn reap(&mut self, registry: &str, id: usize) -> bool {
        let route = format!("/v1/sessions/{registry}/{id}/reap");
        let granted = self.monitor().call("POST", &route, "").0 == 200;
        self.truth.reaps += 1;
        self.truth.reaps_granted += usize::from(granted);
        granted
    }

    /// A recent session, whose files may be a successor's by now.
    pub(super) fn reap_the_ended(&mut self) {
        let count = self.truth.lives.len();
        let mut recent = count.saturating_sub(self.rng.usize(1..super::CROWD))..count;
        if let Some(number) = recent.find(|number| self.truth.lives[*number].has_ended()) {
            self.reap("reg", number);
        }
    }

    pub(super) fn crash(&mut self) {
        drop(self.monitor.take());
        self.truth.crashes += 1;
        self.launch();
    }

    /// One session dies while the monitor is stopping.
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
