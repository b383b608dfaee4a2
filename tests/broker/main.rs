//! The real binary, driven through real clients. One file for each topic.

mod harness;

mod crashes;
mod data_folder;
mod full_disk;
mod memory;
mod messaging;
mod pauses;
