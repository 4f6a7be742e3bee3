//! Trained modules and trained rows of tokens.
