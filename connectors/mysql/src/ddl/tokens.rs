//! Splits a logged statement into words. That is all that reading DDL takes here, and it cannot fail.

#[derive(Debug, Clone, PartialEq)]
pub enum Token {
    Word(String),
    /// In backticks or quotes of either kind. Where a name is due, the server took it for one.
    Quoted(String),
    Symbol(char),
}

impl Token {
    pub fn is(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Word(name) | Self::Quoted(name) => Some(name),
            Self::Symbol(_) => None,
        }
    }
}

pub fn tokenize(mut text: &str) -> Vec<Token> {
    let is_word =
        |character: char| character.is_ascii_alphanumeric() || matches!(character, '_' | '$') || !character.is_ascii();
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let rest = &text[first.len_utf8()..];
        text = if let Some(code) = text.strip_prefix("/*!").or(text.strip_prefix("/*M!")) {
            // The server runs what stands in a comment of this kind.
            code.trim_start_matches(|character: char| character.is_ascii_digit())
        } else if let Some(comment) = text.strip_prefix("/*") {
            comment.split_once("*/").map_or("", |(_, rest)| rest)
        } else if let Some(rest) = text.strip_prefix("*/") {
            rest
        } else if first == '#' || text.strip_prefix("--").is_some_and(|rest| rest.starts_with(char::is_whitespace)) {
            text.split_once('\n').map_or("", |(_, rest)| rest)
        } else if matches!(first, '`' | '"' | '\'') {
            let (quoted, rest) = unquote(rest, first);
            tokens.push(Token::Quoted(quoted));
            rest
        } else if is_word(first) {
            let (word, rest) = text.split_at(text.find(|character| !is_word(character)).unwrap_or(text.len()));
            tokens.push(Token::Word(word.to_owned()));
            rest
        } else {
            tokens.extend((!first.is_whitespace()).then_some(Token::Symbol(first)));
            rest
        };
    }
    tokens
}

fn unquote(text: &str, quote: char) -> (String, &str) {
    let mut quoted = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        let is_escape =
            if character == quote { characters.as_str().starts_with(quote) } else { character == '\\' && quote != '`' };
        match character {
            _ if is_escape => quoted.extend(characters.next()),
            _ if character == quote => break,
            _ => quoted.push(character),
        }
    }
    (quoted, characters.as_str())
}

#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [Token]);

impl<'a> Cursor<'a> {
    /// Moves past these keywords, if they all come next.
    pub fn eat(&mut self, keywords: &str) -> bool {
        let count = keywords.split(' ').count();
        let is_next =
            self.0.len() >= count && self.0.iter().zip(keywords.split(' ')).all(|(token, keyword)| token.is(keyword));
        self.0 = &self.0[if is_next { count } else { 0 }..];
        is_next
    }

    /// Moves past any of these, however many come next.
    pub fn skip(&mut self, phrases: &[&str]) {
        while phrases.iter().any(|phrase| self.eat(phrase)) {}
    }

    pub fn symbol(&mut self, symbol: char) -> bool {
        let is_next = self.0.first() == Some(&Token::Symbol(symbol));
        self.0 = &self.0[usize::from(is_next)..];
        is_next
    }

    pub fn name(&mut self) -> Option<&'a str> {
        self.0.split_off_first()?.name()
    }

    pub fn starts_with_any(&self, keywords: &[&str]) -> bool {
        self.0.first().is_some_and(|token| keywords.iter().any(|keyword| token.is(keyword)))
    }

    pub fn has(&self, phrase: &str) -> bool {
        (0..self.0.len()).any(|start| Self(&self.0[start..]).eat(phrase))
    }

    /// The rest, cut at each comma that is not in brackets. A closing bracket with no opening one ends it.
    pub fn list(self) -> Vec<Self> {
        let mut parts = Vec::new();
        let mut start = 0;
        let mut depth = 0;
        let mut end = self.0.len();
        for (index, token) in self.0.iter().enumerate() {
            match token {
                Token::Symbol('(') => depth += 1,
                Token::Symbol(')') if depth == 0 => {
                    end = index;
                    break;
                }
                Token::Symbol(')') => depth -= 1,
                Token::Symbol(',') if depth == 0 => {
                    parts.push(Self(&self.0[std::mem::replace(&mut start, index + 1)..index]))
                }
                _ => {}
            }
        }
        parts.push(Self(&self.0[start..end]));
        parts
    }
}
