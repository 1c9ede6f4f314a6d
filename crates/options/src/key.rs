//! What is known of the keys that a block may have.

/// A key that a block's reader has asked for. The JSON Schema is made of these.
#[derive(Debug, Clone)]
pub struct Key {
    pub name: String,
    pub kind: KeyKind,
    /// A value for it, if it is required.
    pub example: Option<String>,
    /// See [`KeyHelp`].
    pub help: Option<&'static str>,
}

/// Each key of a block, with full sentences on what it does and what its default is. Editors show them, and the
/// manual's tables of keys are made of them.
pub type KeyHelp = &'static [(&'static str, &'static str)];

#[derive(Debug, Clone)]
pub enum KeyKind {
    Any,
    Text,
    Number,
    Duration,
    Choice(Vec<String>),
    /// Text with commas, or a list.
    List,
    Blocks(Vec<Key>),
    /// A list whose items are table patterns or blocks.
    PatternsOrBlocks(Vec<Key>),
    /// Any key that starts with the name.
    Prefix,
    Ignored,
    Refused,
}
