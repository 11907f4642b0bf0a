//! A picture of a schedule: a line for each rank, and an arrow for each send.

use super::fabric::Flight;
use super::run::Run;
use crate::ensemble::Ensemble;
use crate::links::{LinkModel, Links};
use crate::schedule::Span;
use crate::topology::Topology;

const LEFT: usize = 150;
const TOP: usize = 96;
const STEP: usize = 130;
const ROW: usize = 44;
const LEAST_WIDTH: usize = 640;

/// With more ranks, the blocks' numbers would cover one another, and are left to tooltips.
const MAX_LABELLED_RANKS: usize = 12;

/// Each reach's name and colour, in the order of the enum.
const LEGEND: [(&str, &str); 4] = [
    ("within a server", "#0072b2"),
    ("between servers", "#d55e00"),
    ("between super pods", "#009e73"),
    ("between domains", "#cc79a7"),
];

/// An SVG image of one chunk, with each send in the earliest step in which it can happen.
pub fn draw(ensemble: &Ensemble, topology: &Topology, title: &str) -> String {
    // On links that take one unit of time whatever they carry, time counts steps.
    let link = LinkModel { bandwidth: f64::INFINITY, latency: 1.0, overhead: 0.0, burst: 0.0 };
    let links = Links { memory: link, domain: link, network: link, pod: link };
    let mut flights = Vec::new();
    let run = Run::new(ensemble, topology, &links, 0.0);
    let steps = run.play(1, || {}, |flight| flights.push(flight)).seconds as usize;

    let width = (LEFT + steps * STEP + 40).max(LEAST_WIDTH);
    let height = TOP + topology.ranks() * ROW;
    let title = title.replace('&', "&amp;").replace('<', "&lt;");
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(r#"<text x="12" y="24" font-size="15">{title}</text>"#),
    ];
    for (index, (name, colour)) in LEGEND.iter().enumerate() {
        if flights.iter().any(|flight| flight.reach as usize == index) {
            let x = 12 + index * 140;
            lines.push(format!(r#"<marker id="tip{index}" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" orient="auto"><path d="M0 0L8 4L0 8z" fill="{colour}"/></marker>"#));
            lines.push(format!(r#"<text x="{x}" y="44" fill="{colour}">{name}</text>"#));
        }
    }
    for step in 0..steps {
        let (x, y) = (LEFT + step * STEP + STEP / 2, TOP - ROW / 2 - 6);
        lines.push(format!(
            r#"<text x="{x}" y="{y}" text-anchor="middle">step {}</text>"#,
            step + 1
        ));
    }
    let heights = draw_ranks(topology, width, &mut lines);
    let labelled = topology.ranks() <= MAX_LABELLED_RANKS;
    let same_arrow = |a: &Flight, b: &Flight| (a.from, a.to, a.sent) == (b.from, b.to, b.sent);
    flights.sort_by_key(|flight| (flight.sent as usize, flight.from, flight.to));
    let (arrows, labels): (Vec<_>, Vec<_>) =
        flights.chunk_by(same_arrow).map(|flights| arrow(flights, &heights)).unzip();
    lines.extend(arrows);
    lines.extend(labels.into_iter().filter(|_| labelled));
    lines.push("</svg>\n".into());
    lines.join("\n")
}

/// Draws a band for each server and a line for each rank, and returns the lines' heights.
fn draw_ranks(topology: &Topology, width: usize, lines: &mut Vec<String>) -> Vec<usize> {
    let (mut heights, mut y) = (vec![0; topology.ranks()], TOP);
    for server in 0..topology.servers() {
        let ranks = topology.ranks_on(server);
        let (top, height) = (y - ROW / 2 + 2, ranks.len() * ROW - 4);
        lines.push(format!(
            r##"<rect x="6" y="{top}" width="{}" height="{height}" rx="4" fill="#f2f2f2"/>"##,
            width - 12
        ));
        lines.push(format!(r#"<text x="12" y="{}">server {server}</text>"#, y + 4));
        for &rank in ranks {
            lines.push(format!(r#"<text x="88" y="{}">rank {rank}</text>"#, y + 4));
            lines.push(format!(r##"<path d="M{LEFT} {y}H{}" stroke="#bbb"/>"##, width - 20));
            (heights[rank], y) = (y, y + ROW);
        }
    }
    heights
}

/// The arrow and the label for all that one rank sends another in one step.
fn arrow(flights: &[Flight], heights: &[usize]) -> (String, String) {
    let Flight { from, to, reach, sent, .. } = flights[0];
    let (index, colour) = (reach as usize, LEGEND[reach as usize].1);
    let (x, start, end) = (LEFT + sent as usize * STEP, heights[from], heights[to]);
    let blocks: Vec<_> = flights.iter().map(|flight| numbers(flight.blocks)).collect();
    let blocks = blocks.join(",");
    let (label_x, label_y) = (x + STEP / 4, (3 * start + end) / 4 + 3);
    (
        format!(
            r#"<path d="M{x} {start}L{} {end}" stroke="{colour}" marker-end="url(#tip{index})"><title>rank {from} to rank {to}: blocks {blocks}</title></path>"#,
            x + STEP
        ),
        format!(
            r##"<text x="{label_x}" y="{label_y}" font-size="10" text-anchor="middle" stroke="#f2f2f2" stroke-width="3" paint-order="stroke">{blocks}</text>"##
        ),
    )
}

fn numbers(span: Span) -> String {
    match span.count {
        ..=4 => span.numbers().map(|number| number.to_string()).collect::<Vec<_>>().join(","),
        count => format!("{},{}..{}", span.first, span.nth(1), span.nth(count - 1)),
    }
}
