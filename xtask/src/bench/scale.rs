//! Measures what many sessions cost: start-up, memory, idle CPU, one more session, and killing them all.

use std::path::Path;

use anyhow::Result;

use super::{Scores, median, swarm::Swarm, usage};

const ROUNDS: usize = 3;

/// The results of one [`Case`].
struct Figures {
    startup: f64,
    /// The baseline's start-up in seconds, and its resident memory in MB.
    baseline: Option<(f64, f64)>,
    resident_mb: f64,
    idle_percent: Option<f64>,
    /// The monitor's CPU time for one more session.
    newcomer_ms: f64,
    /// The seconds from the kill of all the sessions until every file is gone.
    reclaim: f64,
    /// How many deaths in that kill did not name the signal's sender.
    senders_lost: usize,
}

#[derive(Clone, Copy, Default)]
struct Case<'a> {
    sessions: usize,
    sources: Option<&'a str>,
    baseline: Option<&'a Path>,
    measures_idle: bool,
}

/// Measures one case, and prints its row.
fn run(
    binary: &Path,
    Case { sessions, sources, baseline, measures_idle }: Case,
) -> Result<Figures> {
    let swarm = Swarm::new(binary, sessions, "");
    let arguments = match sources {
        Some(list) => vec!["--sources", list],
        None => Vec::new(),
    };
    // The first walk of a new process's /proc directory is slow, so an untimed start does that.
    swarm.watch(binary, &arguments)?;
    let measure = |old| {
        let (monitor, startup) = swarm.watch(old, &arguments)?;
        anyhow::Ok((startup, usage::resident_mb(&monitor)?))
    };
    let baseline = baseline.map(measure).transpose()?;
    let (monitor, startup) = swarm.watch(binary, &arguments)?;
    let resident_mb = usage::resident_mb(&monitor)?;
    let idle_percent = if measures_idle { Some(usage::idle_percent(&monitor)?) } else { None };
    let newcomer_ms = swarm.cost_of_one_more(&monitor)?;
    let (reclaim, senders_lost) = swarm.kill(&monitor)?;

    let cell = |figure: Option<String>| figure.unwrap_or("-".to_owned());
    println!(
        "| {sessions} | {} | {startup:.2} s | {resident_mb:.1} MB | {} | {} | {newcomer_ms:.2} ms | {reclaim:.2} s | {} |",
        sources.unwrap_or("all"),
        cell(baseline.map(|(seconds, size)| format!("{seconds:.2} s, {size:.1} MB"))),
        cell(idle_percent.map(|percent| format!("{percent:.3}%"))),
        cell(if sources.is_none() { Some(senders_lost.to_string()) } else { None }),
    );
    Ok(Figures { startup, baseline, resident_mb, idle_percent, newcomer_ms, reclaim, senders_lost })
}

pub fn measure(
    binary: &Path,
    baseline: Option<&Path>,
    huge: bool,
    scores: &mut Scores,
) -> Result<()> {
    println!(
        "\n| Sessions | Sources | Start-up | Resident | The baseline's | Idle CPU | CPU for one more | Mass kill to all gone | Senders lost |"
    );
    println!("|{}", "---|".repeat(9));
    let of = |sessions| Case { sessions, ..Case::default() };
    let none = run(binary, Case { baseline, ..of(0) })?;
    let few = run(binary, of(1000))?;
    let mut many = Vec::new();
    let mut most = None;
    for round in 0..ROUNDS {
        many.push(run(binary, Case { baseline, measures_idle: round == 0, ..of(10_000) })?);
        // The largest case runs between the others, because a host's speed drifts.
        if huge && round == ROUNDS / 2 {
            most = Some(run(binary, Case { measures_idle: true, ..of(100_000) })?);
        }
    }
    run(binary, Case { sources: Some("pidfd,inotify"), ..of(10_000) })?;

    let typical = |figure: fn(&Figures) -> Option<f64>| {
        median(&many.iter().filter_map(figure).collect::<Vec<_>>())
    };
    let each = (typical(|f| Some(f.resident_mb)) - none.resident_mb) / 10.0;
    scores.at_most("Memory per session, at 10,000", each, " KB", 1.2);
    scores.at_most("Idle CPU at 10,000", typical(|f| f.idle_percent), "%", 0.1);
    let newcomer = typical(|f| Some(f.newcomer_ms)) / few.newcomer_ms;
    scores.at_most("One more session, at 10,000 against 1,000", newcomer, "×", 5.0);
    let lost = many.iter().map(|f| f.senders_lost as f64).sum();
    scores.at_most("Senders lost in the mass kills of 10,000", lost, "", 0.0);
    if baseline.is_some() {
        let ratio = typical(|f| Some(f.baseline?.0 / f.startup));
        scores.at_least("Start-up at 10,000, faster than the baseline", ratio, "×", 2.0);
    }
    if let Some(Figures { startup, reclaim, .. }) = most {
        let ratios =
            [startup / typical(|f| Some(f.startup)), reclaim / typical(|f| Some(f.reclaim))];
        scores.at_most("Start-up, 100,000 against 10,000", ratios[0], "×", 12.0);
        scores.at_most("Mass kill, 100,000 against 10,000", ratios[1], "×", 12.0);
    }
    Ok(())
}
