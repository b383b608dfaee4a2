//! Conditions that a request may put on its own change. They are checked under the lock for edits,
//! so two operators cannot pass one together. A request that names none is as in RabbitMQ.

use axum::http::StatusCode;
use hashbrown::HashMap;

use super::call::Call;
use super::failure::Failure;
use super::headers::header;
use crate::command::Edit;
use crate::topology::{Entity, UserDef};

/// HTTP's `If-Match: *` asks that what is put exists, and `If-None-Match: *` that it does not.
pub(super) fn check_existence(call: &Call, is_new: bool) -> Result<(), Failure> {
    let (condition, reason) = match is_new {
        true => ("if-match", "it has been deleted meanwhile"),
        false => ("if-none-match", "that name is taken"),
    };
    match header(&call.headers, condition) {
        Some("*") => Err(Failure::new(StatusCode::PRECONDITION_FAILED, reason)),
        _ => Ok(()),
    }
}

fn can_administer(user: &UserDef) -> bool {
    user.has_tag(UserDef::ADMINISTRATOR) && !user.password.salted_hash().is_empty()
}

/// With `?keep-administrator=true`, refuses edits that leave no administrator who has a password.
pub(super) fn check_administrator(call: &Call, edits: &[Edit]) -> Result<(), Failure> {
    if !call.flag("keep-administrator") {
        return Ok(());
    }
    let db = call.db();
    let mut users: HashMap<_, _> =
        db.topology.users().map(|it| (&it.name, can_administer(it))).collect();
    users.extend(edits.iter().filter_map(|edit| match edit {
        Edit::Put(Entity::User(def)) => Some((&def.name, can_administer(def))),
        Edit::Delete(Entity::User(def)) => Some((&def.name, false)),
        _ => None,
    }));
    let reason = "no administrator would be left; make another user one first";
    let is_kept = users.values().any(|&it| it);
    is_kept.then_some(()).ok_or_else(|| Failure::new(StatusCode::CONFLICT, reason))
}
