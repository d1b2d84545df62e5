//! Formats tables, times and shares for people to read.

use std::time::Duration;

use comfy_table::{Table, presets};

/// A blank line and a table, or nothing if it has no rows.
pub fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(head).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    if table.is_empty() { String::new() } else { format!("\n\n{}", table.trim_fmt()) }
}

pub fn time(seconds: f64) -> String {
    match seconds as u64 {
        0..100 => format!("{:.1?}", Duration::from_secs_f64(seconds)),
        whole @ 100..6000 => format!("{} min", whole / 60),
        whole @ 6000..172_800 => format!("{} h", whole / 3600),
        whole => format!("{} days", whole / 86_400),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
