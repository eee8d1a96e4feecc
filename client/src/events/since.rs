//! What `--since` takes.

use std::str::FromStr;

use anyhow::Context;
use jiff::{Timestamp, Zoned, civil, tz::TimeZone};
use presenced_api::Period;

#[derive(Clone, Copy)]
pub enum Since {
    Seq(u64),
    Time(Timestamp),
}

impl FromStr for Since {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        if let Ok(seq) = text.parse() {
            return Ok(Self::Seq(seq));
        }
        // To the parser of durations, 10:00:00 is ten hours.
        if let Some(Ok(Period(ago))) =
            (!text.contains(':')).then(|| text.trim_end_matches(" ago").parse())
        {
            return Ok(Self::Time(Timestamp::now().saturating_sub(ago)?));
        }
        if let Ok(time) = text.parse() {
            return Ok(Self::Time(time));
        }
        let today = Zoned::now().date();
        let local = match text {
            "today" => Ok(today.into()),
            "yesterday" => today.yesterday().map(Into::into),
            _ => text.parse::<civil::DateTime>().or_else(|_| Ok(today.to_datetime(text.parse()?))),
        };
        let local = local.ok().context(
            "expected a sequence number, a duration such as 5m, a time such as 10:00, today or yesterday",
        )?;
        Ok(Self::Time(local.to_zoned(TimeZone::system())?.timestamp()))
    }
}
