//! The known differences. The manual's table is the list, so each has its reason there.

use std::collections::BTreeSet;

pub const PAGE: &str = "docs/compatibility.md";
const TEXT: &str = include_str!("../../../docs/compatibility.md");
/// Lower this when a row goes. Never raise it.
const ROWS: usize = 0;

/// The workflow, the aspects and the reason of each row.
fn rows() -> impl Iterator<Item = [&'static str; 3]> {
    let section = TEXT.split_once("\n## Known differences\n").unwrap().1;
    let lines = section.lines().take_while(|line| !line.starts_with('#'));
    lines.filter_map(|line| {
        let (name, rest) = line.strip_prefix("| `")?.split_once("` | ")?;
        let (aspects, reason) = rest.split_once(" | ").unwrap();
        Some([name, aspects, reason.trim_end_matches([' ', '|'])])
    })
}

/// The aspects in which `workflow` is known to differ.
pub fn differences(workflow: &str) -> BTreeSet<&'static str> {
    let own = rows().filter(|[name, ..]| *name == workflow);
    own.flat_map(|[_, aspects, _]| aspects.split(", "))
        .collect()
}

#[test]
fn the_list_only_shrinks_and_gives_reasons() {
    assert_eq!(rows().count(), ROWS);
    assert!(rows().all(|[.., reason]| !reason.is_empty()));
}
