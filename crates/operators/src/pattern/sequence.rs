//! Parses the `match` of a pattern, such as `F{3,} S`.

const MAX_ELEMENTS: usize = 64;
const FORM: &str = "write variables with spaces between them, each perhaps followed by `*`, `+`, `?`, `{3}`, `{3,}` or \
                    `{3,5}`, and then by `?` to take as few rows as it can";

/// A variable, with how many rows it takes.
#[derive(Debug, Clone, PartialEq)]
pub struct Element {
    pub name: String,
    pub least: u32,
    pub most: Option<u32>,
    /// It leaves a row to the variables after it only if it cannot take that row itself.
    pub is_greedy: bool,
}

impl Element {
    pub(super) fn can_take_more(&self, count: u32) -> bool {
        self.most.is_none_or(|most| count < most)
    }

    /// The same text for the same meaning, as Flink would read it.
    pub fn canonical(&self) -> String {
        let most = self.most.map(|most| most.to_string()).unwrap_or_default();
        match self.most == Some(self.least) {
            true => format!("`{}`{{{most}}}", self.name),
            false => format!("`{}`{{{},{most}}}{}", self.name, self.least, if self.is_greedy { "" } else { "?" }),
        }
    }
}

/// The error is the fix to show.
pub fn parse(text: &str) -> Result<Vec<Element>, String> {
    let text = text.trim();
    let mut rest = text.strip_prefix('(').and_then(|inner| inner.strip_suffix(')')).unwrap_or(text).trim_start();
    let mut elements = Vec::<Element>::new();
    while !rest.is_empty() {
        let element = take_element(&mut rest).ok_or(FORM)?;
        if elements.iter().any(|earlier| earlier.name == element.name) {
            return Err("name each variable once; two may have the same condition in `define`".to_owned());
        }
        if elements.len() == MAX_ELEMENTS {
            return Err(format!("write up to {MAX_ELEMENTS} variables"));
        }
        elements.push(element);
        rest = rest.trim_start();
    }

    let last = elements.last().ok_or(FORM)?;
    if last.least == 0 || (last.is_greedy && last.most != Some(last.least)) {
        return Err(
            "end it with a variable that takes a fixed number of rows, such as one that ends the run before it"
                .to_owned(),
        );
    }
    Ok(elements)
}

fn take_element(rest: &mut &str) -> Option<Element> {
    let length = rest.find(|letter: char| !letter.is_alphanumeric() && letter != '_').unwrap_or(rest.len());
    let (name, after) = rest.split_at(length);
    let after = after.trim_start();
    let ((least, most), after) = match after.chars().next() {
        Some('*') => ((0, None), &after[1..]),
        Some('+') => ((1, None), &after[1..]),
        Some('?') => ((0, Some(1)), &after[1..]),
        Some('{') => after[1..].split_once('}').and_then(|(inside, after)| Some((parse_bounds(inside)?, after)))?,
        _ => ((1, Some(1)), after),
    };
    *rest = after.strip_prefix('?').unwrap_or(after);
    let is_greedy = rest.len() == after.len() || most == Some(least);
    name.starts_with(char::is_alphabetic).then(|| Element { name: name.to_owned(), least, most, is_greedy })
}

fn parse_bounds(inside: &str) -> Option<(u32, Option<u32>)> {
    let number = |text: &str| if text.trim().is_empty() { Some(None) } else { text.trim().parse().ok().map(Some) };
    let (least, most) = match inside.split_once(',') {
        Some((least, most)) => (number(least)?.unwrap_or(0), number(most)?),
        None => (number(inside)??, number(inside)?),
    };
    most.is_none_or(|most| most >= least.max(1)).then_some((least, most))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_quantifier_has_its_bounds() {
        let elements = parse("(A B* C+? D? E{2} F{ 2, } G{,3} H{1,4}? I)").unwrap();
        let canonical = Vec::from_iter(elements.iter().map(Element::canonical)).join(" ").replace('`', "");
        assert_eq!(canonical, "A{1} B{0,} C{1,}? D{0,1} E{2} F{2,} G{0,3} H{1,4}? I{1}");
    }

    #[test]
    fn any_other_text_is_refused() {
        for text in
            ["", "A A", "A B+", "A B?", "A | B", "(A B)+ C", "A{3,2} B", "A{0} B", "A{} B", "A{2 B", "1A", "é{x}"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let text: String = (0..8).filter_map(|_| random.choice(Vec::from_iter("ABé ?*+{},12()".chars()))).collect();
            assert!(parse(&text).iter().flatten().all(|element| element.can_take_more(0)), "{text}");
        }
    }
}
