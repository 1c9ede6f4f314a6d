//! Works out which `attnum` each column of a Relation message had. The message gives only names, and those may have
//! changed twice since the table was last compared with the catalog.
//!
//! Columns never change their order, and new ones come last. So a message lists all `attnum`s in order, less some that have
//! been dropped by now, and cut off where the later ones begin. Names decide only where several such lists fit.

use crate::catalog::{Table, TableFacts};
use crate::log::pgoutput::RelationColumn;

/// What was found for one column of the message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AttnumMatch {
    pub number: Option<i16>,
    /// The column may also be another of the table's earlier columns.
    pub is_doubtful: bool,
}

/// An `attnum` that may be in the message.
#[derive(Debug, Clone)]
struct Candidate<'a> {
    number: i16,
    presence: Presence,
    /// The column's name at the log's position, if the column was known then.
    earlier_name: Option<&'a str>,
    /// The column's name in the catalog, unless it has been dropped.
    present_name: Option<&'a str>,
}

/// Whether a candidate is in the message.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Presence {
    /// The column was there before the message, and still is.
    Certain,
    /// The column has been dropped, before the message or after it.
    Possible,
    /// The column has been added, before the message or after it.
    UnlessAddedLater,
}

impl Candidate<'_> {
    fn is_named(&self, name: &str) -> bool {
        self.earlier_name == Some(name) || self.present_name == Some(name)
    }

    /// A column that came and went between two looks at the catalog may have had any name.
    fn may_be_named(&self, name: &str) -> bool {
        self.is_named(name) || (self.earlier_name.is_none() && self.present_name.is_none())
    }
}

/// Returns a match for each of the `logged` columns. `now` is `None` if the table has been dropped.
pub fn match_columns(old: &Table, logged: &[RelationColumn], now: Option<&TableFacts>) -> Vec<AttnumMatch> {
    let names: Vec<&str> = logged.iter().map(|column| column.name.as_str()).collect();
    match now {
        Some(now) => choose(&list_candidates(old, now), &names),
        None => match_by_name(old, &names),
    }
}

fn list_candidates<'a>(old: &'a Table, now: &'a TableFacts) -> Vec<Candidate<'a>> {
    let has_unnumbered = old.has_unnumbered_column();
    let last_known = old.logged_names().map(|(number, _)| number).max().unwrap_or(0).max(old.last_number);

    let mut candidates = Vec::new();
    for number in 1..=now.last_number {
        let earlier_name = old.logged_names().find(|(known, _)| *known == number).map(|(_, name)| name);
        let present = now.columns.iter().find(|column| column.number == number);
        let was_unpublished = old.unpublished.contains(&number);
        let presence = match present {
            Some(column) if !now.is_logged(column) && earlier_name.is_none() => continue,
            Some(column) if !now.is_logged(column) || was_unpublished => Presence::Possible,
            Some(_) if number <= last_known => Presence::Certain,
            Some(_) => Presence::UnlessAddedLater,
            None if earlier_name.is_some() || number > last_known || has_unnumbered => Presence::Possible,
            // The column was dropped before the log's position.
            None => continue,
        };
        let present_name = present.map(|column| &*column.name);
        candidates.push(Candidate { number, presence, earlier_name, present_name });
    }
    candidates
}

fn choose(candidates: &[Candidate], names: &[&str]) -> Vec<AttnumMatch> {
    let by_order = find_options(candidates, names, |_, _| true);
    let by_order_and_name = find_options(candidates, names, Candidate::may_be_named);

    let mut matches = Vec::new();
    for (index, &name) in names.iter().enumerate() {
        let options = &by_order[index];
        let chosen = match (&options[..], &by_order_and_name[index][..]) {
            ([only], _) | (_, [only]) => Some(*only),
            (_, []) => options.iter().copied().find(|option| option.earlier_name == Some(name)),
            _ => None,
        };
        let number = chosen.map(|chosen| chosen.number);

        let is_confirmed_by_name = chosen.is_some_and(|chosen| chosen.is_named(name));
        let is_other_earlier_column = |option: &&Candidate| {
            Some(option.number) != number && option.earlier_name.is_some_and(|earlier| earlier != name)
        };
        let may_be_other_column = options.is_empty() || options.iter().any(is_other_earlier_column);
        matches.push(AttnumMatch { number, is_doubtful: may_be_other_column && !is_confirmed_by_name });
    }
    matches
}

/// For each name, finds the candidates that it is paired with in some complete alignment of the two lists.
///
/// An alignment goes through the candidates in order. It either skips each one, or pairs it with the next name.
fn find_options<'a, 'b>(
    candidates: &'a [Candidate<'b>],
    names: &[&str],
    fits: impl Fn(&Candidate<'b>, &str) -> bool,
) -> Vec<Vec<&'a Candidate<'b>>> {
    let may_skip = |candidate: usize, name: usize| match candidates[candidate].presence {
        Presence::Certain => false,
        Presence::Possible => true,
        Presence::UnlessAddedLater => name == names.len(),
    };
    let may_pair = |candidate: usize, name: usize| name < names.len() && fits(&candidates[candidate], names[name]);

    // `can_finish[candidate][name]` says whether the candidates from there on can be aligned with the names from there on.
    let mut can_finish = vec![vec![false; names.len() + 1]; candidates.len() + 1];
    can_finish[candidates.len()][names.len()] = true;
    for candidate in (0..candidates.len()).rev() {
        for name in 0..=names.len() {
            let by_skipping = may_skip(candidate, name) && can_finish[candidate + 1][name];
            let by_pairing = may_pair(candidate, name) && can_finish[candidate + 1][name + 1];
            can_finish[candidate][name] = by_skipping || by_pairing;
        }
    }

    // This follows all complete alignments at once. `next_names` has the name that each of them has come to.
    let mut options = vec![Vec::new(); names.len()];
    let mut next_names = vec![0];
    for candidate in 0..candidates.len() {
        for name in std::mem::take(&mut next_names) {
            if may_skip(candidate, name) && can_finish[candidate + 1][name] {
                next_names.push(name);
            }
            if may_pair(candidate, name) && can_finish[candidate + 1][name + 1] {
                options[name].push(&candidates[candidate]);
                next_names.push(name + 1);
            }
        }
        next_names.dedup();
    }
    options
}

/// Without the catalog, names are all there is. An unknown name may be a rename, unless all the old columns come before it.
fn match_by_name(old: &Table, names: &[&str]) -> Vec<AttnumMatch> {
    let only_adds = old.schema.names().eq(names.iter().copied().take(old.schema.columns.len()));
    let match_name = |name: &&str| match old.column_named(name) {
        Some(known) => AttnumMatch { number: known.attribute.number, is_doubtful: false },
        None => AttnumMatch { number: None, is_doubtful: !only_adds },
    };
    names.iter().map(match_name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each column is given by its earlier and its present name, with "" for none.
    fn matches(columns: &[(&'static str, &'static str)], names: &[&str]) -> Vec<AttnumMatch> {
        let mut candidates = Vec::new();
        for (number, &(earlier, present)) in (1..).zip(columns) {
            let presence = match (earlier, present) {
                (_, "") => Presence::Possible,
                ("", _) => Presence::UnlessAddedLater,
                _ => Presence::Certain,
            };
            let earlier_name = Some(earlier).filter(|name| !name.is_empty());
            let present_name = Some(present).filter(|name| !name.is_empty());
            candidates.push(Candidate { number, presence, earlier_name, present_name });
        }
        choose(&candidates, names)
    }

    fn certain(number: i16) -> AttnumMatch {
        AttnumMatch { number: Some(number), is_doubtful: false }
    }

    #[test]
    fn a_column_that_was_renamed_and_then_dropped_is_found_by_its_place() {
        let found = matches(&[("id", "id"), ("email", ""), ("", "email")], &["id", "email_old", "email"]);
        assert_eq!(found, [certain(1), certain(2), certain(3)]);
    }

    #[test]
    fn names_that_were_swapped_for_a_while_do_not_mislead() {
        let found = matches(&[("email", "email"), ("note", "note")], &["note", "email"]);
        assert_eq!(found, [certain(1), certain(2)]);
    }

    #[test]
    fn a_name_that_may_be_an_earlier_columns_is_doubtful() {
        let found = matches(&[("id", "id"), ("email", ""), ("", ""), ("", "email")], &["id", "email_old", "email"]);
        assert!(found[1].is_doubtful);
        assert!(!found[0].is_doubtful && !found[2].is_doubtful);
    }

    #[test]
    fn a_drop_and_an_add_are_told_apart_by_name() {
        let found = matches(&[("id", "id"), ("note", ""), ("", "total")], &["id", "total"]);
        assert_eq!(found, [certain(1), certain(3)]);
    }
}
