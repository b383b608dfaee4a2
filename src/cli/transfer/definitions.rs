//! What `leveret move` reads from exported definitions.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::capacity::QueueLimits;
use crate::topology::Pattern;

/// The kinds of source queue that a move must treat differently.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SourceKind {
    Classic,
    /// A quorum queue drops a message that has come back too often.
    Quorum,
    /// A stream is copied, as reading removes nothing.
    Stream,
    /// An auto-delete queue would vanish with its messages if its consumer were cut off.
    AutoDelete,
}

#[derive(Deserialize)]
pub(super) struct Definitions {
    pub queues: Vec<QueueDefinition>,
    #[serde(default)]
    policies: Vec<Value>,
    /// Operator policies are among these.
    #[serde(default)]
    parameters: Vec<Value>,
}

#[derive(Clone, Deserialize)]
pub(super) struct QueueDefinition {
    pub name: String,
    /// The export of a single vhost names none, and then the URIs do.
    pub vhost: Option<String>,
    #[serde(default)]
    auto_delete: bool,
    #[serde(default, rename = "type")]
    kind: Value,
    #[serde(default)]
    arguments: Value,
}

impl QueueDefinition {
    pub(super) fn kind(&self) -> SourceKind {
        let is = |kind| self.kind == kind || self.arguments["x-queue-type"] == kind;
        match () {
            () if is("stream") => SourceKind::Stream,
            () if is("quorum") => SourceKind::Quorum,
            () if self.auto_delete => SourceKind::AutoDelete,
            () => SourceKind::Classic,
        }
    }

    pub(super) fn title(&self) -> String {
        let place = self.vhost.as_ref().map(|vhost| format!(" in vhost {vhost:?}"));
        format!("queue {:?}{}", self.name, place.unwrap_or_default())
    }

    fn shares_vhost_with(&self, entry: &Value) -> bool {
        entry["vhost"].as_str().zip(self.vhost.as_deref()).is_none_or(|(one, other)| one == other)
    }

    /// The definition of the highest of `policies` that applies to this queue.
    fn policy<'a>(&self, policies: impl Iterator<Item = &'a Value>) -> &'a Value {
        let own_kind = match self.kind() {
            SourceKind::Quorum => "quorum_queues",
            _ => "classic_queues",
        };
        let applies = |policy: &&Value| {
            let pattern = policy["pattern"].as_str().and_then(|it| Pattern::new(it).ok());
            ["all", "queues", own_kind].contains(&policy["apply-to"].as_str().unwrap_or("all"))
                && pattern.is_some_and(|it| it.matches(self.name.as_bytes()))
        };
        let highest = policies.filter(applies).max_by_key(|it| it["priority"].as_i64());
        highest.map_or(&Value::Null, |it| &it["definition"])
    }
}

impl Definitions {
    /// What the queue's argument, its policy and its operator policy say for `key`.
    fn given<'a>(&'a self, queue: &'a QueueDefinition, key: &str) -> [&'a Value; 3] {
        let policy = queue.policy(self.policies.iter().filter(|it| queue.shares_vhost_with(it)));
        let operator_policies =
            self.parameters.iter().filter(|it| it["component"] == "operator_policy");
        let operator_policy = queue.policy(
            operator_policies.filter(|it| queue.shares_vhost_with(it)).map(|it| &it["value"]),
        );
        [&queue.arguments[format!("x-{key}")], &policy[key], &operator_policy[key]]
    }

    /// Fails if the source would drop what it has sent to a move that is then killed.
    pub(super) fn check_delivery_limit(&self, queue: &QueueDefinition) -> Result<()> {
        let [argument, policies @ ..] = self.given(queue, "delivery-limit").map(|it| *it == 0);
        let cure = match argument {
            true => "no policy can raise an argument, so let its consumers empty it",
            false => "raise it by its policy for the move, and export the definitions again",
        };
        ensure!(
            queue.kind() != SourceKind::Quorum || !argument && !policies.contains(&true),
            "its delivery limit is 0, so a move that is killed would lose messages; {cure}, or \
             accept that with --ignore-delivery-limit"
        );
        Ok(())
    }

    /// The limits that the queue has in a broker that has imported these definitions.
    pub(super) fn limits(&self, queue: &QueueDefinition) -> QueueLimits {
        let given = |key| self.given(queue, key);
        let lowest = |key| given(key).into_iter().filter_map(Value::as_u64).min();
        let overflows: Vec<_> = given("overflow").into_iter().filter_map(Value::as_str).collect();
        QueueLimits {
            messages: lowest("max-length"),
            bytes: lowest("max-length-bytes"),
            message_bytes: None,
            rejects: !overflows.is_empty() && overflows.iter().all(|it| *it == "reject-publish"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_delivery_limit_of_zero_is_found_in_an_argument_or_a_policy() {
        let queue = |name, limit| json!({"name": name, "type": "quorum", "arguments": {"x-delivery-limit": limit}});
        let definitions: Definitions = serde_json::from_value(json!({
            "queues": [queue("a", 0), queue("p", 5), queue("b", 1), queue("c", -1)],
            "policies": [{"pattern": "p", "definition": {"delivery-limit": 0}}],
        }))
        .unwrap();
        let passes =
            definitions.queues.iter().map(|it| definitions.check_delivery_limit(it).is_ok());
        assert!(passes.eq([false, false, true, true]));
    }

    #[test]
    fn limits_are_the_lowest_of_argument_highest_policy_and_operator_policy() {
        let policy = |vhost, pattern, priority, most| json!({"vhost": vhost, "pattern": pattern, "priority": priority, "definition": {"max-length": most}});
        let cap = json!({"pattern": "", "definition": {"max-length-bytes": 70}});
        let definitions: Definitions = serde_json::from_value(json!({
            "queues": [{"name": "q", "vhost": "/", "arguments": {"x-max-length": 9, "x-max-length-bytes": 90}}],
            "policies": [policy("/", "q", 1, 5), policy("/", "", 0, 1), policy("/", "z", 2, 2), policy("other", "", 3, 3)],
            "parameters": [{"component": "operator_policy", "vhost": "/", "value": cap}],
        }))
        .unwrap();
        let expected = QueueLimits { messages: Some(5), bytes: Some(70), ..Default::default() };
        assert_eq!(definitions.limits(&definitions.queues[0]), expected);
    }
}
