//! Keeps the latest endings of sessions, each with its cause.

use std::collections::VecDeque;

use presenced_api::{About, Envelope, Event, ExitCause, LOCAL, Outcome, Time};
use presenced_commands::narrate;

const LIMIT: usize = 200;

pub struct Death {
    pub about: About,
    pub time: Time,
    pub outcome: Option<Outcome>,
    /// This is safe to print.
    pub cause: String,
}

/// The newest is first.
#[derive(Default)]
pub struct Deaths(pub VecDeque<Death>);

impl Deaths {
    pub fn handle_event(&mut self, envelope: &Envelope) {
        let Some(about) = &envelope.about else { return };
        let event = &envelope.event;
        let exit_cause = event.exit().and_then(short_cause);
        match event {
            Event::Dead { reason, .. } | Event::Withdrawn { reason, .. } => {
                // Claims end all the time, and that is news only if the holder has failed.
                if *about.registry == *LOCAL && !is_failure(event.outcome()) {
                    return;
                }
                self.0.push_front(Death {
                    about: about.clone(),
                    time: envelope.time,
                    outcome: event.outcome(),
                    cause: exit_cause.unwrap_or_else(|| narrate::death_reason(reason)),
                });
                self.0.truncate(LIMIT);
            }
            // A program that removes its own record ends its session before it exits.
            Event::Exited { outcome, .. } => {
                let death = self.0.iter_mut().find(|it| it.about.generation == about.generation);
                if let (Some(death), Some(cause)) = (death, exit_cause) {
                    death.outcome = *outcome;
                    death.cause = cause;
                }
            }
            _ => {}
        }
    }
}

/// A line has no room for both the process that sent a signal and its session, so the session is enough.
fn short_cause(exit: &ExitCause) -> Option<String> {
    let Some(session) = exit.culprit().and_then(|sender| sender.session.as_ref()) else {
        return narrate::exit_cause(exit);
    };
    let mut without_sender = ExitCause { sender: None, ..exit.clone() };
    if let Some(caught) = &mut without_sender.after_signal {
        caught.sender = None;
    }
    Some(format!("{} from {}", narrate::exit_cause(&without_sender)?, narrate::text(session)))
}

/// An outcome that is not known does not count as a failure.
pub fn is_failure(outcome: Option<Outcome>) -> bool {
    outcome.is_some_and(|outcome| outcome != Outcome::Clean)
}
