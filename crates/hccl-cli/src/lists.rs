//! Lists and counts, as reports write them.

/// Numbers in the order given, with each evenly rising run of three or more as a range. After the
/// `most` numbers and ranges, the rest are only counted.
pub fn abridged(mut numbers: &[usize], most: usize) -> String {
    let mut parts = Vec::new();
    while let Some(&first) = numbers.first().filter(|_| parts.len() < most) {
        let step = numbers.get(1).map_or(0, |second| second.saturating_sub(first));
        let is_even = |pair: &&[usize]| step > 0 && pair[1].checked_sub(pair[0]) == Some(step);
        let steps = numbers.windows(2).take_while(is_even).count();
        let (part, used) = match (steps, step) {
            (..2, _) => (first.to_string(), 1),
            (_, 1) => (format!("{first}-{}", numbers[steps]), steps + 1),
            _ => (format!("{first}-{} by {step}", numbers[steps]), steps + 1),
        };
        parts.push(part);
        numbers = &numbers[used..];
    }
    parts.join(", ") + &and_more(numbers.len())
}

/// What ends a list that leaves out this many.
pub fn and_more(count: usize) -> String {
    if count == 0 { String::new() } else { format!(" and {count} more") }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[test]
fn runs_become_ranges_and_the_order_stays() {
    assert_eq!(abridged(&[0, 1, 2, 4, 6, 8, 3, 2, 2, 2], 9), "0-2, 4-8 by 2, 3, 2, 2, 2");
    assert_eq!(abridged(&[0, 1, 2, 9, 20, 21], 2), "0-2, 9 and 2 more");
}
