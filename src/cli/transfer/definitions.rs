//! What `leveret move` reads from exported definitions.

use anyhow::{Result, bail};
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
    #[serde(default)]
    rabbit_version: Value,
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

    /// The definitions of the highest of `policies` that apply to this queue. Among several, a broker
    /// may choose any. There is always one, which is null if none applies.
    fn policies<'a>(&self, policies: impl Iterator<Item = &'a Value>) -> Vec<&'a Value> {
        let own_kind = match self.kind() {
            SourceKind::Quorum => "quorum_queues",
            _ => "classic_queues",
        };
        let applies = |policy: &&Value| {
            let pattern = policy["pattern"].as_str().and_then(|it| Pattern::new(it).ok());
            ["all", "queues", own_kind].contains(&policy["apply-to"].as_str().unwrap_or("all"))
                && pattern.is_some_and(|it| it.matches(self.name.as_bytes()))
        };
        let priority = |policy: &Value| policy["priority"].as_i64().unwrap_or(0);
        let all = Vec::from_iter(policies.filter(applies));
        let Some(top) = all.iter().map(|it| priority(it)).max() else { return vec![&Value::Null] };
        all.into_iter().filter(|it| priority(it) == top).map(|it| &it["definition"]).collect()
    }
}

impl Definitions {
    /// What the queue's argument, its policy and its operator policy may say for `key`.
    fn given<'a>(&'a self, queue: &'a QueueDefinition, key: &str) -> [Vec<&'a Value>; 3] {
        let policies =
            queue.policies(self.policies.iter().filter(|it| queue.shares_vhost_with(it)));
        let operator_policies =
            self.parameters.iter().filter(|it| it["component"] == "operator_policy");
        let operator_policies = queue.policies(
            operator_policies.filter(|it| queue.shares_vhost_with(it)).map(|it| &it["value"]),
        );
        let values = |all: Vec<&'a Value>| all.into_iter().map(|it| &it[key]).collect();
        [vec![&queue.arguments[format!("x-{key}")]], values(policies), values(operator_policies)]
    }

    /// Fails if the source could drop what it has sent to a move that is then killed. Any delivery
    /// limit allows that, as AMQP shows how often a message has come back only by delivering it.
    pub(super) fn check_delivery_limit(&self, queue: &QueueDefinition) -> Result<()> {
        let given = self.given(queue, "delivery-limit");
        let [by_argument, by_policy, by_operator] =
            given.each_ref().map(|values| values.iter().any(|it| it.is_u64()));
        let is_lifted = given.iter().any(|values| values.iter().all(|it| it.is_i64()))
            || self.rabbit_version.as_str().is_some_and(|it| it.starts_with("3."));
        let cure = match () {
            () if queue.kind() != SourceKind::Quorum => return Ok(()),
            () if by_argument => "no policy can lift an argument, so let its consumers empty it",
            () if by_policy || by_operator => {
                "take delivery-limit out of its policies, or set it to -1, and export the \
                 definitions again"
            }
            () if is_lifted => return Ok(()),
            () => {
                "lift the default with `rabbitmqctl set_operator_policy -p VHOST --apply-to \
                 quorum_queues --priority 1000 move '.*' '{\"delivery-limit\": -1}'`, and export the \
                 definitions again"
            }
        };
        bail!(
            "it has a delivery limit, so a move that is killed could lose messages; {cure}, or \
             accept that with --ignore-delivery-limit"
        )
    }

    /// The limits that the queue has in a broker that has imported these definitions.
    pub(super) fn limits(&self, queue: &QueueDefinition) -> QueueLimits {
        let given = |key| self.given(queue, key).concat();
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

    fn is_movable(version: &str, argument: Value, policies: &[Value], operator: Value) -> bool {
        let policy =
            |limit: &Value| json!({"pattern": "q", "definition": {"delivery-limit": limit}});
        let definitions: Definitions = serde_json::from_value(json!({
            "rabbit_version": version,
            "queues": [{"name": "q", "type": "quorum", "arguments": {"x-delivery-limit": argument}}],
            "policies": Vec::from_iter(policies.iter().map(policy)),
            "parameters": [{"component": "operator_policy", "value": policy(&operator)}],
        }))
        .unwrap();
        definitions.check_delivery_limit(&definitions.queues[0]).is_ok()
    }

    /// The expectations are RabbitMQ 4.2.5's.
    #[test]
    fn a_queue_has_no_delivery_limit_only_if_something_lifts_it_and_nothing_sets_one() {
        let values = [None, Some(0), Some(3), Some(-1)];
        for (argument, policy) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
            for operator in values {
                let highest = [argument, policy, operator].into_iter().flatten().max();
                let found = is_movable("4.2.5", json!(argument), &[json!(policy)], json!(operator));
                assert_eq!(found, highest == Some(-1), "{argument:?} {policy:?} {operator:?}");
            }
        }
    }

    #[test]
    fn rabbitmq_3_has_no_default_limit_and_either_of_two_equal_policies_may_hold() {
        assert!(is_movable("3.13.7", Value::Null, &[], Value::Null));
        assert!(!is_movable("3.13.7", json!(5), &[], Value::Null));
        for policies in [[json!(-1), Value::Null], [Value::Null, json!(-1)]] {
            assert!(!is_movable("4.2.5", Value::Null, &policies, Value::Null));
        }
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
