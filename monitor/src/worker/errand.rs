//! Slow work for a worker, done in batches on a thread of its own.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use super::link::Link;

pub struct Errand<Q, A> {
    gathered: Vec<Q>,
    questions: mpsc::Sender<Vec<Q>>,
    /// Each with the number of questions that it settles, and how long it took.
    answers: mpsc::Receiver<(usize, Vec<A>, Duration)>,
    /// Questions so far. They are settled in order.
    pub asked: usize,
    pub settled: usize,
    /// When the last batch came back, and how long it had taken.
    pub last: (Instant, Duration),
}

impl<Q: Send + 'static, A: Send + 'static> Errand<Q, A> {
    /// The thread ends when this is dropped.
    pub fn start(
        name: &str,
        link: &Arc<Link>,
        mut work: impl FnMut(Vec<Q>) -> Vec<A> + Send + 'static,
    ) -> std::io::Result<Self> {
        let (questions, inbox) = mpsc::channel::<Vec<Q>>();
        let (outbox, answers) = mpsc::channel();
        let mailbox = link.mailbox.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            while let Ok(mut batch) = inbox.recv() {
                batch.extend(inbox.try_iter().flatten());
                let started = Instant::now();
                // Fails only once the worker has stopped.
                let _ = outbox.send((batch.len(), work(batch), started.elapsed()));
                mailbox.bell.ring();
            }
        })?;
        Ok(Self {
            gathered: Vec::new(),
            questions,
            answers,
            asked: 0,
            settled: 0,
            last: (Instant::now(), Duration::ZERO),
        })
    }

    /// Returns whether it is the first of a new batch.
    pub fn ask(&mut self, question: Q) -> bool {
        self.asked += 1;
        self.gathered.push(question);
        self.gathered.len() == 1
    }

    pub fn send(&mut self) {
        if !self.gathered.is_empty() {
            let batch = std::mem::take(&mut self.gathered);
            self.questions.send(batch).expect("the thread lives as long as its errand");
        }
    }

    pub fn collect(&mut self) -> impl Iterator<Item = A> {
        self.answers.try_iter().flat_map(|(count, answers, took)| {
            self.last = (Instant::now(), took);
            self.settled += count;
            answers
        })
    }
}
