//! Parquet and Arrow files stay inside the plan, however they were written.
