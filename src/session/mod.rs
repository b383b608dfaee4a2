//! What a client can do, with no protocol in it.
//!
//! A [`Client`] is one logged-in connection: its user, its windows and its quotas. It has any
//! number of [`Session`]s, which AMQP 0-9-1 calls channels. A session checks permissions, declares,
//! routes and publishes, tracks confirms, subscribes, grants credit and settles deliveries.
//!
//! [`Session`] is in `calls.rs`. A protocol turns its frames into calls on a session, and hands it the commands that come for
//! it. After each call it takes the session's [`Event`]s from the [`Context`], and turns those into
//! frames. A call that returns an error has failed the session, which must then be aborted. The
//! management API does the same through [`ApiSessions`].

mod api;
mod calls;
mod client;
mod consuming;
mod context;
mod declarations;
mod direct_reply;
mod event;
mod publishing;
mod requests;
mod sliced;
#[cfg(test)]
pub(crate) mod tests;
mod transaction;

pub use self::api::{ApiAction, ApiCall, ApiReply, ApiSessions};
pub use self::calls::Session;
pub use self::client::{Client, Credentials, Gauges, Login, OpenRequest, Pause};
pub use self::consuming::{ConsumerSpec, NoAckSource, PrefetchScope, RowSize, Tags, Unwritten};
pub use self::context::Context;
pub use self::declarations::{BindingSpec, Destination, cleaned};
pub use self::direct_reply::send_replies;
pub use self::event::{Confirm, Delivered, Event, Reply};
pub use self::publishing::{check_size, routing_keys};
