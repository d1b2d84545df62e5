//! Lays out what `top` shows, for a terminal or as plain text.

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    style::Stylize,
    text::Text,
    widgets::{Row, Table, Widget},
};
use serde::Serialize;

use super::window::{Rate, Traffic};
use crate::{
    commands::{
        output::{percent, table},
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
}

fn columns(what: &str) -> [&str; 4] {
    [what, "QUERIES/S", "NXDOMAIN", "IN KERNEL"]
}

fn row(rate: &Rate) -> [String; 4] {
    let Rate { name, per_second, nxdomain_share, kernel_share } = rate;
    [name.clone(), format!("{per_second:.1}"), percent(*nxdomain_share), percent(*kernel_share)]
}

fn heading(Dashboard { traffic, status }: &Dashboard) -> String {
    let [_, rate, denied, in_kernel] = row(&traffic.all);
    let sampled = if traffic.sampled { " (sampled)" } else { "" };
    format!(
        "{}\n{rate} queries/s{sampled}, {denied} NXDOMAIN, {in_kernel} in the kernel; the zone is \
         {}",
        headline(status),
        status.zone.state
    )
}

pub fn as_text(dashboard: &Dashboard) -> String {
    let list =
        |what, rates: &[Rate]| table(columns(what), rates.iter().take(ROWS_IN_TEXT).map(row));
    let backends = table(BACKEND_COLUMNS, dashboard.status.backends.iter().map(backend_row));
    [
        heading(dashboard),
        list("POD", &dashboard.traffic.pods),
        list("NAME", &dashboard.traffic.names),
        backends,
    ]
    .concat()
}

fn grid<'a>(head: [&'a str; 4], rows: impl Iterator<Item = Row<'a>>) -> Table<'a> {
    let widths = [Constraint::Fill(1)].into_iter().chain([Constraint::Length(11); 3]);
    Table::new(rows, widths).header(Row::new(head).reversed())
}

impl Widget for &Dashboard {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let mut backends = Vec::from_iter(&self.status.backends);
        backends.sort_by_key(|backend| backend.health == "up");
        let heights = [
            Constraint::Length(2),
            Constraint::Fill(2),
            Constraint::Fill(3),
            Constraint::Length(1 + backends.len().min(MAX_BACKENDS) as u16),
            Constraint::Length(1),
        ];
        let [top, pods, names, bottom, keys] = Layout::vertical(heights).spacing(1).areas(area);
        Text::from(heading(self)).bold().render(top, buffer);
        for (what, rates, area) in
            [("POD", &self.traffic.pods, pods), ("NAME", &self.traffic.names, names)]
        {
            grid(columns(what), rates.iter().map(row).map(Row::new)).render(area, buffer);
        }
        let rows = backends.into_iter().map(|backend| match Row::new(backend_row(backend)) {
            row if backend.health == "up" => row,
            row => row.red(),
        });
        grid(BACKEND_COLUMNS, rows).render(bottom, buffer);
        Text::from("The last 10 s. q quits").dim().render(keys, buffer);
    }
}
