//! A connection as the admin thread sees it.

use super::channel::Channel;
use super::channels::Channels;
use super::shared::Shared;
use crate::session::{Context, Pause};
use crate::stats::{ConnectionReport, SocketBytes};

pub(super) fn of(
    shared: &Shared,
    channels: &Channels,
    pause: Option<Pause>,
    bytes: SocketBytes,
    cx: &Context,
) -> ConnectionReport {
    let Shared { peer, negotiated, client, .. } = shared;
    let is_held_up = matches!(
        pause,
        Some(
            Pause::ClientWindow
                | Pause::ShardWindow
                | Pause::Staging
                | Pause::Lease
                | Pause::StorageQuota
        )
    );
    ConnectionReport {
        addr: client.addr(),
        peer: peer.to_owned(),
        user: client.user().clone(),
        vhost: client.vhost().clone(),
        mechanism: negotiated.mechanism.clone(),
        client_properties: negotiated.client_properties.clone(),
        since_ms: negotiated.since_ms,
        frame_max: negotiated.frame_max,
        channel_max: negotiated.channel_max,
        heartbeat_seconds: negotiated.heartbeat_seconds.into(),
        state: match (client.is_blocked(cx), is_held_up) {
            (true, true) => "blocked",
            (true, false) => "blocking",
            (false, true) => "flow",
            (false, false) => "running",
        }
        .into(),
        bytes,
        channels: channels
            .iter()
            .map(Channel::session)
            .filter(|it| it.is_open())
            .map(|session| session.report(cx.now_ms))
            .collect(),
    }
}
