//! Finds what a misspelt name was meant to be.

/// The candidate most like `name`, for "did you mean". Among several that are about as like it,
/// the first wins.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name: String = name.chars().take(100).collect::<String>().to_lowercase();
    // Edits find a slip of the finger; shared pairs of letters find words left out or swapped.
    let likeness = |candidate: &str| {
        strsim::normalized_damerau_levenshtein(&name, candidate) + strsim::sorensen_dice(&name, candidate) / 2.0
    };
    let scored: Vec<_> = candidates.into_iter().map(|candidate| (likeness(candidate), candidate)).collect();
    let best = scored.iter().map(|(score, _)| *score).fold(0.0, f64::max);
    // The worse the best one is, the less its lead means.
    let margin = (1.5 - best) / 8.0;
    scored.into_iter().find(|(score, _)| *score >= best - margin).map(|(_, candidate)| candidate)
}
