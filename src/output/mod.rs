//! Renders a run: each output is a record in, and text out.
