//! Formats tables, shares and lists of nodes for people to read.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};

/// What an agent says may hold names from the wire.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// A blank line and a table, or nothing if it has no rows. A column with no text is left out.
pub fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter(rows);
    let used = Vec::from_iter((0..N).filter(|&at| rows.iter().any(|row| !row[at].is_empty())));
    let cell = |text: &str| if text.is_empty() { "-".to_owned() } else { printable(text) };
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(used.iter().map(|&at| head[at]));
    table.add_rows(rows.iter().map(|row| Vec::from_iter(used.iter().map(|&at| cell(&row[at])))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    if rows.is_empty() { String::new() } else { format!("\n\n{}", table.trim_fmt()) }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn first_few(nodes: &[&str]) -> String {
    match nodes.split_at_checked(5) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => nodes.join(", "),
    }
}

/// Takes pairs of a node and what it says, and prints once what several nodes say alike. Words with
/// a digit may differ, since those are counts, addresses and the names of pods.
pub fn grouped<'a>(sayings: impl Iterator<Item = (&'a str, String)>) -> String {
    let mut groups = BTreeMap::<String, (String, Vec<&str>)>::new();
    for (node, saying) in sayings {
        let words = saying.split(' ').filter(|word| !word.contains(|it: char| it.is_numeric()));
        let (_, nodes) = groups.entry(words.collect()).or_insert((saying, Vec::new()));
        nodes.extend((nodes.last() != Some(&node)).then_some(node));
    }
    let paragraph = |(saying, nodes): (String, Vec<&str>)| match &nodes[..] {
        [first, others @ ..] if !others.is_empty() => {
            format!("\n\n{saying}\n  on {first}, and likewise on {}", first_few(others))
        }
        _ => format!("\n\n{saying}\n  on {}", first_few(&nodes)),
    };
    groups.into_values().map(paragraph).collect()
}

#[test]
fn what_nodes_say_alike_is_printed_once() {
    let names = Vec::from_iter((1..=300).map(|number| format!("n{number}")));
    let dead = names.iter().map(|node| (&**node, format!("{}% of queries fail", node.len())));
    assert_eq!(
        grouped(dead.chain([("n7", "it is not ready".to_owned())])),
        "\n\nit is not ready\n  on n7\
         \n\n2% of queries fail\n  on n1, and likewise on n2, n3, n4, n5, n6 and 294 more"
    );
}
