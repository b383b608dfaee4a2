//! Whether RabbitMQ's settings make the node one of several, so that leveret must not run alone.

use super::conf_file::ConfFile;

const LISTS: [&str; 2] = ["cluster_formation.classic_config.nodes.", "cluster_nodes"];
const BACKENDS: [&str; 3] = [
    "cluster_formation.peer_discovery_backend",
    "autocluster.backend",
    "autocluster.peer_discovery_backend",
];
/// RabbitMQ's operator for Kubernetes sets this to the number of pods, and names a backend even for one.
const SIZE: &str = "cluster_formation.target_cluster_size_hint";

/// The name and place of a line by which RabbitMQ would find other nodes.
pub(super) fn line_that_finds(conf: &ConfFile) -> Option<String> {
    let listed = || conf.in_force().filter(|it| LISTS.iter().any(|list| it.name.starts_with(list)));
    let node_count: usize = listed().map(|it| it.value.matches('@').count()).sum();
    let is_alone = conf.in_force().any(|it| it.name == SIZE && it.value == "1");
    let discovery = conf.in_force().find(|it| {
        BACKENDS.contains(&&*it.name) && !it.value.ends_with("classic_config") && !is_alone
    });
    let line = discovery.or(listed().next().filter(|_| node_count > 1))?;
    Some(format!("{} ({})", line.name, line.place))
}
