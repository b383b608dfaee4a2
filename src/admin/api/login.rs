//! Logging in to the console and out of it.

use serde_json::json;

use crate::admin::call::Call;
use crate::admin::failure::Outcome;
use crate::admin::response::{no_content, reply};
use crate::base::limits::SESSION_MS;

pub(super) async fn post(call: Call) -> Outcome {
    let asked_ms = call.query.number("expires_in_ms", SESSION_MS as usize)?;
    let life_ms = asked_ms.map_or(SESSION_MS, |ms| ms as u64);
    let token = call.broker.login_tokens.issue(call.user.clone(), life_ms, &call.headers)?;
    Ok(reply(&json!({"token": token, "expires_in_ms": life_ms})))
}

pub(super) async fn delete(call: Call) -> Outcome {
    call.broker.login_tokens.revoke(&call.headers).map(|()| no_content())
}
