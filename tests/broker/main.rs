//! The real binary, driven through real clients. One file for each topic.

mod harness;

mod messaging;
