//! The real binary, driven through real clients. One file for each topic.

mod harness;

mod access;
mod api_guard;
mod backlogs;
mod browse;
mod command_line;
mod configuration;
mod crashes;
mod damage;
mod data_folder;
mod definitions;
mod durability;
mod explain;
mod features;
mod full_disk;
mod guessing;
mod leaks;
mod lifecycle;
mod limits;
mod listeners;
mod logging;
mod memory;
mod messaging;
mod metrics;
mod moving;
mod neighbours;
mod pauses;
mod placement;
mod redrive;
mod soak;
mod stored_data;
mod time_in_queue;
mod tls;
