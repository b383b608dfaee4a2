//! RabbitMQ's configuration: where it lies, and what it comes to in leveret's settings.

mod classic;
mod conf_file;
mod converter;
mod erlang;
mod guards;
mod installation;
mod peers;
pub mod plugins;
mod translations;

pub use self::conf_file::ConfFile;
pub use self::converter::{Purpose, convert};
pub use self::installation::{Installation, USUAL_DIR, volume};
pub use self::translations::level;
