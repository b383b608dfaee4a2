//! Permissions and topic permissions.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{ShortText, text};
use crate::topology::{Entity, Pattern, PermissionDef, TopicPermissionDef};

#[derive(Deserialize)]
pub(super) struct PermissionEntry {
    vhost: ShortText,
    user: ShortText,
    configure: String,
    write: String,
    read: String,
}

impl PermissionEntry {
    pub(super) fn entity(self) -> Result<Entity, Failure> {
        let pattern = |text| Pattern::granting(text, &[]).map_err(Failure::bad);
        let (configure, write, read) =
            (pattern(&self.configure)?, pattern(&self.write)?, pattern(&self.read)?);
        let (vhost, user) = (self.vhost.0, self.user.0);
        Ok(Entity::Permission(PermissionDef { vhost, user, configure, write, read }.into()))
    }
}

#[derive(Deserialize)]
pub(super) struct TopicEntry {
    vhost: ShortText,
    user: ShortText,
    exchange: ShortText,
    write: String,
    read: String,
}

impl TopicEntry {
    pub(super) fn entity(self) -> Result<Entity, Failure> {
        let (vhost, user, exchange) = (self.vhost.0, self.user.0, self.exchange.0);
        let variables = [("{username}", &*user.to_string()), ("{vhost}", &*vhost.to_string())];
        let pattern = |text| Pattern::granting(text, &variables).map_err(Failure::bad);
        let (write, read) = (pattern(&self.write)?, pattern(&self.read)?);
        Ok(Entity::TopicPermission(
            TopicPermissionDef { vhost, user, exchange, write, read }.into(),
        ))
    }
}

pub(super) fn record(def: &PermissionDef) -> Value {
    json!({
        "vhost": text(&def.vhost),
        "user": text(&def.user),
        "configure": def.configure.as_str(),
        "write": def.write.as_str(),
        "read": def.read.as_str(),
    })
}

pub(super) fn topic_record(def: &TopicPermissionDef) -> Value {
    json!({
        "vhost": text(&def.vhost),
        "user": text(&def.user),
        "exchange": text(&def.exchange),
        "write": def.write.as_str(),
        "read": def.read.as_str(),
    })
}

fn any_record(rule: &Entity) -> Value {
    match rule {
        Entity::Permission(def) => record(def),
        Entity::TopicPermission(def) => topic_record(def),
        other => unreachable!("{other:?} is no permission"),
    }
}

/// The permissions or the topic permissions that the path names.
fn named(call: &Call) -> Result<Vec<Entity>, Failure> {
    let (topology, of_topics) = (&call.db().topology, call.path.contains("topic-"));
    if call.parameter("user").is_some_and(|user| topology.user(user).is_none()) {
        return Err(Failure::not_found());
    }
    let is_meant = |rule: &Entity| match rule {
        Entity::Permission(it) => !of_topics && call.path_matches("user", &it.user),
        Entity::TopicPermission(it) => {
            of_topics
                && call.path_matches("user", &it.user)
                && call.path_matches("exchange", &it.exchange)
        }
        _ => false,
    };
    Ok(call
        .vhosts(topology)
        .flat_map(|it| it.permissions_and_policies())
        .filter(is_meant)
        .collect())
}

pub(super) async fn list(call: Call) -> Outcome {
    call.list_of(named(&call)?, any_record)
}

pub(super) async fn get(call: Call) -> Outcome {
    call.one(named(&call)?.last().map(any_record))
}

pub(super) async fn get_topics(call: Call) -> Outcome {
    let rules = named(&call)?;
    if rules.is_empty() { Err(Failure::not_found()) } else { call.list_of(rules, any_record) }
}

pub(super) async fn put(call: Call) -> Outcome {
    call.put(call.entry::<PermissionEntry>()?.entity()?).await
}

pub(super) async fn put_topic(call: Call) -> Outcome {
    call.put(call.entry::<TopicEntry>()?.entity()?).await
}

pub(super) async fn delete(call: Call) -> Outcome {
    call.delete(named(&call)?).await
}
