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
mod lifecycle;
mod listeners;
mod logging;
mod memory;
mod messaging;
mod metrics;
mod pauses;
mod placement;
mod redrive;
mod time_in_queue;
mod tls;
