//! One request to the API, as its handler sees it: who calls, and with what path, query and body.

use std::sync::{Arc, MutexGuard};

use axum::body::Bytes;
use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::answer::AnswerWriter;
use super::api_session::ApiSession;
use super::auth::Tag;
use super::broker::Broker;
use super::failure::{Failure, Outcome};
use super::json::{self, Object, ShortText};
use super::listing::{self, Deferred, Record};
use super::memory_budget::Reservation;
use super::query::Query;
use super::response::{JSON_HEADERS, done, no_content, written};
use super::safeguards;
use super::stats::{ManagementDb, Sampling};
use crate::base::ids::Name;
use crate::command::Edit;
use crate::topology::{Entity, Resource, Right, Topology, UserDef, Vhost};

pub(super) struct Call {
    pub broker: Arc<Broker>,
    pub user: Arc<UserDef>,
    /// The endpoint's path, with its `{parameters}` unfilled.
    pub path: &'static str,
    pub query: Query,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// What the request may use beyond its connection's own memory.
    pub memory: Reservation,

    parameters: Vec<PathParameter>,
    /// Whether the user's tags let it into the vhosts in which it has no permissions.
    reaches_every_vhost: bool,
}

struct PathParameter {
    name: String,
    value: Name,
}

impl PathParameter {
    fn new(name: &str, value: &str) -> Result<Self, Failure> {
        // A binding's key grows when it is escaped, so it may be longer than a short string.
        if name != "key" {
            ShortText::try_from(value.to_owned())
                .map_err(|fault| Failure::bad(format_args!("{name}: {fault}")))?;
        }
        Ok(Self { name: name.into(), value: value.into() })
    }
}

impl Call {
    /// Checks the user's tag and its access to the path's vhost. The body is still empty.
    pub(super) async fn authorise(
        broker: Arc<Broker>,
        user: Arc<UserDef>,
        path: &'static str,
        tag: Tag,
        mut head: Parts,
    ) -> Result<Self, Failure> {
        if !tag.is_held_by(&user) {
            let tag = format!("{tag:?}").to_lowercase();
            return Err(Failure::unauthorised(format_args!("Not {tag} user")));
        }
        let parameters =
            RawPathParams::from_request_parts(&mut head, &()).await.map_err(Failure::bad)?;
        let parameters = parameters.iter().map(|(name, value)| PathParameter::new(name, value));
        let call = Self {
            memory: broker.memory_budget.reserve_now(0),
            broker,
            path,
            query: Query::parse(&head.uri)?,
            headers: head.headers,
            body: Bytes::new(),

            parameters: parameters.collect::<Result<_, _>>()?,
            reaches_every_vhost: tag.for_all_vhosts(&head.method).is_held_by(&user),
            user,
        };
        call.check_vhost(&head.method).map(|()| call)
    }

    pub(super) fn db(&self) -> MutexGuard<'_, ManagementDb> {
        self.broker.db()
    }

    /// A `{parameter}` of the path.
    pub(super) fn parameter(&self, name: &str) -> Option<&Name> {
        self.parameters.iter().find(|it| it.name == name).map(|it| &it.value)
    }

    /// A parameter that all the paths of the handler have.
    pub(super) fn part(&self, name: &str) -> &Name {
        self.parameter(name).expect("the path has it")
    }

    /// Whether the path's parameter `name` is `value`, or the path has no such parameter.
    pub(super) fn path_matches(&self, name: &str, value: &Name) -> bool {
        self.parameter(name).is_none_or(|wanted| wanted == value)
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.query.flag(name)
    }

    /// What the query asks of the history.
    pub(super) fn sampling(&self) -> Result<Sampling, Failure> {
        Sampling::parse(&self.query, self.broker.started)
    }

    pub(super) fn may_access(&self, vhost: &Name, topology: &Topology) -> bool {
        self.reaches_every_vhost || topology.permission(&self.user.name, vhost).is_some()
    }

    /// The vhost in the path, or else all that the user may access.
    pub(super) fn vhosts<'a>(&'a self, topology: &'a Topology) -> impl Iterator<Item = &'a Vhost> {
        let is_meant = |name| self.path_matches("vhost", name) && self.may_access(name, topology);
        topology.vhosts().filter(move |it| is_meant(&it.def.name))
    }

    /// Whether a vhost exists is told only to those who could access it.
    fn check_vhost(&self, method: &Method) -> Result<(), Failure> {
        let creates = method == Method::PUT && self.path == "vhosts/{vhost}";
        let Some(vhost) = self.parameter("vhost") else { return Ok(()) };
        let topology = &self.db().topology;
        if !self.may_access(vhost, topology) {
            return Err(Failure::unauthorised("User not authorised to access virtual host"));
        }
        (creates || topology.vhost(vhost).is_some()).then_some(()).ok_or_else(Failure::not_found)
    }

    /// The body as a JSON object. No body is an empty object.
    pub(super) fn object(&self) -> Result<Object, Failure> {
        if self.body.is_empty() {
            Ok(Object::new())
        } else {
            json::parse_tree(&self.body, &self.memory)
        }
    }

    /// The body merged with the path's parameters, which is the form of an entry in a definitions
    /// file.
    pub(super) fn entry<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let mut object = self.object()?;
        object.extend(self.parameters.iter().map(|it| (it.name.clone(), json::text(&it.value))));
        json::typed(object)
    }

    pub(super) fn check_right(&self, right: Right, resource: Resource) -> Result<(), Failure> {
        let outcome = self.db().topology.check_right(&self.user.name, right, resource);
        outcome.map_err(|refusal| Failure::unauthorised(refusal.reason))
    }

    /// The field that tells a console what to offer. `entrance` is the exchange through which the
    /// user would publish to the resource, if there is one that clients may publish to.
    pub(super) fn rights(&self, resource: Resource, entrance: Option<Resource>) -> Value {
        let has = |right, resource| self.check_right(right, resource).is_ok();
        json!({"user_rights": {
            "configure": has(Right::Configure, resource),
            "write": has(Right::Write, resource),
            "read": has(Right::Read, resource),
            "publish": entrance.is_some_and(|it| has(Right::Write, it)),
        }})
    }

    /// Refuses a user whose AMQP client could not open the vhost of the path, whatever its tags.
    pub(super) fn check_may_connect(&self) -> Result<(), Failure> {
        let outcome = self.db().topology.open_vhost(&self.user.name, self.part("vhost")).map(drop);
        outcome.map_err(|refusal| Failure::unauthorised(refusal.reason))
    }

    /// A session of the user's in that vhost.
    pub(super) fn open_session(&self) -> Result<ApiSession, Failure> {
        self.check_may_connect()?;
        Ok(ApiSession::new(self.broker.clone(), self.user.name.clone(), self.part("vhost").clone()))
    }

    /// Answers with JSON of any length.
    pub(super) fn reply(&self, value: &impl Serialize) -> Outcome {
        let mut writer = AnswerWriter::new(&self.memory);
        writer.json(value);
        written(JSON_HEADERS, writer)
    }

    /// Answers with one record, or with 404 for none.
    pub(super) fn one(&self, record: Option<impl Record>) -> Outcome {
        listing::one(self, record)
    }

    /// Answers with the records, filtered, sorted and paged as the query asks.
    pub(super) fn list<R: Record>(&self, records: impl IntoIterator<Item = R>) -> Outcome {
        listing::list(self, records)
    }

    /// The same for records that are trees, of which only one is made at a time.
    pub(super) fn list_of<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        make: impl Fn(&T) -> Value,
    ) -> Outcome {
        self.list(items.into_iter().map(|item| Deferred { item, make: &make }))
    }

    /// Has the catalog make all the edits or none, and logs who asked.
    pub(super) async fn edit(&self, edits: Vec<Edit>) -> Result<(), Failure> {
        safeguards::check_administrator(self, &edits)?;
        self.broker
            .edit_as(Some(&self.user.name), edits)
            .await?
            .map_err(|refusal| refusal.cause)?;
        let parts: Vec<_> = self.parameters.iter().map(|it| &it.value).collect();
        let what = self.path.split('/').next().unwrap_or_default();
        tracing::info!("the user {:?} has changed {what} {parts:?}", self.user.name);
        Ok(())
    }

    pub(super) async fn put(&self, entity: Entity) -> Outcome {
        let is_new = self.db().topology.current(&entity).is_none();
        safeguards::check_existence(self, is_new)?;
        self.edit(vec![Edit::Put(entity)]).await.map(|()| done(is_new))
    }

    /// Answers 404 if there is nothing to delete.
    pub(super) async fn delete(&self, entities: Vec<Entity>) -> Outcome {
        if entities.is_empty() {
            return Err(Failure::not_found());
        }
        self.edit(entities.into_iter().map(Edit::Delete).collect()).await.map(|()| no_content())
    }
}
