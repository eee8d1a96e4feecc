//! Seeded mutations of good input, for the parsers. `FUZZ_FACTOR=N` runs N times as many.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

pub const EXTREMES: [u64; 8] = [0, 1, 1 << 22, 1 << 31, 0xFFFF_FFFF, 1 << 53, 1 << 63, u64::MAX];

const TOKENS: [&[u8]; 16] = [
    b"\0",
    b"\n",
    b"\r\n",
    b" ",
    b"\"",
    b"\\",
    b"\\u0000",
    b"[",
    b"{\"a\":",
    b"null",
    b"-",
    b"1e999",
    b"/",
    b"%",
    b"\xFF",
    b"\xE2\x80\xAE",
];

/// Gives `check` the samples, and then `rounds` mutants of them. A panic names its input.
pub fn fuzz(samples: &[impl AsRef<[u8]>], rounds: u64, mut check: impl FnMut(&[u8])) {
    let factor = std::env::var("FUZZ_FACTOR").map_or(1, |factor| factor.parse::<u64>().unwrap());
    let samples: Vec<_> = samples.iter().map(AsRef::as_ref).collect();
    let mutant = |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut input = samples[rng.usize(..samples.len())].to_vec();
        (0..rng.u8(1..=4)).for_each(|_| mutate(&mut input, &samples, rng));
        input
    };
    for input in
        samples.iter().map(|sample| sample.to_vec()).chain((0..rounds * factor).map(mutant))
    {
        let checked = catch_unwind(AssertUnwindSafe(|| check(&input)));
        assert!(checked.is_ok(), "with the input b\"{}\"", input.escape_ascii());
    }
}

fn span(bytes: &[u8], rng: &mut Rng) -> std::ops::Range<usize> {
    let (start, longest) = (rng.usize(..=bytes.len()), 1 << rng.u8(..8));
    start..bytes.len().min(start + rng.usize(..=longest))
}

fn mutate(input: &mut Vec<u8>, samples: &[&[u8]], rng: &mut Rng) {
    let (span, extreme) = (span(input, rng), EXTREMES[rng.usize(..EXTREMES.len())]);
    let (start, end) = (span.start, input.len());
    let (replaced, with) = match rng.u8(..8) {
        0 => (span, Vec::new()),
        1 => (start..end, Vec::new()),
        2 => (start..end.min(start + 1), vec![rng.u8(..)]),
        3 => {
            (start..start, TOKENS[rng.usize(..TOKENS.len())].repeat(rng.choice([1, 300]).unwrap()))
        }
        4 => (start..start, input[span].repeat(1 << rng.u8(..8))),
        5 => {
            let other = samples[rng.usize(..samples.len())];
            (span, other[self::span(other, rng)].to_vec())
        }
        // The next number in a text, and a word in a binary format.
        6 => {
            let first = (start..end).find(|at| input[*at].is_ascii_digit()).unwrap_or(end);
            let last = (first..end).find(|at| !input[*at].is_ascii_digit()).unwrap_or(end);
            (first..last, extreme.to_string().into_bytes())
        }
        _ => {
            let word = rng.choice([extreme as u32, start as u32 % 8]).unwrap();
            (start & !3..end.min((start & !3) + 4), word.to_ne_bytes().to_vec())
        }
    };
    input.splice(replaced, with);
}
