//! Tells a driver which calls to make, and reads their results.
//!
//! A call is a line of JSON with a `number` and an `op`. The driver makes its calls side by side. Each
//! result is a line with that `number`, and either a `value` or an `error`. A stream has many results.
//! SIGINT cancels the call that is marked `cancellable`, as Ctrl-C would.

use std::{
    collections::{HashMap, VecDeque},
    io::{BufRead, BufReader, Write},
    process::{ChildStdin, Command, Stdio},
    sync::mpsc::{Receiver, channel},
};

use presenced_testkit::{actor::Process, patience, world::*};
use serde_json::{Value, json};

use crate::install::Language;

pub struct Driver {
    pub process: Process,
    input: ChildStdin,
    lines: Receiver<String>,
    unread: HashMap<u64, VecDeque<Value>>,
    calls: u64,
}

impl Driver {
    pub fn start(world: &World, language: Language) -> Self {
        Self::of_command(&mut language.driver(world))
    }

    pub fn of_command(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let child = process.child.as_mut().unwrap();
        let input = child.stdin.take().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { process, input, lines, unread: HashMap::new(), calls: 0 }
    }

    /// Starts a call, and returns its number. That of a `claim` then stands for the claim.
    pub fn begin(&mut self, op: &str, mut arguments: Value) -> u64 {
        self.calls += 1;
        arguments["number"] = self.calls.into();
        arguments["op"] = op.into();
        writeln!(self.input, "{arguments}").unwrap();
        self.calls
    }

    /// Returns the next result of a call.
    #[track_caller]
    pub fn result(&mut self, number: u64) -> Value {
        loop {
            if let Some(result) = self.unread.entry(number).or_default().pop_front() {
                return result;
            }
            let line = self.lines.recv_timeout(patience()).expect("the driver's result");
            let result: Value = serde_json::from_str(&line).unwrap();
            self.unread.entry(result["number"].as_u64().unwrap()).or_default().push_back(result);
        }
    }

    /// Returns the next result of a call, which must not have failed.
    #[track_caller]
    pub fn value(&mut self, number: u64) -> Value {
        let mut result = self.result(number);
        assert!(result["error"].is_null(), "{result}");
        result["value"].take()
    }

    /// Returns the error of a call, which must be of this kind and have this in its message.
    #[track_caller]
    pub fn error(&mut self, number: u64, kind: &str, message: &str) -> Value {
        let mut result = self.result(number);
        assert_fits(&result, json!({ "error": { "kind": kind } }));
        assert!(result["error"]["message"].as_str().unwrap().contains(message), "{result}");
        result["error"].take()
    }

    #[track_caller]
    pub fn call(&mut self, op: &str, arguments: Value) -> Value {
        let number = self.begin(op, arguments);
        self.value(number)
    }

    #[track_caller]
    pub fn fail(&mut self, op: &str, arguments: Value, kind: &str, message: &str) -> Value {
        let number = self.begin(op, arguments);
        self.error(number, kind, message)
    }

    /// Takes a claim, and returns the arguments that name it in later calls.
    #[track_caller]
    pub fn hold(&mut self, arguments: Value) -> Value {
        let number = self.begin("claim", arguments);
        self.value(number);
        json!({ "claim": number })
    }

    /// Whether a result of this call has come, by the time of the last one that was read.
    pub fn has_result(&self, number: u64) -> bool {
        self.unread.get(&number).is_some_and(|results| !results.is_empty())
    }
}
