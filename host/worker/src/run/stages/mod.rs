//! What each `stage` of a config does with its rows.
