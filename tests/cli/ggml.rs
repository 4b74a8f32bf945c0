//! Tests of ggml.
