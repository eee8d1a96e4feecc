//! Follows a server's events, and opens the stream again whenever it is cut off or the server restarts.

use presenced_api::{Envelope, Filter, Header, reply::Listing, request::Position};
use tokio::time::sleep;

use crate::{Client, Error, EventStream, RETRY_INTERVAL, Reply};

/// A place in a server's event log.
#[derive(Clone, Debug, PartialEq)]
pub struct Cursor {
    /// The number of the last event before this place.
    pub seq: u64,
    /// The id of the log, since a new log counts from 1 again. With `None`, any log will do.
    pub log: Option<String>,
}

impl Cursor {
    /// Returns the place of a listing. Following from there gives exactly the changes since that listing.
    pub fn of(listing: &Reply<Listing>) -> Self {
        Self { seq: listing.value.seq, log: listing.log.clone() }
    }
}

/// An endless stream of events, which gives each one once and in order.
pub struct Follower {
    client: Client,
    /// This is applied here and not by the server, so that the cursor also moves past unwanted events.
    /// Otherwise the log could rotate past it, though no wanted event was missed.
    filter: Filter,
    cursor: Cursor,
    /// This is `None` while the server is away.
    stream: Option<EventStream>,
}

impl Client {
    /// Follows the events after `cursor`, or with `None` those from now on. It fails if the server
    /// cannot be reached now. After that, the follower waits for a server that is away.
    pub async fn follow(&self, cursor: Option<Cursor>, filter: Filter) -> Result<Follower, Error> {
        // This first stream only lets the server refuse the filter, and says where to start.
        let stream = open(self, cursor.as_ref(), &filter).await?;
        let cursor = Cursor { seq: stream.since, log: stream.log.clone() };
        let stream = open(self, Some(&cursor), &Filter::default()).await?;
        Ok(Follower {
            client: self.clone(),
            filter: filter.without_blanks(),
            cursor,
            stream: Some(stream),
        })
    }
}

impl Follower {
    /// Returns the next event. It never skips one: if some were lost, it fails with [`Error::EventsLost`].
    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Envelope, Error> {
        loop {
            let Some(stream) = &mut self.stream else {
                sleep(RETRY_INTERVAL).await;
                match open(&self.client, Some(&self.cursor), &Filter::default()).await {
                    Ok(stream) => self.stream = Some(stream),
                    Err(error) if error.is_temporary() => {}
                    Err(error) => return Err(error),
                }
                continue;
            };
            let Ok(Some(line)) = stream.next_line().await else {
                self.stream = None;
                continue;
            };
            let event = Envelope::parse(&line)
                .map_err(|error| Error::BadReply(self.client.server(), error.to_string()))?;
            self.cursor.seq = event.seq;
            if Header::parse(&line).is_some_and(|header| self.filter.admits(&header)) {
                return Ok(event);
            }
        }
    }

    /// Returns the place after the last event that was read, from which a later run can go on.
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }
}

async fn open(
    client: &Client,
    cursor: Option<&Cursor>,
    filter: &Filter,
) -> Result<EventStream, Error> {
    let position = Position { since: cursor.map(|cursor| cursor.seq), follow: true };
    let log = cursor.and_then(|cursor| cursor.log.as_deref());
    match client.with_timeout(client.events(position, filter)).await {
        Ok(stream) if stream.is_other_log_than(log) => Err(Error::EventsLost),
        Err(error) if error.has_code("gone") => Err(Error::EventsLost),
        result => result,
    }
}
