//! Searches a program's output without matching part of a number.

/// Counts the occurrences of `part` that neither begin nor end inside a number or an address.
///
/// So `1 served` is not found in `11 served`, nor `10.96.0.20` in `10.96.0.200`.
pub fn count_whole(text: &str, part: &str) -> usize {
    let is_whole = |&(at, _): &(usize, &str)| {
        let begins_inside = part.starts_with(|first: char| first.is_ascii_digit())
            && continues_number(text[..at].chars().rev());
        let ends_inside = part.ends_with(|last: char| last.is_ascii_digit())
            && continues_number(text[at + part.len()..].chars());
        !begins_inside && !ends_inside
    };
    text.match_indices(part).filter(is_whole).count()
}

pub fn contains_whole(text: &str, part: &str) -> bool {
    count_whole(text, part) > 0
}

/// Whether the characters next to a digit, nearest first, belong to the same number.
fn continues_number(mut neighbours: impl Iterator<Item = char>) -> bool {
    matches!(
        (neighbours.next(), neighbours.next()),
        (Some('0'..='9'), _) | (Some('.'), Some('0'..='9'))
    )
}

#[test]
fn part_of_a_number_is_no_match() {
    for (text, part, count) in [
        ("1 served, 11 served, 0.1 served", "1 served", 1),
        ("Problems: 1. Problems: 10. Problems: 1.5", "Problems: 1", 1),
        ("10.96.0.200 110.96.0.20 10.96.0.20:53 10.96.0.20", "10.96.0.20", 2),
        ("such as n17", "such as n", 1),
    ] {
        assert_eq!(count_whole(text, part), count, "{part:?} in {text:?}");
    }
}
