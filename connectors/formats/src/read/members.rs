//! The members of a JSON object, in their order and with their values unparsed.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A member's name, which is borrowed unless it has an escape.
#[derive(Deserialize)]
pub struct Name<'a>(#[serde(borrow)] pub Cow<'a, str>);

pub struct Members<'a>(pub Vec<(Name<'a>, &'a RawValue)>);

impl<'a> Members<'a> {
    pub fn parse(json: &'a str) -> Result<Self, &'static str> {
        serde_json::Deserializer::from_str(json).deserialize_map(Collector).map_err(|_| "it is not an object")
    }

    /// A name in another letter case counts where the exact one is missing.
    pub fn get(&self, name: &str) -> Result<Option<&'a str>, &'static str> {
        self.get_beside(name, |_| false)
    }

    /// Does as [`Self::get`], but a member that `is_other_field` does not count in another letter case.
    pub fn get_beside(
        &self,
        name: &str,
        is_other_field: impl Fn(&str) -> bool,
    ) -> Result<Option<&'a str>, &'static str> {
        let mut exact = self.0.iter().filter(|(own, _)| own.0 == name);
        let stands_in = |own: &str| own.eq_ignore_ascii_case(name) && !is_other_field(own);
        let found = exact.next().or_else(|| self.0.iter().find(|(own, _)| stands_in(&own.0)));
        match exact.next() {
            Some(_) => Err("it gives a field twice"),
            None => Ok(found.map(|(_, value)| value.get())),
        }
    }

    pub fn has_repeated_name(&self) -> bool {
        let mut seen = HashSet::new();
        self.0.len() > 1 && !self.0.iter().all(|(name, _)| seen.insert(&name.0))
    }
}

struct Collector;

impl<'de> Visitor<'de> for Collector {
    type Value = Members<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::with_capacity(8);
        while let Some(member) = fields.next_entry()? {
            members.push(member);
        }
        Ok(Members(members))
    }
}
