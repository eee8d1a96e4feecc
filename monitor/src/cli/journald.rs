//! `presenced run --log-events`, which copies the events that an operator should see to systemd's
//! journal. Where there is no journal, they go to standard error.

use std::{fmt::Display, os::unix::net::UnixDatagram, sync::Arc, time::Duration};

use presenced_api::{Envelope, Event, Header, text::shown};
use presenced_server::stream::Events;

use tokio::sync::oneshot;

use super::narrate::{self, text};
use crate::events::{EventStore, Reader};

const JOURNALD_SOCKET: &str = "/run/systemd/journal/socket";
/// How long journald may take to accept an entry, and how long a stopping monitor waits for the
/// last entries.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Reads the event store on a thread of its own, so that no death waits for journald.
pub struct JournaldForwarder(oneshot::Receiver<()>);

impl JournaldForwarder {
    pub fn start(event_store: Arc<EventStore>) -> std::io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let (done, finished) = oneshot::channel();
        // It starts with this run's first event, or with the next event if that one is gone.
        let mut reader = Reader::open(event_store.clone(), Some(event_store.opened_after), true)
            .or_else(|| Reader::open(event_store.clone(), None, true));
        let copy = async move {
            while let Some(current) = &mut reader {
                match current.read(|header, line| write(&socket, header, line)).await {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(error) => {
                        log::error!("--log-events has skipped some events: {error}");
                        reader = Reader::open(event_store.clone(), None, true);
                    }
                }
            }
            drop(done);
        };
        std::thread::Builder::new()
            .name("journald".into())
            .spawn(move || runtime.block_on(copy))?;
        Ok(Self(finished))
    }

    /// Waits for the last entries to be sent. Call it after the event store is closed.
    pub async fn finish(self) {
        let _ = tokio::time::timeout(TIMEOUT, self.0).await;
    }
}

/// Returns the syslog priority of an event, or `None` if the event is not forwarded.
fn priority(event: &Header) -> Option<libc::c_int> {
    Some(match (&*event.r#type, event.outcome.as_deref()) {
        ("gap", _) | (_, Some("crashed" | "oom")) => libc::LOG_ERR,
        ("stuck" | "unresponsive" | "orphans", _) | (_, Some("failed" | "killed")) => {
            libc::LOG_WARNING
        }
        ("dead" | "indeterminate", None) => libc::LOG_NOTICE,
        ("dead" | "withdrawn" | "exited" | "responsive", _) => libc::LOG_INFO,
        _ => return None,
    })
}

/// Sends one event to journald, unless it is of a type that is not forwarded.
fn write(socket: &UnixDatagram, header: &Header, line: &[u8]) {
    let Some(priority) = priority(header) else { return };
    let Ok(envelope) = Envelope::parse(line) else { return };
    let message = narrate::plain_event(&envelope);
    let mut entry =
        Entry(format!("MESSAGE={message}\nPRIORITY={priority}\nSYSLOG_IDENTIFIER=presenced\n"));
    entry.add_event(&envelope);
    if socket.send_to(entry.0.as_bytes(), JOURNALD_SOCKET).is_err() {
        log::info!("{message}");
    }
}

/// An entry in journald's native protocol, which has one `NAME=value` on each line.
struct Entry(String);

impl Entry {
    /// Adds `PRESENCED_NAME`, if there is a value. Its newlines are escaped, so that a user's text
    /// cannot start another field.
    fn add(&mut self, name: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.0 += &format!("PRESENCED_{name}={}\n", text(value));
        }
    }

    fn add_event(&mut self, envelope: &Envelope) {
        let event = &envelope.event;
        self.add("SEQ", Some(envelope.seq));
        self.add("TYPE", Some(event.type_name()));
        if let Some(about) = &envelope.about {
            self.add("REGISTRY", Some(&about.registry));
            self.add("ID", about.id.as_ref());
            self.add("GENERATION", about.generation);
            self.add("UID", Some(about.uid));
            self.add("PID", about.pid);
            self.add("COMM", about.comm.as_ref());
        }
        self.add("REASON", event.reason());
        self.add("OUTCOME", event.outcome().map(<&str>::from));
        if let Some(exit) = event.exit() {
            self.add("EXIT_CODE", exit.code);
            self.add("SIGNAL", exit.signal.as_ref());
            self.add("AFTER_SIGNAL", exit.after_signal.as_ref().map(|caught| &caught.signal));
            self.add("PEAK_RSS_BYTES", exit.peak_rss_bytes);
            if let Some(sender) = exit.culprit() {
                self.add("SENDER_PID", sender.pid);
                self.add("SENDER_UID", Some(sender.uid));
                self.add("SENDER_COMM", sender.comm.as_ref());
                self.add("SENDER_SESSION", sender.session.as_ref());
            }
        }
        if let Event::Orphans { orphans, .. } = event {
            self.add("ORPHANS", Some(orphans.count));
            self.add("RSS_BYTES", Some(orphans.rss_bytes));
        }
        if let Event::Dead { source, lifetime_ms, cgroup, .. } = event {
            self.add("SOURCE", source.as_ref());
            self.add("LIFETIME_MS", *lifetime_ms);
            self.add("CGROUP", cgroup.as_ref());
        }
        if let Some(context) = event.context() {
            self.add("RECORD", context.record.map(|path| shown(path.0.as_ref())));
            self.add("ENDPOINT", context.endpoint.map(|path| shown(path.0.as_ref())));
            self.add("META", context.meta.as_ref().map(narrate::meta));
        }
    }
}
