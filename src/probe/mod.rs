//! Dissects a device with microbenchmarks.
