//! Guesses what a misspelt name was meant to be.

/// A fix that names the closest candidate, or else lists some.
pub fn did_you_mean<S: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = S>) -> String {
    const MOST_LISTED: usize = 20;
    let candidates: Vec<S> = candidates.into_iter().collect();
    let names = candidates.iter().map(S::as_ref);
    match closest(word, names.clone()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if candidates.is_empty() => "remove it".to_owned(),
        None => {
            let more = if candidates.len() > MOST_LISTED { ", ..." } else { "" };
            format!("choose from: {}{more}", names.take(MOST_LISTED).collect::<Vec<_>>().join(", "))
        }
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        // `host` for `hostname`, or `warehouse` for `catalog.properties.warehouse`.
        let is_part = word.len() >= 4 && (candidate.starts_with(&word) || candidate.ends_with(&word));
        strsim::normalized_damerau_levenshtein(&word, &candidate).max(if is_part { 0.7 } else { 0.0 })
    };
    candidates
        .into_iter()
        .map(|candidate| (likeness(candidate), candidate))
        .filter(|(likeness, _)| *likeness >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
