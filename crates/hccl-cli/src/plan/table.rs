//! The candidates, side by side.

use std::io::{self, Write};

use hccl::plan::Candidate;

/// The first candidate is the chosen one.
pub fn write(out: &mut impl Write, candidates: &[Candidate], bytes: usize) -> io::Result<()> {
    let width = candidates.iter().map(|candidate| candidate.name.len()).max().unwrap_or(0);
    let mut row = |mark, [name, time, speed, sent, source]: [&str; 5]| {
        writeln!(out, "{mark} {name:width$}  {time:>14}  {speed:>13}  {sent:>16}  {source}")
    };
    row(' ', ["plan", "time (us)", "alg bw (GB/s)", "server sends (B)", "priced by"])?;
    for (index, candidate) in candidates.iter().enumerate() {
        let time = format!("{:.1}", candidate.seconds * 1e6);
        let speed = Some(bytes as f64 / candidate.seconds / 1e9).filter(|speed| speed.is_finite());
        let speed = speed.map_or("-".into(), |speed| format!("{speed:.3}"));
        let sent = candidate.network_bytes.map_or("-".into(), |bytes| bytes.to_string());
        let source = if candidate.is_simulated { "simulation" } else { "formula" };
        row(if index == 0 { '*' } else { ' ' }, [&candidate.name, &time, &speed, &sent, source])?;
    }
    Ok(())
}
