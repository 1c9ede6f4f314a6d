//! Follows a listing that a catalog gives in pages.

use std::collections::HashSet;

use pipeline_api::{Code, Error, Result};

#[derive(Default)]
pub struct Pages {
    token: Option<String>,
    seen: HashSet<String>,
}

impl Pages {
    /// The token with which to ask for the next page. The first page needs none.
    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// Takes the token that a page came with. Returns `false` if that page was the last.
    pub fn advance(&mut self, token: Option<&str>) -> Result<bool> {
        let Some(token) = token.filter(|token| !token.is_empty()) else {
            return Ok(false);
        };
        if !self.seen.insert(token.to_owned()) {
            return Err(Error::new(Code::BadReply, "the catalog's list of tables never ends, since it repeats a page"));
        }
        self.token = Some(token.to_owned());
        Ok(true)
    }
}
