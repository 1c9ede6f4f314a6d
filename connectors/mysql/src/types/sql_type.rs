//! A column's type as the catalog gives it.

/// A type such as `decimal(5,2) unsigned`.
pub struct SqlType<'a> {
    pub name: &'a str,
    /// The text between the parentheses.
    pub arguments: &'a str,
    pub is_unsigned: bool,
}

impl<'a> SqlType<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (name, rest) = text.split_at(text.find(['(', ' ']).unwrap_or(text.len()));
        let enclosed = rest.strip_prefix('(').and_then(|rest| rest.rsplit_once(')'));
        let (arguments, modifiers) = enclosed.unwrap_or(("", rest));
        Self { name, arguments, is_unsigned: modifiers.contains("unsigned") }
    }

    /// The argument at this index as a number. It is zero if the type gives none.
    pub fn argument(&self, index: usize) -> u32 {
        self.arguments.split(',').nth(index).and_then(|digits| digits.parse().ok()).unwrap_or(0)
    }

    /// The length, scale or precision. It is zero if the type gives none.
    pub fn last_argument(&self) -> u32 {
        self.arguments.rsplit(',').next().and_then(|digits| digits.parse().ok()).unwrap_or(0)
    }
}
