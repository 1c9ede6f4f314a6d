//! Splits a logged statement into words. That is all that reading DDL takes here, and it cannot fail.

#[derive(Debug, Clone, PartialEq)]
pub enum Token {
    Word(String),
    /// Text in backticks, or in quotes of either kind. Where a name is due, the server has taken it for one.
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
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        if let Some(rest) = skip_comment(text) {
            text = rest;
        } else if is_word_character(first) {
            let end = text.find(|character| !is_word_character(character)).unwrap_or(text.len());
            tokens.push(Token::Word(text[..end].to_owned()));
            text = &text[end..];
        } else {
            text = &text[first.len_utf8()..];
            if matches!(first, '`' | '"' | '\'') {
                tokens.push(Token::Quoted(take_quoted(&mut text, first)));
            } else if !first.is_whitespace() {
                tokens.push(Token::Symbol(first));
            }
        }
    }
    tokens
}

/// The quoted labels in a text such as `enum('a','b')`.
pub fn labels(text: &str) -> Vec<String> {
    let mut labels = Vec::new();
    for token in tokenize(text) {
        if let Token::Quoted(label) = token {
            labels.push(label);
        }
    }
    labels
}

fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$') || !character.is_ascii()
}

/// If the text starts with a comment, returns what follows it.
fn skip_comment(text: &str) -> Option<&str> {
    // The server runs what stands in a comment of this kind, so only its two ends and its version are skipped.
    if let Some(code) = text.strip_prefix("/*!").or(text.strip_prefix("/*M!")) {
        return Some(code.trim_start_matches(|character: char| character.is_ascii_digit()));
    }
    if let Some(rest) = text.strip_prefix("*/") {
        return Some(rest);
    }

    if let Some(comment) = text.strip_prefix("/*") {
        return Some(comment.split_once("*/").map_or("", |(_, rest)| rest));
    }
    if text.starts_with('#') || text.strip_prefix("--").is_some_and(|rest| rest.starts_with(char::is_whitespace)) {
        return Some(text.split_once('\n').map_or("", |(_, rest)| rest));
    }
    None
}

/// Takes what follows an opening quote, up to and including the closing one, and returns it without its escapes.
fn take_quoted(text: &mut &str, quote: char) -> String {
    let mut quoted = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        let is_doubled_quote = character == quote && characters.as_str().starts_with(quote);
        let is_backslash_escape = character == '\\' && quote != '`';
        if is_doubled_quote || is_backslash_escape {
            quoted.extend(characters.next());
        } else if character == quote {
            break;
        } else {
            quoted.push(character);
        }
    }
    *text = characters.as_str();
    quoted
}
