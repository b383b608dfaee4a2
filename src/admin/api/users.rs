//! Users.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::limits::{self, Limited};
use super::permissions::PermissionEntry;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, Object, ShortText, Tags, text, typed, unless_empty};
use crate::admin::response::{done, no_content};
use crate::admin::safeguards;
use crate::command::Edit;
use crate::runtime::host;
use crate::topology::{Entity, HashAlgorithm, Password, Topology, UserDef};

/// A field that is left out keeps its value.
#[derive(Deserialize)]
pub(super) struct UserEntry {
    name: ShortText,
    /// Not a `String`, as serde's error for another type would quote the password.
    password: Option<Value>,
    password_hash: Option<String>,
    #[serde(default, deserialize_with = "unless_empty")]
    hashing_algorithm: Option<HashAlgorithm>,
    tags: Option<Tags>,
    #[serde(default)]
    limits: FieldTable,
}

impl UserEntry {
    /// For a file from before RabbitMQ 3.6, whose hashes are MD5 without saying so.
    pub(super) fn assume_md5(&mut self) {
        if self.password.is_none() {
            self.hashing_algorithm.get_or_insert(HashAlgorithm::Md5);
        }
    }

    pub(super) fn definition(self, topology: &Topology) -> Result<UserDef, Failure> {
        let (ShortText(name), algorithm) = (self.name, self.hashing_algorithm.unwrap_or_default());
        if name.is_empty() {
            return Err(Failure::bad("a user needs a name"));
        }
        let mut def = topology
            .user(&name)
            .map_or(UserDef { name, ..UserDef::default() }, |it| (**it).clone());
        def.password = match (self.password, self.password_hash.as_deref()) {
            (None, None) => def.password,
            (Some(Value::String(password)), None | Some("")) if !password.is_empty() => {
                Password::new(
                    algorithm,
                    password.as_bytes(),
                    host::random().map_err(Failure::unavailable)?,
                )
            }
            (Some(password), _) if password != "" => {
                return Err(Failure::bad("give either password or password_hash, as a string"));
            }
            (_, hash) => {
                let hash = BASE64_STANDARD.decode(hash.unwrap_or_default().trim()).ok();
                // rabbitmqadmin sends a SHA-512 hash without saying so.
                let unnamed = self.hashing_algorithm.is_none().then_some(HashAlgorithm::Sha512);
                let mut algorithms = [algorithm].into_iter().chain(unnamed);
                algorithms.find_map(|it| Password::hashed(it, hash.clone()?)).ok_or_else(|| {
                    Failure::bad(format_args!(
                        "password_hash: this is not the base64 of a salt and a {algorithm:?} hash"
                    ))
                })?
            }
        };
        def.tags = self.tags.map_or(def.tags, Into::into);
        limits::set_all(&mut def, &self.limits)?;
        Ok(def)
    }
}

pub(super) fn record(def: &UserDef) -> Value {
    json!({
        "name": text(&def.name),
        "password_hash": BASE64_STANDARD.encode(def.password.salted_hash()),
        "hashing_algorithm": def.password.algorithm,
        "tags": def.tags,
        "limits": def.clone().limits_json(),
    })
}

pub(super) async fn whoami(call: Call) -> Outcome {
    call.one(Some(
        json!({"name": text(&call.user.name), "tags": call.user.tags, "is_internal_user": true}),
    ))
}

pub(super) async fn list(call: Call) -> Outcome {
    call.list_of(call.db().topology.users(), |it| record(it))
}

pub(super) async fn without_permissions(call: Call) -> Outcome {
    let topology = &call.db().topology;
    let permitted: hashbrown::HashSet<_> =
        topology.vhosts().flat_map(|it| it.permissions.keys()).collect();
    call.list_of(topology.users().filter(|it| !permitted.contains(&it.name)), |it| record(it))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.one(call.db().topology.user(call.part("name")).map(|it| record(it)))
}

pub(super) async fn put(call: Call) -> Outcome {
    #[derive(Deserialize)]
    struct Grants {
        /// By vhost.
        #[serde(default)]
        permissions: BTreeMap<String, Object>,
    }
    let def = call.entry::<UserEntry>()?.definition(&call.db().topology)?;
    let is_new = call.db().topology.user(&def.name).is_none();
    safeguards::check_existence(&call, is_new)?;
    let mut edits = vec![Edit::Put(Entity::User(def.into()))];
    for (vhost, mut rights) in call.entry::<Grants>()?.permissions {
        rights.extend([("vhost".into(), vhost.into()), ("user".into(), text(call.part("name")))]);
        edits.push(Edit::Put(typed::<PermissionEntry>(rights)?.entity()?));
    }
    call.edit(edits).await.map(|()| done(is_new))
}

/// Makes the `password_hash` for a definitions file.
pub(super) async fn hash_password(call: Call) -> Outcome {
    let salt = host::random().map_err(Failure::unavailable)?;
    let password = Password::new(HashAlgorithm::default(), call.part("password"), salt);
    call.one(Some(json!({"ok": BASE64_STANDARD.encode(password.salted_hash())})))
}

pub(super) async fn delete(call: Call) -> Outcome {
    let def = call.db().topology.user(call.part("name")).cloned();
    call.delete(def.map(Entity::User).into_iter().collect()).await
}

pub(super) async fn delete_many(call: Call) -> Outcome {
    #[derive(Deserialize)]
    struct UserList {
        users: Vec<ShortText>,
    }
    let users = call
        .entry::<UserList>()?
        .users
        .into_iter()
        .map(|ShortText(name)| UserDef { name, ..UserDef::default() });
    call.edit(users.map(|it| Edit::Delete(Entity::User(it.into()))).collect()).await?;
    Ok(no_content())
}
