//! An image in live migration: its source, `rbd migration execute`, and what every revision must read as.
