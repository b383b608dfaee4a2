//! The limits of vhosts and users.

use serde::Deserialize;
use serde_json::{Value, json};

use super::vhosts;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, lenient, text};
use crate::topology::{Entity, UserDef, VhostDef};

const QUOTA: &str = "max-stored-bytes";

/// A vhost or a user.
pub(super) trait Limited: Sized {
    /// Each limit's name in the API, and its field.
    fn limits(&mut self) -> Vec<(&'static str, &mut Option<u64>)>;

    /// A negative count is no limit, but reads back as it was written: it is kept as a number that
    /// nothing reaches.
    fn set_limit(&mut self, name: &[u8], value: Option<i64>) -> Result<(), Failure> {
        let mut limits = self.limits();
        let Some((_, field)) = limits.iter_mut().find(|it| it.0.as_bytes() == name) else {
            let mut names = Vec::from_iter(limits.iter().map(|it| it.0));
            let last = names.pop().expect("there are several");
            return Err(Failure::bad(format_args!(
                "the limits are {} and {last}",
                names.join(", ")
            )));
        };
        **field = value.filter(|&it| it >= 0 || name != QUOTA.as_bytes()).map(i64::cast_unsigned);
        Ok(())
    }

    fn limits_json(mut self) -> Value {
        let limits = self.limits().into_iter();
        limits.filter_map(|(name, value)| Some((name, value.as_ref()?.cast_signed()))).collect()
    }
}

impl Limited for VhostDef {
    fn limits(&mut self) -> Vec<(&'static str, &mut Option<u64>)> {
        vec![
            ("max-connections", &mut self.max_connections),
            ("max-queues", &mut self.max_queues),
            (QUOTA, &mut self.max_stored_bytes),
        ]
    }
}

impl Limited for UserDef {
    fn limits(&mut self) -> Vec<(&'static str, &mut Option<u64>)> {
        vec![
            ("max-connections", &mut self.max_connections),
            ("max-channels", &mut self.max_channels),
        ]
    }
}

pub(super) fn set_all(def: &mut impl Limited, given: &FieldTable) -> Result<(), Failure> {
    given.0.as_table().iter().try_for_each(|(name, value)| {
        let number = value
            .as_integer()
            .ok_or_else(|| Failure::bad(format_args!("the limit {value} is not an integer")))?;
        def.set_limit(name, Some(number))
    })
}

fn record(kind: &str, name: &[u8], def: &(impl Limited + Clone)) -> Option<Value> {
    let limits = def.clone().limits_json();
    (limits != json!({})).then(|| json!({kind: text(name), "value": limits}))
}

/// `None` if the vhost has no limit.
pub(super) fn of_vhost(def: &VhostDef) -> Option<Value> {
    record("vhost", &def.name, def)
}

pub(super) async fn of_vhosts(call: Call) -> Outcome {
    call.list(call.vhosts(&call.db().topology).filter_map(|it| of_vhost(&it.def)))
}

pub(super) async fn of_users(call: Call) -> Outcome {
    let db = call.db();
    let users = db.topology.users().filter(|it| call.path_matches("user", &it.name));
    call.list(users.filter_map(|it| record("user", &it.name, &**it)))
}

async fn set(call: &Call, value: Option<i64>) -> Outcome {
    let entity = if let Some(vhost) = call.parameter("vhost") {
        let mut def = (*vhosts::find(&call.db().topology, vhost)?).clone();
        def.set_limit(call.part("name"), value).map(|()| Entity::Vhost(def.into()))
    } else {
        let def = call.db().topology.user(call.part("user")).map(|it| (**it).clone());
        let mut def = def.ok_or_else(Failure::not_found)?;
        def.set_limit(call.part("name"), value).map(|()| Entity::User(def.into()))
    };
    call.put(entity?).await
}

pub(super) async fn put(call: Call) -> Outcome {
    #[derive(Deserialize)]
    struct Limit {
        #[serde(deserialize_with = "lenient")]
        value: i64,
    }
    set(&call, Some(call.entry::<Limit>()?.value)).await
}

pub(super) async fn delete(call: Call) -> Outcome {
    set(&call, None).await
}
