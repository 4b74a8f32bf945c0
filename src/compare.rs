//! Sets two runs against each other.
