//! Connections, channels and consumers.

use anyhow::Result;
use clap::Subcommand;

use super::api::Path;
use super::arguments::{Listing, name};
use super::client::Client;

#[derive(Subcommand)]
pub enum Connections {
    /// List connections, with the bytes that each sends and is sent
    List(Listing),
    /// Close one, by the name that the list gives
    Close {
        #[arg(value_parser = name)]
        name: String,
    },
}

#[derive(Subcommand)]
pub enum Channels {
    /// List channels, with the messages that each publishes and is sent
    List(Listing),
}

#[derive(Subcommand)]
pub enum Consumers {
    /// List consumers, with their queues and channels
    List(Listing),
}

impl Connections {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List(listing) => client.list_sorted(
                listing.scope.below_vhost("connections"),
                &listing.order,
                &[
                    ("NAME", "name"),
                    ("VHOST", "vhost"),
                    ("USER", "user"),
                    ("STATE", "state"),
                    ("TLS", "ssl"),
                    ("CHANNELS", "channels"),
                    ("IN-B/S", "recv_oct_details.rate"),
                    ("OUT-B/S", "send_oct_details.rate"),
                    ("CLIENT", "client_properties.connection_name"),
                ],
            ),
            Self::Close { name } => client.api.delete(Path::new("connections").name(&name)),
        }
    }
}

impl Channels {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        let Self::List(listing) = self;
        client.list_sorted(
            listing.scope.below_vhost("channels"),
            &listing.order,
            &[
                ("NAME", "name"),
                ("VHOST", "vhost"),
                ("USER", "user"),
                ("STATE", "state"),
                ("CONSUMERS", "consumer_count"),
                ("PREFETCH", "prefetch_count"),
                ("UNACKED", "messages_unacknowledged"),
                ("UNCONFIRMED", "messages_unconfirmed"),
                ("PUBLISHED", "message_stats.publish"),
                ("IN/S", "message_stats.publish_details.rate"),
                ("OUT/S", "message_stats.deliver_get_details.rate"),
            ],
        )
    }
}

impl Consumers {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        let Self::List(Listing { scope, order }) = self;
        client.list_sorted(
            scope.path("consumers"),
            &order,
            &[
                ("VHOST", "queue.vhost"),
                ("QUEUE", "queue.name"),
                ("TAG", "consumer_tag"),
                ("CHANNEL", "channel_details.name"),
                ("USER", "channel_details.user"),
                ("ACKS", "ack_required"),
                ("PREFETCH", "prefetch_count"),
                ("STATUS", "activity_status"),
            ],
        )
    }
}
