//! The counters behind `/metrics`. The event store updates them with each event, once for the
//! event's user and once for all users together. Labels are registry names and our own constants,
//! and never a user's text.

use std::{collections::HashMap, time::Duration};

use presenced_api::{About, Event, Outcome};
use presenced_core::{Death, FileKind, KeepReason, Origin, Withdrawal};
use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, Opts, core::Collector, proto::MetricFamily,
};
use strum::VariantNames;

use crate::sources::Source;

const DELAY_BUCKETS: &[f64] = &[0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0];

/// One set of counters. A clone shares its counts with the original.
#[derive(Clone)]
pub struct Counters {
    endings: IntCounterVec,
    outcomes: IntCounterVec,
    removals: IntCounterVec,
    kept: IntCounterVec,
    orphans: IntCounterVec,
    delay: HistogramVec,
}

impl Default for Counters {
    fn default() -> Self {
        let counter = |name: &str, help: &str, labels| {
            IntCounterVec::new(Opts::new(name, help), labels).expect("the names are constants")
        };
        let delay = HistogramOpts::new(
            "presenced_retraction_delay_seconds",
            "Time from a source's report of a death to the retraction of the record.",
        );
        Self {
            endings: counter(
                "presenced_endings_total",
                "Sessions that ended.",
                &["registry", "type", "reason", "source"],
            ),
            outcomes: counter(
                "presenced_outcomes_total",
                "Ended sessions whose owner's exit status is known.",
                &["registry", "outcome"],
            ),
            removals: counter(
                "presenced_removals_total",
                "Files removed.",
                &["registry", "kind", "origin"],
            ),
            kept: counter(
                "presenced_kept_total",
                "Times a file was left in place.",
                &["registry", "reason"],
            ),
            orphans: counter(
                "presenced_orphans_total",
                "Processes that were reported as orphans.",
                &["registry"],
            ),
            delay: HistogramVec::new(delay.buckets(DELAY_BUCKETS.into()), &["registry"])
                .expect("the names are constants"),
        }
    }
}

impl Counters {
    /// Creates every series that this registry can have. Prometheus's `increase()` would miss the
    /// first count of a series that did not start at zero.
    pub fn start_at_zero(&self, registry: &str, sources: &[Source]) {
        for reason in Death::VARIANTS {
            for source in sources {
                self.endings.with_label_values(&[registry, "dead", reason, source.into()]);
            }
        }
        for reason in Withdrawal::VARIANTS {
            self.endings.with_label_values(&[registry, "withdrawn", reason, "none"]);
        }
        for outcome in Outcome::VARIANTS {
            self.outcomes.with_label_values(&[registry, outcome]);
        }
        for kind in FileKind::VARIANTS {
            for origin in Origin::VARIANTS {
                self.removals.with_label_values(&[registry, kind, origin]);
            }
        }
        for reason in KeepReason::VARIANTS {
            self.kept.with_label_values(&[registry, reason]);
        }
        self.orphans.with_label_values(&[registry]);
        self.delay.with_label_values(&[registry]);
    }

    /// Returns the counts, sorted so that two scrapes can be compared.
    pub fn collect(&self) -> Vec<MetricFamily> {
        let counters = [&self.endings, &self.outcomes, &self.removals, &self.kept, &self.orphans];
        let mut families: Vec<_> = counters.into_iter().flat_map(Collector::collect).collect();
        families.extend(self.delay.collect());
        for family in &mut families {
            family.mut_metric().sort_by(|a, b| a.get_label().cmp(b.get_label()));
        }
        families
    }
}

#[derive(Default)]
pub struct Metrics {
    /// The counters of each uid. The key `None` has the totals for all users.
    by_user: HashMap<Option<u32>, Counters>,
}

impl Metrics {
    /// Calls `update` on this user's counters and on the totals.
    fn update(&mut self, uid: u32, update: impl Fn(&Counters)) {
        for user in [None, Some(uid)] {
            update(self.by_user.entry(user).or_default());
        }
    }

    pub fn count(&mut self, about: &About, event: &Event) {
        let registry = &*about.registry;
        self.update(about.uid, |counters| {
            if let Some(outcome) = event.outcome() {
                counters.outcomes.with_label_values(&[registry, outcome.into()]).inc();
            }
            match event {
                Event::Dead { reason, source, .. } => {
                    let source = source.as_deref().unwrap_or("none");
                    counters.endings.with_label_values(&[registry, "dead", reason, source]).inc();
                }
                Event::Withdrawn { reason, .. } => {
                    counters
                        .endings
                        .with_label_values(&[registry, "withdrawn", reason, "none"])
                        .inc();
                }
                Event::Removed { kind, origin, .. } => {
                    counters.removals.with_label_values(&[registry, kind, origin]).inc();
                }
                Event::Kept { reason, .. } => {
                    counters.kept.with_label_values(&[registry, reason]).inc();
                }
                Event::Orphans { orphans, .. } => {
                    counters.orphans.with_label_values(&[registry]).inc_by(orphans.count);
                }
                _ => {}
            }
        });
    }

    pub fn observe_delay(&mut self, about: &About, delay: Duration) {
        self.update(about.uid, |counters| {
            counters.delay.with_label_values(&[&*about.registry]).observe(delay.as_secs_f64())
        });
    }

    /// Returns one user's counters, or with `None` the totals.
    pub fn of(&self, user: Option<u32>) -> Counters {
        self.by_user.get(&user).cloned().unwrap_or_default()
    }
}
