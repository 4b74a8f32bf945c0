//! Tests of the rivals.
