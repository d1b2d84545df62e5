//! Draws CPU per answer as an SVG bar chart.

use crate::meter::Row;

const WIDTH: usize = 760;
const LEFT: f64 = 210.0;
const LONGEST: f64 = 480.0;
const TOP: usize = 44;
const PITCH: usize = 28;

pub fn draw(rows: &[Row]) -> String {
    let scale = LONGEST / rows.iter().map(|row| row.cpu.most).fold(0.0, f64::max);
    let bar = |(at, Row { title, cpu }): (usize, &Row)| {
        let [length, least, most] = [cpu.median, cpu.least, cpu.most].map(|micros| micros * scale);
        let colour = if title.starts_with("Reflex") { "#d9480f" } else { "#adb5bd" };
        format!(
            r##"<g transform="translate({LEFT} {})">
<text x="-8" y="14" text-anchor="end">{title}</text>
<rect width="{length:.1}" height="20" fill="{colour}"/>
<path d="M{least:.1} 10H{most:.1}" stroke="#212529"/>
<text x="{:.1}" y="14">{:.2}</text>
</g>
"##,
            TOP + at * PITCH,
            most + 6.0,
            cpu.median
        )
    };
    let height = TOP + rows.len() * PITCH + 8;
    let bars = String::from_iter(rows.iter().enumerate().map(bar));
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13" fill="#212529">
<rect width="100%" height="100%" fill="#fff"/>
<text x="16" y="26" font-weight="bold">CPU per answer in µs, the client's included: median and range</text>
{bars}</svg>
"##
    )
}
