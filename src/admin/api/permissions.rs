//! Permissions and topic permissions.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin::call::{Call, Outcome};
use crate::admin::failure::Failure;
use crate::admin::json::{Short, text};
use crate::topology::{Entity, Pattern, PermissionDef, TopicPermissionDef};

#[derive(Deserialize)]
pub(super) struct PermissionEntry {
    vhost: Short,
    user: Short,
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
    vhost: Short,
    user: Short,
    exchange: Short,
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

/// Those that the path names, of the kind that it names, each with its record.
fn named(call: &Call) -> Result<(Vec<Entity>, Vec<Value>), Failure> {
    let (topology, of_topics) = (&call.view().topology, call.path.contains("topic-"));
    if call.parameter("user").is_some_and(|user| topology.user(user).is_none()) {
        return Err(Failure::not_found());
    }
    let found =
        call.vhosts(topology).flat_map(|it| it.permissions_and_policies()).filter_map(|rule| {
            let record = match &rule {
                Entity::Permission(it) if !of_topics && call.covers("user", &it.user) => record(it),
                Entity::TopicPermission(it)
                    if of_topics
                        && call.covers("user", &it.user)
                        && call.covers("exchange", &it.exchange) =>
                {
                    topic_record(it)
                }
                _ => return None,
            };
            Some((rule, record))
        });
    Ok(found.unzip())
}

pub(super) async fn list(call: Call) -> Outcome {
    call.list(named(&call)?.1)
}

pub(super) async fn get(call: Call) -> Outcome {
    call.one(named(&call)?.1.pop())
}

pub(super) async fn get_topics(call: Call) -> Outcome {
    let (_, records) = named(&call)?;
    if records.is_empty() { Err(Failure::not_found()) } else { call.list(records) }
}

pub(super) async fn put(call: Call) -> Outcome {
    call.put(call.entry::<PermissionEntry>()?.entity()?).await
}

pub(super) async fn put_topic(call: Call) -> Outcome {
    call.put(call.entry::<TopicEntry>()?.entity()?).await
}

pub(super) async fn delete(call: Call) -> Outcome {
    call.delete(named(&call)?.0).await
}
