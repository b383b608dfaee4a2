//! Which queues of a format 1 folder would drop messages that its own rules kept.
//!
//! Under format 1 no policy beat an argument, a quorum queue took `reject-publish-dlx` for
//! `drop-head`, and patterns matched text, in another syntax.

use std::collections::BTreeSet;

use super::{
    Entity, Overflow, Policies, PolicyDef, QueueDef, QueueKind, QueueSettings, Topology, Vhost,
};

/// What the patterns of format 1 had, and PCRE reads otherwise: operations on classes, word
/// boundaries and hexadecimal digits.
const FOREIGN_SYNTAX: &[&str] =
    &["&&", "~~", "--[", "[[^", "]]", r"\<", r"\>", r"\b{", r"\h", r"\H"];

/// A line for each such queue, in order. It names the settings and the policies.
pub fn losses_by_upgrade(topology: &Topology) -> BTreeSet<String> {
    let losses = topology.entities().filter_map(|entity| match entity {
        Entity::Queue(def) => loss(&def, topology.vhost(&def.vhost)?),
        _ => None,
    });
    losses.collect()
}

fn loss(def: &QueueDef, vhost: &Vhost) -> Option<String> {
    // A pattern that cannot be judged is tried as matching, and as not.
    [true, false].into_iter().find_map(|guess| {
        let old = vhost.policies_by(def, |it| matched(it, &def.name).unwrap_or(guess));
        let keys = stricter_keys(def.kind, &old_settings(def, &old), &def.settings);
        let all = [&old, &def.policies].into_iter().flat_map(|it| [&it.policy, &it.operator]);
        let names: BTreeSet<_> = all.flatten().map(|it| format!("'{}'", it.name)).collect();
        let names = Vec::from_iter(names).join(" and ");
        let line = format!("{}: {} (policy {names})", def.resource(), keys.join(", "));
        (!keys.is_empty()).then_some(line)
    })
}

/// Whether the policy's pattern matched the name under format 1, if that can be told.
fn matched(policy: &PolicyDef, name: &[u8]) -> Option<bool> {
    let text = policy.pattern.as_str();
    // `[[:alpha:]]` means the same in both.
    let is_foreign = FOREIGN_SYNTAX.iter().any(|it| text.replace(":]", "").contains(it));
    policy.pattern.matches_as_text(name).filter(|_| !is_foreign)
}

fn old_settings(def: &QueueDef, policies: &Policies) -> QueueSettings {
    let arguments = policies.merge(def.kind, def.arguments.as_table(), &[]);
    let mut settings = QueueSettings::new(def.kind, arguments.as_table());
    if def.kind == QueueKind::Quorum && settings.overflow == Overflow::RejectAndDeadLetter {
        settings.overflow = Overflow::DropHead;
    }
    settings
}

/// The policy keys by which `new` drops what `old` keeps.
fn stricter_keys(kind: QueueKind, old: &QueueSettings, new: &QueueSettings) -> Vec<&'static str> {
    // For each key, how much the settings keep. `None` is everything.
    let kept = |it: &QueueSettings| {
        let drops = kind == QueueKind::Stream || it.overflow == Overflow::DropHead;
        let dead = it.dead_lettering.as_ref();
        [
            ("expires", it.expires_ms),
            ("message-ttl", it.message_ttl_ms),
            ("max-age", it.max_age_ms),
            ("max-length with drop-head", it.max_length.filter(|_| drops)),
            ("max-length-bytes", it.max_length_bytes.filter(|_| drops)),
            ("delivery-limit", it.delivery_limit.map(u64::from)),
            ("no dead-letter-exchange", dead.is_none().then_some(0)),
            ("no at-least-once", dead.is_none_or(|it| !it.at_least_once).then_some(0)),
        ]
    };
    let pairs = kept(old).into_iter().zip(kept(new));
    let stricter =
        pairs.filter(|((_, old), (_, new))| new.unwrap_or(u64::MAX) < old.unwrap_or(u64::MAX));
    stricter.map(|((key, _), _)| key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::Name;
    use crate::message::{TableBuf, Value};
    use crate::topology::{ApplyTo, Pattern};

    fn table(entries: &[(&str, &str)]) -> TableBuf {
        entries.iter().fold(TableBuf::default(), |table, &(key, text)| match text.parse() {
            Ok(number) => table.with(key, Value::I64(number)),
            Err(_) => table.with(key, text),
        })
    }

    /// Each policy is a pattern and a definition, and beats those before it.
    fn loses(
        kind: QueueKind,
        name: &str,
        arguments: &[(&str, &str)],
        policies: &[(&str, &[(&str, &str)])],
    ) -> bool {
        let mut vhost = Vhost::default();
        for (priority, (pattern, definition)) in (0..).zip(policies) {
            let def = PolicyDef {
                vhost: Name::default(),
                name: (*pattern).into(),
                is_operator: false,
                pattern: Pattern::new(pattern).unwrap(),
                apply_to: ApplyTo::Queues,
                priority,
                definition: table(definition),
            };
            vhost.policies.insert((false, def.name.clone()), def.into());
        }
        let def =
            QueueDef { kind, name: name.into(), arguments: table(arguments), ..Default::default() };
        loss(&def.clone().with_policies(vhost.policies_for_queue(&def)), &vhost).is_some()
    }

    #[test]
    fn a_streams_policy_is_a_loss_only_if_it_keeps_less_than_the_argument() {
        let under = |key, value| {
            let arguments = [("x-max-age", "1D"), ("x-max-length-bytes", "100")];
            loses(QueueKind::Stream, "q", &arguments, &[("q", &[(key, value)])])
        };
        assert!(under("max-age", "1s") && !under("max-age", "1Y"));
        assert!(!under("max-length-bytes", "10") && !under("max-length-bytes", "1000"));
    }

    #[test]
    fn a_quorum_queue_loses_if_it_begins_to_drop_its_head_or_its_dead_letters() {
        let policy = [("overflow", "drop-head"), ("max-length", "5")];
        let with =
            |kind, overflow| loses(kind, "q", &[("x-overflow", overflow)], &[("q", &policy)]);
        assert!(with(QueueKind::Quorum, "reject-publish"));
        assert!(!with(QueueKind::Quorum, "reject-publish-dlx"));
        assert!(!with(QueueKind::Classic, "reject-publish"));
        let arguments = [
            ("x-overflow", "reject-publish"),
            ("x-dead-letter-exchange", "dead"),
            ("x-dead-letter-strategy", "at-least-once"),
        ];
        assert!(loses(QueueKind::Quorum, "q", &arguments, &[("q", &policy[..1])]));
        assert!(!loses(QueueKind::Quorum, "q", &arguments[..1], &[("q", &policy[..1])]));
    }

    #[test]
    fn a_queue_loses_if_the_policy_that_spared_it_may_match_no_longer() {
        let spared_by = |pattern, name| {
            let policies: [(_, &[_]); 2] =
                [("", &[("max-length", "5")]), (pattern, &[("max-length", "500")])];
            loses(QueueKind::Classic, name, &[], &policies)
        };
        assert!(spared_by(r"^\w+$", "заказы") && spared_by(r"\<orders\>", "orders"));
        assert!(!spared_by(r"^\w+$", "orders") && !spared_by("^заказы$", "заказы"));
        assert!(!spared_by("^[[:alpha:]]+$", "a-b"));
    }
}
