//! A GPU's microbenchmarks.
