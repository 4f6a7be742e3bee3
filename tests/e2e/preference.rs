//! Stages `dpo`, `kto` and `rm`.
