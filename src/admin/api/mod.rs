//! RabbitMQ's management API: every endpoint, with the tag that it needs.

mod backup;
mod bindings;
mod browse;
mod clients;
mod cluster;
mod dependents;
mod exchanges;
mod explain;
mod export;
mod flows;
pub(super) mod health;
pub(super) mod import;
mod import_topology;
mod limits;
mod login;
mod memory;
mod messages;
mod node;
pub(super) mod node_facts;
mod parameters;
mod permissions;
mod policies;
mod queues;
mod quorum;
mod redrive;
mod sampled;
pub(super) mod taps;
mod unroutable;
mod users;
mod vhosts;

use std::sync::Arc;

use axum::Router;
use axum::http::Method;
use axum::routing::{MethodFilter, on};

use super::auth::Tag;
use super::broker::Broker;
use super::endpoint::Endpoint;
use super::failure::Failure;

macro_rules! endpoints {
    ($($tag:ident $method:ident $path:literal $handler:path;)*) => {
        &[$(Endpoint {
            method: stringify!($method),
            path: $path,
            tag: Tag::$tag,
            handler: |call| Box::pin($handler(call)),
        },)*]
    };
}

const ENDPOINTS: &[Endpoint] = endpoints! {
    Management    GET    "overview" node::overview;
    Management    GET    "version" node::version;
    Management    GET    "whoami" users::whoami;
    Management    POST   "session" login::post;
    Management    DELETE "session" login::delete;
    Management    GET    "cluster-name" parameters::cluster_name;
    Administrator PUT    "cluster-name" parameters::put_cluster_name;
    Monitoring    GET    "nodes" node::list;
    Monitoring    GET    "nodes/{name}" node::get;
    Monitoring    GET    "nodes/{name}/memory" memory::absolute;
    Monitoring    GET    "nodes/{name}/memory/relative" memory::relative;
    Monitoring    GET    "cluster" cluster::get;
    Management    GET    "cluster/troubled-queues" cluster::troubled_queues;
    Monitoring    GET    "cluster/nodes/{name}/queues" cluster::queues_of_node;
    Administrator POST   "cluster/nodes/{name}/drain" cluster::drain;
    Administrator DELETE "cluster/nodes/{name}/drain" cluster::revive;
    Administrator DELETE "cluster/nodes/{name}" cluster::remove;
    Administrator POST   "rebalance/queues" cluster::rebalance;
    Monitoring    GET    "auth/attempts/{name}" node::logins;
    Monitoring    DELETE "auth/attempts/{name}" node::reset_logins;
    Monitoring    GET    "auth/attempts/{name}/source" node::logins_by_source;
    Monitoring    DELETE "auth/attempts/{name}/source" node::reset_logins_by_source;
    Management    GET    "feature-flags" node::feature_flags;
    Administrator PUT    "feature-flags/{name}/enable" node::enable_feature_flag;
    Management    GET    "extensions" node::empty_list;
    Monitoring    GET    "deprecated-features" node::empty_list;
    Monitoring    GET    "deprecated-features/used" node::empty_list;
    Monitoring    GET    "shovels" node::empty_list;
    Monitoring    GET    "shovels/{vhost}" node::empty_list;
    Monitoring    GET    "federation-links" node::empty_list;
    Monitoring    GET    "federation-links/{vhost}" node::empty_list;

    Management    GET    "aliveness-test/{vhost}" health::aliveness;
    Monitoring    GET    "healthchecks/node" health::whole;
    Monitoring    GET    "healthchecks/node/{name}" health::named_node;
    Management    GET    "health/checks/alarms" health::alarms;
    Management    GET    "health/checks/local-alarms" health::whole;
    Management    GET    "health/checks/virtual-hosts" health::queues;
    Management    GET    "health/checks/is-in-service" health::in_service;
    Management    GET    "health/checks/ready-to-serve-clients" health::ready;
    Management    GET    "health/checks/node-is-quorum-critical" quorum::is_critical;
    Management    GET    "health/checks/reached-target-cluster-size" quorum::is_complete;
    Management    GET    "health/checks/metadata-store/initialized" health::serving;
    Management    GET    "health/checks/metadata-store/initialized/with-data" health::has_vhosts;
    Management    GET    "health/checks/quorum-queues-without-elected-leaders/all-vhosts" quorum::leaders;
    Management    GET    "health/checks/quorum-queues-without-elected-leaders/all-vhosts/pattern/{pattern}" quorum::leaders;
    Management    GET    "health/checks/quorum-queues-without-elected-leaders/vhost/{vhost}" quorum::leaders;
    Management    GET    "health/checks/quorum-queues-without-elected-leaders/vhost/{vhost}/pattern/{pattern}" quorum::leaders;
    Management    GET    "health/checks/below-node-connection-limit" health::connection_room;
    Management    GET    "health/checks/certificate-expiration/{within}/{unit}" health::certificates;
    Management    GET    "health/checks/port-listener/{port}" health::port;
    Management    GET    "health/checks/protocol-listener/{protocols}" health::protocols;

    Management    GET    "connections" clients::connections;
    Management    GET    "vhosts/{vhost}/connections" clients::connections;
    Management    GET    "connections/username/{user}" clients::connections;
    Management    DELETE "connections/username/{user}" clients::close;
    Management    GET    "connections/{connection}" clients::connection;
    Management    DELETE "connections/{connection}" clients::close;
    Management    GET    "connections/{connection}/channels" clients::channels;
    Management    GET    "channels" clients::channels;
    Management    GET    "vhosts/{vhost}/channels" clients::channels;
    Management    GET    "channels/{channel}" clients::channel;
    Management    GET    "consumers" clients::consumers;
    Management    GET    "consumers/{vhost}" clients::consumers;
    Management    GET    "publishers" clients::publishers;
    Management    GET    "publishers/{vhost}" clients::publishers;

    Management    GET    "exchanges" exchanges::list;
    Management    GET    "exchanges/{vhost}" exchanges::list;
    Management    GET    "exchanges/{vhost}/{name}" exchanges::get;
    Management    PUT    "exchanges/{vhost}/{name}" exchanges::put;
    Management    DELETE "exchanges/{vhost}/{name}" exchanges::delete;
    Management    GET    "exchanges/{vhost}/{name}/bindings/source" bindings::from_exchange;
    Management    GET    "exchanges/{vhost}/{name}/bindings/destination" bindings::to_exchange;
    Management    POST   "exchanges/{vhost}/{name}/publish" messages::publish;
    Management    POST   "exchanges/{vhost}/{name}/explain" explain::explain;
    Management    GET    "exchanges/{vhost}/{name}/unroutable" unroutable::list;
    Management    GET    "exchanges/{vhost}/{name}/feeders" flows::feeders;
    Management    GET    "exchanges/{vhost}/{name}/dependents" dependents::of_queue_or_exchange;
    Management    GET    "exchanges/{vhost}/{name}/browse" browse::exchange;
    Management    POST   "exchanges/{vhost}/{name}/tap" taps::open;
    Management    GET    "exchanges/{vhost}/{name}/tap/{id}" taps::read;

    Management    GET    "queues" queues::list;
    Management    GET    "queues/detailed" queues::list;
    Management    GET    "queues/{vhost}" queues::list;
    Management    GET    "queues/{vhost}/{name}" queues::get;
    Management    PUT    "queues/{vhost}/{name}" queues::put;
    Management    DELETE "queues/{vhost}/{name}" queues::delete;
    Management    DELETE "queues/{vhost}/{name}/contents" queues::purge;
    Management    GET    "queues/{vhost}/{name}/bindings" bindings::to_queue;
    Management    GET    "queues/{vhost}/{name}/feeders" flows::feeders;
    Management    GET    "queues/{vhost}/{name}/dead-letter-path" flows::dead_letter_path;
    Management    GET    "queues/{vhost}/{name}/dependents" dependents::of_queue_or_exchange;
    Management    GET    "queues/{vhost}/{name}/publishers" clients::publishers_of_queue;
    Management    POST   "queues/{vhost}/{name}/get" messages::get;
    Management    GET    "queues/{vhost}/{name}/browse" browse::queue;
    Management    POST   "queues/{vhost}/{name}/tap" taps::open;
    Management    GET    "queues/{vhost}/{name}/tap/{id}" taps::read;
    Management    POST   "queues/{vhost}/{name}/redrive" redrive::start;
    Management    GET    "queues/{vhost}/{name}/redrive" redrive::progress;
    Management    DELETE "queues/{vhost}/{name}/redrive" redrive::cancel;
    Management    GET    "queues/quorum/{vhost}/{name}/status" quorum::status;

    Management    GET    "bindings" bindings::list;
    Management    GET    "bindings/{vhost}" bindings::list;
    Management    GET    "bindings/{vhost}/e/{source}/{destination_type}/{destination}" bindings::between;
    Management    POST   "bindings/{vhost}/e/{source}/{destination_type}/{destination}" bindings::post;
    Management    GET    "bindings/{vhost}/e/{source}/{destination_type}/{destination}/{key}" bindings::get;
    Management    DELETE "bindings/{vhost}/e/{source}/{destination_type}/{destination}/{key}" bindings::delete;
    Management    GET    "bindings/{vhost}/e/{source}/{destination_type}/{destination}/{key}/dependents" dependents::of_binding;

    Management    GET    "vhosts" vhosts::list;
    Management    GET    "vhosts/{vhost}" vhosts::get;
    Administrator PUT    "vhosts/{vhost}" vhosts::put;
    Administrator DELETE "vhosts/{vhost}" vhosts::delete;
    Administrator POST   "vhosts/{vhost}/deletion/protection" vhosts::protect;
    Administrator DELETE "vhosts/{vhost}/deletion/protection" vhosts::unprotect;

    Administrator GET    "users" users::list;
    Administrator GET    "users/without-permissions" users::without_permissions;
    Administrator POST   "users/bulk-delete" users::delete_many;
    Administrator GET    "users/{name}" users::get;
    Administrator PUT    "users/{name}" users::put;
    Administrator DELETE "users/{name}" users::delete;
    Administrator GET    "auth/hash_password/{password}" users::hash_password;

    Administrator GET    "permissions" permissions::list;
    Administrator GET    "users/{user}/permissions" permissions::list;
    Administrator GET    "vhosts/{vhost}/permissions" permissions::list;
    Administrator GET    "permissions/{vhost}/{user}" permissions::get;
    Administrator PUT    "permissions/{vhost}/{user}" permissions::put;
    Administrator DELETE "permissions/{vhost}/{user}" permissions::delete;
    Administrator GET    "topic-permissions" permissions::list;
    Administrator GET    "users/{user}/topic-permissions" permissions::list;
    Administrator GET    "vhosts/{vhost}/topic-permissions" permissions::list;
    Administrator GET    "topic-permissions/{vhost}/{user}" permissions::get_topics;
    Administrator PUT    "topic-permissions/{vhost}/{user}" permissions::put_topic;
    Administrator DELETE "topic-permissions/{vhost}/{user}" permissions::delete;
    Administrator DELETE "topic-permissions/{vhost}/{user}/{exchange}" permissions::delete;

    Management    GET    "vhost-limits" limits::of_vhosts;
    Management    GET    "vhost-limits/{vhost}" limits::of_vhosts;
    Administrator PUT    "vhost-limits/{vhost}/{name}" limits::put;
    Administrator DELETE "vhost-limits/{vhost}/{name}" limits::delete;
    Administrator GET    "user-limits" limits::of_users;
    Administrator GET    "user-limits/{user}" limits::of_users;
    Administrator PUT    "user-limits/{user}/{name}" limits::put;
    Administrator DELETE "user-limits/{user}/{name}" limits::delete;

    Management    GET    "policies" policies::list;
    Management    GET    "policies/{vhost}" policies::list;
    Policymaker   GET    "policies/{vhost}/{name}" policies::get;
    Policymaker   PUT    "policies/{vhost}/{name}" policies::put;
    Policymaker   DELETE "policies/{vhost}/{name}" policies::delete;
    Management    GET    "operator-policies" policies::list;
    Management    GET    "operator-policies/{vhost}" policies::list;
    Policymaker   GET    "operator-policies/{vhost}/{name}" policies::get;
    Administrator PUT    "operator-policies/{vhost}/{name}" policies::put;
    Administrator DELETE "operator-policies/{vhost}/{name}" policies::delete;

    Policymaker   GET    "parameters" parameters::list_of_vhosts;
    Policymaker   GET    "parameters/{component}" parameters::list_of_vhosts;
    Policymaker   GET    "parameters/{component}/{vhost}" parameters::list_of_vhosts;
    Policymaker   GET    "parameters/{component}/{vhost}/{name}" parameters::get_of_vhost;
    Administrator PUT    "parameters/{component}/{vhost}/{name}" parameters::put_of_vhost;
    Administrator DELETE "parameters/{component}/{vhost}/{name}" parameters::delete_of_vhost;
    Administrator GET    "global-parameters" parameters::list;
    Administrator GET    "global-parameters/{name}" parameters::get;
    Administrator PUT    "global-parameters/{name}" parameters::put;
    Administrator DELETE "global-parameters/{name}" parameters::delete;

    Administrator GET    "backup" backup::get;
    Administrator GET    "definitions" export::get;
    Administrator POST   "definitions" import::post;
    Administrator GET    "definitions/{vhost}" export::get;
    Administrator POST   "definitions/{vhost}" import::post;
    Administrator GET    "all-configuration" export::get;
    Administrator POST   "all-configuration" import::post;
};

/// Each method, and its path below `/api/`.
pub fn endpoints() -> impl Iterator<Item = (&'static str, &'static str)> {
    ENDPOINTS.iter().map(|it| (it.method, it.path))
}

pub(super) fn router(broker: &Arc<Broker>) -> Router {
    let mut router = Router::new();
    for endpoint in ENDPOINTS {
        let method = Method::from_bytes(endpoint.method.as_bytes()).expect("it is a method");
        let method = MethodFilter::try_from(method).expect("it is a common one");
        let broker = broker.clone();
        let handler = on(method, move |request| endpoint.serve(broker, request));
        // Scripts often end a path with a slash, which RabbitMQ allows.
        let path = format!("/api/{}", endpoint.path);
        router = router.route(&format!("{path}/"), handler.clone()).route(&path, handler);
    }
    router.fallback(async || Failure::not_found())
}
