//! A device on virtual time.
