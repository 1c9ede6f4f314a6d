//! Which `attnum` each column of a logged layout had. The log gives only names, and those may have changed twice since.
//!
//! Columns never change their order, and new ones come last. So a layout is the list of all `attnum`s, less some that have
//! been dropped by now, and cut off where the later ones begin. Names decide only where several such lists fit.

use crate::catalog::Table;
use crate::catalog::TableFacts;
use crate::log::pgoutput::RelationColumn;

/// An `attnum` that may be in the layout.
#[derive(Debug, Clone)]
struct Slot<'a> {
    number: i16,
    presence: Presence,
    /// Its name at the log's position, if it was known then.
    earlier_name: Option<&'a str>,
    present_name: Option<&'a str>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Presence {
    /// It was there before the layout, and still is.
    Certain,
    /// It has been dropped, before the layout or after it.
    Possible,
    /// It has been added, before the layout or after it.
    UnlessLater,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Traced {
    pub number: Option<i16>,
    /// It may also be another of the earlier columns.
    pub is_doubtful: bool,
}

impl Slot<'_> {
    fn is_named(&self, name: &str) -> bool {
        self.earlier_name == Some(name) || self.present_name == Some(name)
    }

    /// A column that came and went between two looks at the catalog may have had any name.
    fn may_be_named(&self, name: &str) -> bool {
        self.is_named(name) || (self.earlier_name.is_none() && self.present_name.is_none())
    }
}

/// `now` is `None` if the table has been dropped.
pub fn trace(old: &Table, logged: &[RelationColumn], now: Option<&TableFacts>) -> Vec<Traced> {
    let names: Vec<&str> = logged.iter().map(|column| column.name.as_str()).collect();
    match now {
        Some(now) => choose(&slots(old, now), &names),
        None => by_name(old, &names),
    }
}

fn slots<'a>(old: &'a Table, now: &'a TableFacts) -> Vec<Slot<'a>> {
    let has_unnumbered = old.attributes.iter().any(|attribute| attribute.number.is_none());
    let last_known = old.numbered_columns().map(|(number, _)| number).max().unwrap_or(0).max(old.last_number);
    let mut slots = Vec::new();
    for number in 1..=now.last_number {
        let earlier_name = old.numbered_columns().find(|(known, _)| *known == number).map(|(_, column)| &*column.name);
        let present = now.columns.iter().find(|column| column.number == number);
        let was_unpublished = old.unpublished.contains(&number);
        let presence = match present {
            Some(column) if column.is_unpublished && earlier_name.is_none() => continue,
            Some(column) if column.is_unpublished || was_unpublished => Presence::Possible,
            Some(_) if number <= last_known => Presence::Certain,
            Some(_) => Presence::UnlessLater,
            None if earlier_name.is_some() || number > last_known || has_unnumbered => Presence::Possible,
            None => continue,
        };
        slots.push(Slot { number, presence, earlier_name, present_name: present.map(|column| &*column.name) });
    }
    slots
}

fn choose(slots: &[Slot], names: &[&str]) -> Vec<Traced> {
    let by_order = candidates(slots, names, |_, _| true);
    let by_name = candidates(slots, names, Slot::may_be_named);
    let mut traced = Vec::new();
    for ((name, by_order), by_name) in names.iter().zip(by_order).zip(by_name) {
        let chosen = match (&by_order[..], &by_name[..]) {
            ([only], _) | (_, [only]) => Some(*only),
            (_, []) => by_order.iter().copied().find(|&slot| slots[slot].earlier_name == Some(name)),
            _ => None,
        };
        let is_explained = chosen.is_some_and(|slot| slots[slot].is_named(name));
        let is_other_column =
            |&slot: &usize| Some(slot) != chosen && slots[slot].earlier_name.is_some_and(|earlier| earlier != *name);
        let may_be_other_column = by_order.is_empty() || by_order.iter().any(is_other_column);
        traced.push(Traced {
            number: chosen.map(|slot| slots[slot].number),
            is_doubtful: may_be_other_column && !is_explained,
        });
    }
    traced
}

/// For each name, the slots that it has in some layout that fits.
fn candidates<'a>(slots: &[Slot<'a>], names: &[&str], fits: impl Fn(&Slot<'a>, &str) -> bool) -> Vec<Vec<usize>> {
    let may_skip = |slot: usize, name: usize| match slots[slot].presence {
        Presence::Certain => false,
        Presence::Possible => true,
        Presence::UnlessLater => name == names.len(),
    };
    let may_take = |slot: usize, name: usize| name < names.len() && fits(&slots[slot], names[name]);

    // `can_end[slot][name]`: the slots from there on can hold the names from there on.
    let mut can_end = vec![vec![false; names.len() + 1]; slots.len() + 1];
    can_end[slots.len()][names.len()] = true;
    for slot in (0..slots.len()).rev() {
        for name in 0..=names.len() {
            can_end[slot][name] = (may_skip(slot, name) && can_end[slot + 1][name])
                || (may_take(slot, name) && can_end[slot + 1][name + 1]);
        }
    }

    let mut found = vec![Vec::new(); names.len()];
    let mut reached = vec![0];
    for slot in 0..slots.len() {
        let mut next = Vec::new();
        for name in reached {
            if may_skip(slot, name) && can_end[slot + 1][name] {
                next.push(name);
            }
            if may_take(slot, name) && can_end[slot + 1][name + 1] {
                found[name].push(slot);
                next.push(name + 1);
            }
        }
        next.dedup();
        reached = next;
    }
    found
}

fn by_name(old: &Table, names: &[&str]) -> Vec<Traced> {
    let only_adds = old.schema.names().eq(names.iter().copied().take(old.schema.columns.len()));
    let trace = |name: &&str| {
        let known = old.schema.position(name);
        Traced {
            number: known.and_then(|index| old.attributes[index].number),
            is_doubtful: known.is_none() && !only_adds,
        }
    };
    names.iter().map(trace).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each slot is its earlier and its present name, with "" for none.
    fn traced(slots: &[(&'static str, &'static str)], names: &[&str]) -> Vec<(Option<i16>, bool)> {
        let slot = |(&(earlier, present), number): (&(&'static str, &'static str), i16)| Slot {
            number,
            presence: match (earlier, present) {
                (_, "") => Presence::Possible,
                ("", _) => Presence::UnlessLater,
                _ => Presence::Certain,
            },
            earlier_name: Some(earlier).filter(|name| !name.is_empty()),
            present_name: Some(present).filter(|name| !name.is_empty()),
        };
        let slots: Vec<Slot> = slots.iter().zip(1..).map(slot).collect();
        choose(&slots, names).iter().map(|traced| (traced.number, traced.is_doubtful)).collect()
    }

    #[test]
    fn a_column_that_was_renamed_and_then_dropped_is_found_by_its_place() {
        let found = traced(&[("id", "id"), ("email", ""), ("", "email")], &["id", "email_old", "email"]);
        assert_eq!(found, [(Some(1), false), (Some(2), false), (Some(3), false)]);
    }

    #[test]
    fn names_that_were_swapped_for_a_while_do_not_mislead() {
        let found = traced(&[("email", "email"), ("note", "note")], &["note", "email"]);
        assert_eq!(found, [(Some(1), false), (Some(2), false)]);
    }

    #[test]
    fn a_name_that_may_be_an_earlier_columns_is_doubtful() {
        let found = traced(&[("id", "id"), ("email", ""), ("", ""), ("", "email")], &["id", "email_old", "email"]);
        assert!(found[1].1);
        assert!(!found[0].1 && !found[2].1);
    }

    #[test]
    fn a_drop_and_an_add_are_told_apart_by_name() {
        let found = traced(&[("id", "id"), ("note", ""), ("", "total")], &["id", "total"]);
        assert_eq!(found, [(Some(1), false), (Some(3), false)]);
    }
}
