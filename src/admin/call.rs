//! One request that has passed its endpoint's checks.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequestParts, Query, RawPathParams, Request};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::Remote;
use super::api_session::ApiSession;
use super::broker::Broker;
use super::failure::Failure;
use super::guard::{self, Need};
use super::json::{self, Object, Short};
use super::view::View;
use crate::base::ids::Name;
use crate::base::limits::{HTTP_BODY_MAX_BYTES, HTTP_GET_MAX_BYTES, HTTP_REQUEST_MS};
use crate::command::Edit;
use crate::topology::{Entity, Resource, Right, Topology, UserDef, Vhost};

pub(super) type Outcome = Result<Response, Failure>;

pub(super) struct Endpoint {
    pub method: &'static str,
    /// Below `/api/`. A `{vhost}` in it must be one that the user may enter.
    pub path: &'static str,
    pub need: Need,
    pub handler: fn(Call) -> Pin<Box<dyn Future<Output = Outcome> + Send>>,
}

pub(super) struct Call {
    pub broker: Arc<Broker>,
    pub user: Arc<UserDef>,
    /// The endpoint's.
    pub path: &'static str,
    pub query: BTreeMap<String, String>,
    pub headers: HeaderMap,
    pub body: Bytes,
    parameters: Vec<(String, Name)>,
    reaches_every_vhost: bool,
}

impl Endpoint {
    /// No byte of the body is read before the caller has passed every check.
    pub(super) async fn serve(&self, broker: Arc<Broker>, request: Request) -> Outcome {
        let (mut head, body) = request.into_parts();
        guard::check_origin(&head.headers)?;
        broker.watch().await?;
        let remote = *head.extensions.get::<Remote>().expect("the server adds it");
        let user = guard::log_in(&broker, remote, &head.headers).await?;
        if !self.need.is_met_by(&user) {
            let tag = format!("{:?}", self.need).to_lowercase();
            return Err(Failure::unauthorised(format_args!("Not {tag} user")));
        }
        let parameters =
            RawPathParams::from_request_parts(&mut head, &()).await.map_err(Failure::bad)?;
        let parameters =
            parameters.iter().map(|(name, value)| match Short::try_from(value.to_owned()) {
                Ok(Short(value)) => Ok((name.into(), value)),
                // A binding's key grows when it is escaped.
                Err(_) if name == "key" => Ok((name.into(), value.into())),
                Err(fault) => Err(Failure::bad(format_args!("{name}: {fault}"))),
            });
        let only_reads = matches!(head.method, Method::GET | Method::HEAD);
        let mut call = Call {
            broker: broker.clone(),
            path: self.path,
            query: Query::try_from_uri(&head.uri).map_err(Failure::bad)?.0,
            headers: head.headers,
            body: Bytes::new(),
            parameters: parameters.collect::<Result<_, _>>()?,
            reaches_every_vhost: self.need.reaches_every_vhost(&user, only_reads),
            user,
        };
        call.check_vhost((self.method, self.path) == ("PUT", "vhosts/{vhost}"))?;

        let (limit_bytes, patience) =
            (self.body_max_bytes(&broker), Duration::from_millis(HTTP_REQUEST_MS));
        let too_large = || {
            let reason = format!("the body is cut short, or has more than {limit_bytes} bytes");
            Failure::new(StatusCode::PAYLOAD_TOO_LARGE, reason)
        };
        if body.size_hint().lower() > limit_bytes as u64 {
            return Err(too_large());
        }
        let body_bytes = body.size_hint().exact().map_or(limit_bytes, |bytes| bytes as usize);
        let claim = match self.working_bytes(body_bytes) {
            Some(bytes) => {
                Some(timeout(patience, broker.room.claim(bytes)).await.map_err(|_| {
                    Failure::unavailable("other large requests take all the memory that they may")
                })?)
            }
            None => None,
        };
        call.body = timeout(patience, axum::body::to_bytes(body, limit_bytes))
            .await
            .map_err(|_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body took too long"))?
            .map_err(|_| too_large())?;
        let answer = async {
            let edits = !only_reads && self.need != Need::Management;
            let _editing = if edits { Some(broker.editing.lock().await) } else { None };
            (self.handler)(call).await
        };
        let late = "the broker did not answer in time; the request may still take effect";
        let response =
            timeout(patience, answer).await.map_err(|_| Failure::unavailable(late))??;
        match claim {
            Some(claim) => claim.keep_for(response).await,
            None => Ok(response),
        }
    }

    /// What a large request takes while it is carried out, with the copies that it goes through.
    fn working_bytes(&self, body_bytes: usize) -> Option<usize> {
        let shows_messages = self.path.ends_with("/get") || self.path.ends_with("/browse");
        match shows_messages {
            true => Some(2 * HTTP_GET_MAX_BYTES),
            false => (body_bytes > HTTP_BODY_MAX_BYTES).then_some(4 * body_bytes),
        }
    }

    fn body_max_bytes(&self, broker: &Broker) -> usize {
        match self.path {
            path if path.starts_with("definitions") => broker.handle.settings.import_max_bytes(),
            // Base64 takes a third more.
            path if path.ends_with("/publish") => {
                broker.handle.settings.message_max_bytes / 3 * 4 + HTTP_BODY_MAX_BYTES
            }
            _ => HTTP_BODY_MAX_BYTES,
        }
    }
}

impl Call {
    pub(super) fn view(&self) -> MutexGuard<'_, View> {
        self.broker.view()
    }

    /// A part of the path.
    pub(super) fn parameter(&self, name: &str) -> Option<&Name> {
        self.parameters.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    /// The same, for one that every path of the handler has.
    pub(super) fn part(&self, name: &str) -> &Name {
        self.parameter(name).expect("the path has it")
    }

    /// Whether the path asks for `value` there, or has no such part.
    pub(super) fn covers(&self, name: &str, value: &Name) -> bool {
        self.parameter(name).is_none_or(|wanted| wanted == value)
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.query.get(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(super) fn may_enter(&self, vhost: &Name, topology: &Topology) -> bool {
        self.reaches_every_vhost || topology.permission(&self.user.name, vhost).is_some()
    }

    /// The one in the path, or else all that the user may enter.
    pub(super) fn vhosts<'a>(&'a self, topology: &'a Topology) -> impl Iterator<Item = &'a Vhost> {
        let is_meant = |name| self.covers("vhost", name) && self.may_enter(name, topology);
        topology.vhosts().filter(move |it| is_meant(&it.def.name))
    }

    /// Whether a vhost exists is told only to those who could enter it.
    fn check_vhost(&self, creates: bool) -> Result<(), Failure> {
        let Some(vhost) = self.parameter("vhost") else { return Ok(()) };
        let topology = &self.view().topology;
        if !self.may_enter(vhost, topology) {
            return Err(Failure::unauthorised("User not authorised to access virtual host"));
        }
        (creates || topology.vhost(vhost).is_some()).then_some(()).ok_or_else(Failure::not_found)
    }

    /// The body, which may be left out.
    pub(super) fn object(&self) -> Result<Object, Failure> {
        if self.body.is_empty() { Ok(Object::new()) } else { json::parse(&self.body) }
    }

    /// The body with the parts of the path, which makes it an entry as in a definitions file.
    pub(super) fn entry<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let mut object = self.object()?;
        object
            .extend(self.parameters.iter().map(|(name, value)| (name.clone(), json::text(value))));
        json::typed(object)
    }

    pub(super) fn check_right(&self, right: Right, resource: Resource) -> Result<(), Failure> {
        let outcome = self.view().topology.check_right(&self.user.name, right, resource);
        outcome.map_err(|refusal| Failure::unauthorised(refusal.reason))
    }

    /// Refuses a user whose AMQP client could not open the vhost of the path, whatever its tags.
    pub(super) fn check_may_connect(&self) -> Result<(), Failure> {
        let outcome =
            self.view().topology.open_vhost(&self.user.name, self.part("vhost")).map(drop);
        outcome.map_err(|refusal| Failure::unauthorised(refusal.reason))
    }

    /// A session of the user's in that vhost.
    pub(super) fn open_session(&self) -> Result<ApiSession<'_>, Failure> {
        self.check_may_connect()?;
        Ok(ApiSession::new(&self.broker.handle, self.user.name.clone(), self.part("vhost").clone()))
    }

    pub(super) async fn edit(&self, edits: Vec<Edit>) -> Result<(), Failure> {
        self.broker.edit(edits).await?.map_err(|refusal| refusal.cause)?;
        let parts: Vec<_> = self.parameters.iter().map(|(_, value)| value).collect();
        let what = self.path.split('/').next().unwrap_or_default();
        tracing::info!("the user {:?} has changed {what} {parts:?}", self.user.name);
        Ok(())
    }

    pub(super) async fn put(&self, entity: Entity) -> Outcome {
        let is_new = self.view().topology.current(&entity).is_none();
        self.edit(vec![Edit::Put(entity)]).await.map(|()| done(is_new))
    }

    /// It is an error if there is nothing to delete.
    pub(super) async fn delete(&self, entities: Vec<Entity>) -> Outcome {
        if entities.is_empty() {
            return Err(Failure::not_found());
        }
        self.edit(entities.into_iter().map(Edit::Delete).collect()).await.map(|()| done(false))
    }
}

pub(super) fn done(has_created: bool) -> Response {
    if has_created { StatusCode::CREATED } else { StatusCode::NO_CONTENT }.into_response()
}
