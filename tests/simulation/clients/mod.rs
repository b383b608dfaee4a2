//! What clients do. Each is a task that speaks AMQP through a [`Channel`].

pub mod admin;
pub mod clerk;
pub mod crowd;
mod lifetimes;
pub mod operator;
pub mod races;
mod tenant;

use std::rc::Rc;

use crate::channel::{Channel, Mode};
use crate::link::{Ended, Link};

pub type Done = Result<(), Ended>;

/// Lets through the endings that the channel has found cause for.
pub fn excuse(outcome: Done) {
    if let Err(Ended::Refused(code, text)) = outcome {
        let has_cause = text.contains("partial tx completion") || text.contains("timed out");
        assert!(has_cause, "a channel was closed with {code}: {text}");
    }
}

/// `None` if the request was refused with `code`.
pub fn unless<T>(code: u16, outcome: Result<T, Ended>) -> Result<Option<T>, Ended> {
    match outcome {
        Err(Ended::Refused(refused, _)) if refused == code => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub async fn queue_exists(link: &Rc<Link>, name: &str) -> Result<bool, Ended> {
    let mut channel = Channel::open(link, Mode::Plain).await?;
    match unless(404, channel.count(name).await)? {
        Some(_) => channel.close().await.map(|()| true),
        None => Ok(false),
    }
}
