//! A result that has been asked for and may not be here yet.

use futures_channel::oneshot;

/// The part that asked keeps this, and looks into it whenever it is run. Dropping it discards the
/// result, so a late reply can never be mistaken for the answer to a newer request.
pub struct Pending<T>(oneshot::Receiver<T>);

/// The other end of a [`Pending`].
pub type Responder<T> = oneshot::Sender<T>;

impl<T> Pending<T> {
    pub fn new() -> (Responder<T>, Self) {
        let (responder, receiver) = oneshot::channel();
        (responder, Self(receiver))
    }

    /// Returns the result once it is here.
    pub fn take(&mut self) -> Option<T> {
        self.0.try_recv().ok().flatten()
    }
}
