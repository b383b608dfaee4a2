//! The limits and operator policies that the configuration gives to each new vhost.

use super::{Entity, Pattern, PolicyDef, VhostDef};

#[derive(Clone)]
pub struct DefaultLimits {
    pub vhosts: Pattern,
    pub max_connections: Option<u64>,
    pub max_queues: Option<u64>,
    pub max_stored_bytes: Option<u64>,
}

#[derive(Clone)]
pub struct DefaultPolicy {
    pub vhosts: Pattern,
    /// It names no vhost.
    pub def: PolicyDef,
}

#[derive(Clone, Default)]
pub struct VhostDefaults {
    /// Only the first that matches applies.
    pub limits: Vec<DefaultLimits>,
    /// No two have the same name.
    pub policies: Vec<DefaultPolicy>,
}

impl VhostDefaults {
    /// The vhost with its default limits, and then its policies.
    pub fn new_vhost(&self, def: &VhostDef) -> Vec<Entity> {
        let (mut def, name) = (def.clone(), &def.name);
        if let Some(limits) = self.limits.iter().find(|it| it.vhosts.matches(name)) {
            def.max_connections = def.max_connections.or(limits.max_connections);
            def.max_queues = def.max_queues.or(limits.max_queues);
            def.max_stored_bytes = def.max_stored_bytes.or(limits.max_stored_bytes);
        }
        let policies = self.policies.iter().filter(|it| it.vhosts.matches(name));
        let policies = policies
            .map(|it| Entity::Policy(PolicyDef { vhost: name.clone(), ..it.def.clone() }.into()));
        [Entity::Vhost(def.into())].into_iter().chain(policies).collect()
    }
}
