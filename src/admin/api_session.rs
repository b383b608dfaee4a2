//! A session on some shard, for one HTTP request. Whatever a client could do goes this way, so it
//! meets the same rules and permissions. Dropping it gives back all that it holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::broker::{Broker, ask};
use super::failure::Failure;
use crate::base::error::Error;
use crate::base::ids::{ConnectionAddr, Name, ShardId};
use crate::base::limits::{API_TABLE_MAX_BYTES, KIB};
use crate::command::Responder;
use crate::message::{self, Properties, Table};

use crate::session::{ApiAction, ApiCall, ApiReply, Client, Context, Reply, Session};

pub(super) struct ApiSession {
    broker: Arc<Broker>,
    addr: ConnectionAddr,
    user: Name,
    vhost: Name,
}

/// Refuses what no AMQP client could have sent, or could be sent.
pub(super) fn check_arguments(arguments: Table) -> Result<(), Failure> {
    check_size("arguments", arguments.as_bytes().len())?;
    Table::parse(arguments.as_bytes())
        .map(drop)
        .map_err(|cause| Failure::bad(format_args!("arguments: {cause}")))
}

fn check_size(what: &str, bytes: usize) -> Result<(), Failure> {
    if bytes > API_TABLE_MAX_BYTES {
        return Err(Failure::bad(format_args!(
            "{what}: more than {API_TABLE_MAX_BYTES} bytes in AMQP's encoding"
        )));
    }
    Ok(())
}

impl ApiSession {
    /// For a user who has logged in, and may use the vhost.
    pub(super) fn new(broker: Arc<Broker>, user: Name, vhost: Name) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let shard = ShardId(fastrand::u16(..broker.handle.settings.shards));
        Self {
            broker,
            addr: ConnectionAddr::for_api(shard, SERIAL.fetch_add(1, Ordering::Relaxed)),
            user,
            vhost,
        }
    }

    /// Has the shard call one of the session's requests.
    pub(super) async fn request(
        &mut self,
        request: impl FnOnce(&mut Session, &mut Client, &mut Context) -> Result<(), Error>
        + Send
        + 'static,
    ) -> Result<Reply, Failure> {
        match self.call(|responder| ApiAction::Request(Box::new(request), responder)).await? {
            ApiReply::Request(reply) => Ok(reply),
            other => unreachable!("{other:?} answers a publish"),
        }
    }

    /// Returns whether the message reached a queue, once each has confirmed it.
    pub(super) async fn publish(
        &mut self,
        exchange: &[u8],
        routing_key: &[u8],
        properties: &Properties<'_>,
        body: &[u8],
    ) -> Result<bool, Failure> {
        let mut frames = Vec::new();
        properties.encode(&mut frames);
        check_size("properties", frames.len())?;
        frames.clear();
        frames.reserve_exact(body.len() + frames.capacity() + KIB);
        message::write(&mut frames, exchange, routing_key, properties, body);
        match self.call(|responder| ApiAction::Publish(frames, responder)).await? {
            ApiReply::Confirmed(true) => Ok(true),
            ApiReply::Returned => Ok(false),
            _ => Err(Failure::bad("Unable to publish message. Check queue limits.")),
        }
    }

    async fn call(
        &self,
        action: impl FnOnce(Responder<Result<ApiReply, Error>>) -> ApiAction,
    ) -> Result<ApiReply, Failure> {
        ask(|responder| self.send(action(responder))).await?.map_err(Failure::of_client_error)
    }

    fn send(&self, action: ApiAction) {
        self.broker.handle.call_api(ApiCall {
            addr: self.addr,
            user: self.user.clone(),
            vhost: self.vhost.clone(),
            action,
        });
    }
}

impl Drop for ApiSession {
    fn drop(&mut self) {
        self.send(ApiAction::End);
    }
}
