//! Checks that events are written as they always were, and are read whichever release wrote them.

use presenced_api::{
    EVENT_TYPES, Envelope, Event, Header, Outcome, reply::Session, text::json_line,
};

const ABOUT: &str = r#""registry":"reg","id":"a","generation":2,"uid":7,"pid":9,"comm":"node""#;
const CONTEXT: &str = r#""meta":{"z":1,"a":[1.50]},"record":"/r/a.json","endpoint":null"#;
const EXIT: &str = r#""exit":{"code":null,"signal":"SIGKILL","core":false,"oom":false,"sender":{"pid":3,"uid":0,"comm":"sh","ancestors":[{"pid":2,"uid":0,"comm":"cron"}],"session":"reg/b","session_uid":0},"after_signal":null,"peak_rss_bytes":4096},"outcome":"killed""#;
const BY: &str = r#""by":{"pid":null,"uid":0,"comm":null}"#;
const TIME: &str = "2027-01-05T10:00:00.000000Z";

fn line(kind: &str, fields: &[&str]) -> String {
    let head = format!(r#""v":1,"seq":5,"time":"{TIME}","type":"{kind}""#);
    format!("{{{}}}\n", [&[head.as_str()], fields].concat().join(","))
}

fn parse(line: &str) -> Envelope {
    Envelope::parse(line.as_bytes()).unwrap()
}

#[test]
fn every_type_is_written_back_byte_for_byte() {
    let appearance = r#""reason":null,"detail":null,"predecessor":1,"endpoint":"/s","record":null,"meta":null,"cwd":"/w","started":null"#;
    let orphan = r#"{"registry":"reg","id":"a","generation":2,"pid":10,"ppid":1,"uid":7,"comm":"node","start_ticks":5,"rss_bytes":8,"listening":["tcp:127.0.0.1:80"],"orphan":true,"spared":null}"#;
    let orphans = format!(r#""count":1,"rss_bytes":8,"complete":true,"processes":[{orphan}]"#);
    let cause = r#""reason":"process-exit","source":"pidfd""#;
    let file = r#""path":"/r/a.json","kind":"record""#;
    let host = r#""host":"web1""#;
    let lines = [
        line("alive", &[ABOUT, appearance]),
        line("indeterminate", &[ABOUT, appearance]),
        line("dead", &[ABOUT, cause, EXIT, r#""lifetime_ms":4,"cgroup":"/""#, CONTEXT]),
        line("withdrawn", &[ABOUT, r#""reason":"reaped""#, BY, CONTEXT]),
        line("withdrawn", &[ABOUT, r#""reason":"released""#, CONTEXT]),
        line("exited", &[ABOUT, EXIT, CONTEXT]),
        line("orphans", &[ABOUT, &orphans, CONTEXT]),
        line("unresponsive", &[ABOUT, r#""reason":"frozen","detail":"d""#, CONTEXT]),
        line("responsive", &[ABOUT]),
        line("removed", &[ABOUT, file, r#""origin":"operator""#, BY]),
        line("kept", &[ABOUT, file, r#""reason":"grace","detail":"d""#]),
        line("stuck", &[ABOUT, &format!(r#""reason":"pid-reused","since":"{TIME}""#)]),
        line("started", &[r#""version":"1","boot_id":"b","sources":["probe"],"dry_run":false"#]),
        line("stopped", &[]),
        line("gap", &[r#""lost":null"#]),
        line("unreachable", &[host]),
        line("reachable", &[host]),
        line("forgotten", &[host]),
        line("forgotten", &[host, ABOUT, CONTEXT]),
    ];
    let mut types = Vec::new();
    for line in lines {
        let envelope = parse(&line);
        assert!(!matches!(envelope.event, Event::Unknown { .. }), "{line}");
        assert_eq!(json_line(&envelope), line);
        let header = Header::parse(line.as_bytes()).unwrap();
        assert_eq!(header.r#type, envelope.event.type_name());
        assert_eq!(header.outcome.as_deref(), envelope.event.outcome().map(<&str>::from));
        assert_eq!(header.uid, envelope.about.map(|about| about.uid));
        types.push(header.r#type);
    }
    types.dedup();
    assert_eq!(types, EVENT_TYPES);
}

#[test]
fn the_logs_of_earlier_releases_are_understood() {
    let log = [
        include_str!("../../tests/fixtures/state-0.1.0/events.jsonl.2"),
        include_str!("../../tests/fixtures/state-0.1.0/events.jsonl.1"),
        include_str!("../../tests/fixtures/state-0.1.0/events.jsonl"),
        include_str!("../../tests/fixtures/state-0.2.0/events.jsonl"),
    ];
    for line in log.concat().lines() {
        assert!(!matches!(parse(line).event, Event::Unknown { .. }), "{line}");
    }
}

#[test]
fn an_unknown_type_keeps_its_fields() {
    let line = line("moved", &[ABOUT, r#""kind":7,"reason":"why""#]);
    let envelope = parse(&line);
    assert_eq!(envelope.event.type_name(), "moved");
    assert_eq!(envelope.event.reason().as_deref(), Some("why"));
    assert_eq!(json_line(&envelope), line);
}

#[test]
fn a_death_with_unknown_words_and_fields_is_still_a_death() {
    let fields = r#""reason":"new","source":"new","outcome":"new","new":{"a":1}"#;
    let event = parse(&line("dead", &[ABOUT, fields])).event;
    assert!(matches!(event, Event::Dead { reason, outcome: None, .. } if reason == "new"));
}

#[test]
fn a_session_with_an_unknown_symptom_is_still_unresponsive() {
    let json = format!(
        r#"{{{ABOUT},"state":"alive","since":"{TIME}","unresponsive":"new","outcome":"oom","new":1}}"#
    );
    let session: Session = serde_json::from_str(&json).unwrap();
    assert_eq!(session.unresponsive.as_deref(), Some("new"));
    assert!(session.view.outcome == Some(Outcome::Oom));
}
