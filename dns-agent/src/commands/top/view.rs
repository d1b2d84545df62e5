//! Lays out what `top` shows, for a terminal or as plain text.

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    style::Stylize,
    text::Text,
    widgets::{Row, Table, Widget},
};
use serde::Serialize;

use super::window::{Order, Rate, Traffic};
use crate::{
    commands::{
        output::{percent, table, time},
        status::{BACKEND_COLUMNS, backend_row, headline},
    },
    control::Status,
};

const MAX_BACKENDS: usize = 6;
const ROWS_IN_TEXT: usize = 15;

#[derive(Serialize)]
pub struct Dashboard {
    #[serde(flatten)]
    pub traffic: Traffic,
    pub status: Status,
    #[serde(skip)]
    pub order: Order,
}

impl Dashboard {
    fn lists(&self) -> [(&str, &[Rate]); 3] {
        let Traffic { pods, domains, names, .. } = &self.traffic;
        [("POD", pods), ("DOMAIN", domains), ("NAME", names)]
    }
}

fn columns(what: &str) -> [&str; 7] {
    [what, "QUERIES/S", "FAILED", "NXDOMAIN", "IN KERNEL", "MEAN", "SLOWEST"]
}

fn row(rate: &Rate) -> [String; 7] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    [
        rate.name.clone(),
        format!("{:.1}", rate.per_second),
        or_dash(rate.failure_share.map(percent)),
        percent(rate.nxdomain_share),
        percent(rate.kernel_share),
        or_dash(rate.mean_seconds.map(time)),
        or_dash(rate.max_seconds.map(time)),
    ]
}

fn heading(Dashboard { traffic, status, .. }: &Dashboard) -> String {
    let [_, rate, _, denied, in_kernel, ..] = row(&traffic.all);
    let failed = percent(traffic.all.failure_share.unwrap_or(0.0));
    let sampled = if traffic.sampled { " (sampled)" } else { "" };
    let problems = match &status.problems[..] {
        [] => String::new(),
        [only] => format!("\nPROBLEM: {only}"),
        [first, ..] => format!("\nPROBLEM (`status` has more): {first}"),
    };
    format!(
        "{}\n{rate} queries/s{sampled}, {failed} failed, {denied} NXDOMAIN, {in_kernel} in the \
         kernel; the zone is {}{problems}",
        headline(status),
        status.zone.state
    )
}

pub fn as_text(dashboard: &Dashboard) -> String {
    let list = |(what, rates): (&str, &[Rate])| {
        table(columns(what), rates.iter().take(ROWS_IN_TEXT).map(row))
    };
    let backends = table(BACKEND_COLUMNS, dashboard.status.backends.iter().map(backend_row));
    [heading(dashboard), dashboard.lists().map(list).concat(), backends].concat()
}

/// The first column takes the room that the others leave.
fn grid<'a>(head: &[&'a str], widths: &[u16], rows: impl Iterator<Item = Row<'a>>) -> Table<'a> {
    let widths = widths.iter().copied().map(Constraint::Length);
    Table::new(rows, [Constraint::Fill(1)].into_iter().chain(widths))
        .header(Row::new(head.to_vec()).reversed())
}

impl Widget for &Dashboard {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let mut backends = Vec::from_iter(&self.status.backends);
        backends.sort_by_key(|backend| backend.health == "up");
        let heights = [
            Constraint::Length(3),
            Constraint::Fill(2),
            Constraint::Fill(2),
            Constraint::Fill(3),
            Constraint::Length(1 + backends.len().min(MAX_BACKENDS) as u16),
            Constraint::Length(1),
        ];
        let [top, pods, domains, names, bottom, keys] = Layout::vertical(heights).areas(area);
        Text::from(heading(self)).bold().render(top, buffer);
        for ((what, rates), area) in self.lists().into_iter().zip([pods, domains, names]) {
            let rows = rates.iter().map(|rate| match Row::new(row(rate)) {
                row if rate.failure_share > Some(0.0) => row.red(),
                row => row,
            });
            grid(&columns(what), &[9, 6, 8, 9, 7, 7], rows).render(area, buffer);
        }
        let rows = backends.into_iter().map(|backend| match Row::new(backend_row(backend)) {
            row if backend.health == "up" => row,
            row => row.red(),
        });
        grid(&BACKEND_COLUMNS, &[25, 9, 15], rows).render(bottom, buffer);
        let order = <&str>::from(self.order);
        let help = format!("The last 10 s, by {order}. s changes the order, q quits");
        Text::from(help).dim().render(keys, buffer);
    }
}
