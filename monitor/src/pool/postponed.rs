//! The caller's end of a request that may stay open for days, such as a wait for a claim.
//!
//! Unlike other requests, it takes no room among those that a worker has in progress. The worker is also
//! told at once when its caller leaves, since others may be waiting behind it.

use std::sync::Arc;

use presenced_core::RequestId;
use tokio::sync::oneshot;

use super::{Inbox, Message, Refusal, Responder, Response};

pub struct Postponed {
    response: oneshot::Receiver<Response>,
    inbox: Arc<Inbox>,
    uid: u32,
    request: RequestId,
    is_answered: bool,
}

impl Postponed {
    /// Also returns the worker's end.
    pub fn new(inbox: Arc<Inbox>, uid: u32, request: RequestId) -> (Self, Responder) {
        let (responder, response) = Responder::new(None);
        (Self { response, inbox, uid, request, is_answered: false }, responder)
    }

    pub async fn response(&mut self) -> Response {
        let response = (&mut self.response).await;
        self.is_answered = true;
        // A worker that ends drops its requests unanswered.
        response.unwrap_or(Err(Refusal::Stopping))
    }
}

impl Drop for Postponed {
    fn drop(&mut self) {
        if !self.is_answered {
            self.response.close();
            self.inbox.post(Message::CallerLeft(self.uid, self.request));
        }
    }
}
