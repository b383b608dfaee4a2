//! RabbitMQ's plugins whose work leveret does.

use super::broker::Broker;

pub const MANAGEMENT: &str = "rabbitmq_management";
pub const PROMETHEUS: &str = "rabbitmq_prometheus";
pub const EVENT_EXCHANGE: &str = "rabbitmq_event_exchange";

/// These are on or off from the start. The others always work.
pub const SWITCHED: [&str; 3] = [EVENT_EXCHANGE, MANAGEMENT, PROMETHEUS];

/// In the order of their names.
pub const BUILT_IN: &[&str] = &[
    "rabbitmq_auth_mechanism_ssl",
    "rabbitmq_consistent_hash_exchange",
    "rabbitmq_delayed_message_exchange",
    EVENT_EXCHANGE,
    MANAGEMENT,
    "rabbitmq_management_agent",
    PROMETHEUS,
    "rabbitmq_random_exchange",
    "rabbitmq_web_dispatch",
];

pub(super) fn running(broker: &Broker) -> Vec<&'static str> {
    let listens_for =
        |protocols: [&str; 2]| broker.listeners.iter().any(|it| protocols.contains(&&*it.protocol));
    let runs = |plugin: &&str| match *plugin {
        MANAGEMENT => listens_for(["http", "https"]),
        PROMETHEUS => listens_for(["http/prometheus", "https/prometheus"]),
        EVENT_EXCHANGE => broker.handle.settings.event_vhost.is_some(),
        _ => true,
    };
    BUILT_IN.iter().copied().filter(runs).collect()
}
