//! Moves through the tokens of a statement. A *phrase* is one keyword, or several with single spaces between them.

use pipeline_api::TableId;

use super::tokens::Token;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    rest: &'a [Token],
}

impl<'a> Cursor<'a> {
    pub fn new(tokens: &'a [Token]) -> Self {
        Self { rest: tokens }
    }

    /// The tokens that have not been passed yet.
    pub fn rest(&self) -> &'a [Token] {
        self.rest
    }

    /// Moves past the phrase if it comes next, and returns whether it did.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut rest = self.rest;
        for keyword in phrase.split(' ') {
            if !rest.split_off_first().is_some_and(|token| token.is(keyword)) {
                return false;
            }
        }
        self.rest = rest;
        true
    }

    /// Moves past the symbol if it comes next, and returns whether it did.
    pub fn eat_symbol(&mut self, symbol: char) -> bool {
        let is_next = self.rest.first() == Some(&Token::Symbol(symbol));
        if is_next {
            self.rest = &self.rest[1..];
        }
        is_next
    }

    /// Moves past any of these phrases, however many come next.
    pub fn skip(&mut self, phrases: &[&str]) {
        while phrases.iter().any(|phrase| self.eat(phrase)) {}
    }

    /// Moves past the next token, and returns its text unless it is a symbol.
    pub fn take_name(&mut self) -> Option<&'a str> {
        self.rest.split_off_first()?.name()
    }

    /// Moves past a table's name. The table is in `database` unless the name gives another.
    pub fn take_table(&mut self, database: &str) -> Option<TableId> {
        let first = self.take_name()?;
        if self.eat_symbol('.') {
            return Some(TableId::new([first, self.take_name()?]));
        }
        Some(TableId::new([database, first]))
    }

    pub fn starts_with_any(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| Self::new(self.rest).eat(phrase))
    }

    pub fn contains(&self, phrase: &str) -> bool {
        self.after(phrase).is_some()
    }

    /// A cursor just past the first place where the phrase stands.
    pub fn after(self, phrase: &str) -> Option<Self> {
        for mut cursor in self.at_each_token() {
            if cursor.eat(phrase) {
                return Some(cursor);
            }
        }
        None
    }

    /// A cursor at each of the tokens that are left.
    pub fn at_each_token(self) -> impl Iterator<Item = Self> {
        (0..self.rest.len()).map(move |start| Self::new(&self.rest[start..]))
    }

    /// Cuts the rest at each comma that is not in parentheses. A closing parenthesis with no opening one ends the list.
    pub fn split_list(self) -> Vec<Self> {
        let mut items = Vec::new();
        let mut start = 0;
        let mut end = self.rest.len();
        let mut depth = 0;
        for (index, token) in self.rest.iter().enumerate() {
            match token {
                Token::Symbol('(') => depth += 1,
                Token::Symbol(')') if depth == 0 => {
                    end = index;
                    break;
                }
                Token::Symbol(')') => depth -= 1,
                Token::Symbol(',') if depth == 0 => {
                    items.push(Self::new(&self.rest[start..index]));
                    start = index + 1;
                }
                _ => {}
            }
        }
        items.push(Self::new(&self.rest[start..end]));
        items
    }
}
