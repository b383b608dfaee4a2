//! Users, permissions and vhosts.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::Path;
use super::arguments::{Named, Scope, name};
use super::client::Client;
use crate::cli::input;

#[derive(Args)]
pub struct NameArgument {
    #[arg(value_parser = name)]
    name: String,
}

impl NameArgument {
    fn path(&self, kind: &str) -> Path {
        Path::new(kind).name(&self.name)
    }
}

#[derive(Args)]
pub struct Account {
    #[command(flatten)]
    target: NameArgument,
    /// Give it none, so that only a certificate logs it in
    #[arg(long)]
    no_password: bool,
}

impl Account {
    fn put(&self, client: &Client, tags: Value) -> Result<()> {
        let body = match self.no_password {
            true => json!({"tags": tags, "password_hash": ""}),
            false => json!({"tags": tags, "password": input::new_password(&self.target.name)?}),
        };
        client.api.put(self.target.path("users"), body)
    }
}

#[derive(Subcommand)]
pub enum Users {
    /// List users with their tags
    List,
    /// Make one. Its password is LEVERET_NEW_PASSWORD, a line of stdin, or asked for
    Add {
        #[command(flatten)]
        account: Account,
        /// Such as administrator, monitoring, policymaker or management
        #[arg(long, value_delimiter = ',')]
        tags: Vec<String>,
    },
    /// Change its password, which is read in the same way
    SetPassword(Account),
    /// Replace its tags
    SetTags {
        #[command(flatten)]
        target: NameArgument,
        #[arg(value_delimiter = ',')]
        tags: Vec<String>,
    },
    /// Delete it, and close its connections
    Delete(NameArgument),
    /// List the users that have limits
    Limits,
    /// Limit its connections, or its channels on all of them
    SetLimit {
        #[command(flatten)]
        limit: UserLimit,
        value: u32,
    },
    /// Lift one of its limits
    ClearLimit(UserLimit),
}

#[derive(Args)]
pub struct UserLimit {
    #[command(flatten)]
    target: NameArgument,
    #[arg(value_parser = ["max-connections", "max-channels"])]
    limit: String,
}

impl UserLimit {
    fn path(&self) -> Path {
        self.target.path("user-limits").name(&self.limit)
    }
}

impl Users {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        let api = &client.api;
        match self {
            Self::List => client.list(Path::new("users"), &[("NAME", "name"), ("TAGS", "tags")]),
            Self::Add { account, tags } => {
                // The API would replace it without a word.
                let is_new = api.find(account.target.path("users"))?.is_none();
                ensure!(is_new, "{:?} exists; see set-password and set-tags", account.target.name);
                account.put(client, tags.into())
            }
            Self::SetPassword(account) => {
                account.put(client, api.get::<Value>(account.target.path("users"))?["tags"].take())
            }
            Self::SetTags { target, tags } => {
                let user: Value = api.get(target.path("users"))?;
                let (hash, algorithm) = (&user["password_hash"], &user["hashing_algorithm"]);
                let body =
                    json!({"tags": tags, "password_hash": hash, "hashing_algorithm": algorithm});
                api.put(target.path("users"), body)
            }
            Self::Delete(target) => api.delete(target.path("users")),
            Self::Limits => {
                client.list(Path::new("user-limits"), &[("USER", "user"), ("LIMITS", "value")])
            }
            Self::SetLimit { limit, value } => api.put(limit.path(), json!({"value": value})),
            Self::ClearLimit(limit) => api.delete(limit.path()),
        }
    }
}

#[derive(Subcommand)]
pub enum Permissions {
    /// List permissions
    List(Scope),
    /// Say what the user NAME may do. Each pattern is a regular expression: .* is all, and ^$ nothing
    Set {
        #[command(flatten)]
        grantee: Named,
        /// What it may declare and delete
        configure: String,
        /// What it may publish to
        write: String,
        /// What it may consume from
        read: String,
    },
    /// Shut the user NAME out of a vhost
    Delete(Named),
}

impl Permissions {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List(scope) => client.list(
                scope.below_vhost("permissions"),
                &[
                    ("VHOST", "vhost"),
                    ("USER", "user"),
                    ("CONFIGURE", "configure"),
                    ("WRITE", "write"),
                    ("READ", "read"),
                ],
            ),
            Self::Set { grantee, configure, write, read } => {
                let body = json!({"configure": configure, "write": write, "read": read});
                client.api.put(grantee.path("permissions"), body)
            }
            Self::Delete(grantee) => client.api.delete(grantee.path("permissions")),
        }
    }
}

#[derive(Subcommand)]
pub enum TopicPermissions {
    /// List topic permissions
    List(Scope),
    /// Say which keys the user NAME may use with a topic exchange. Without this, it may use all
    Set {
        #[command(flatten)]
        grantee: Named,
        exchange: String,
        /// A regular expression for the keys that it may publish with
        write: String,
        /// The same for those that it may bind with
        read: String,
    },
    /// Let the user NAME use all keys again
    Delete {
        #[command(flatten)]
        grantee: Named,
        /// Only with this exchange [default: all]
        #[arg(value_parser = name)]
        exchange: Option<String>,
    },
}

impl TopicPermissions {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        const KIND: &str = "topic-permissions";
        match self {
            Self::List(scope) => client.list(
                scope.below_vhost(KIND),
                &[
                    ("VHOST", "vhost"),
                    ("USER", "user"),
                    ("EXCHANGE", "exchange"),
                    ("WRITE", "write"),
                    ("READ", "read"),
                ],
            ),
            Self::Set { grantee, exchange, write, read } => client.api.put(
                grantee.path(KIND),
                json!({"exchange": exchange, "write": write, "read": read}),
            ),
            Self::Delete { grantee, exchange } => {
                client.api.delete(grantee.path(KIND).within(exchange.as_deref()))
            }
        }
    }
}

#[derive(Subcommand)]
pub enum Vhosts {
    /// List vhosts
    List,
    /// Make one, or change what is given of it
    Add {
        #[command(flatten)]
        target: NameArgument,
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
        /// The type of the queues that are declared without one
        #[arg(long, value_name = "TYPE", value_parser = ["classic", "quorum", "stream"])]
        default_queue_type: Option<String>,
    },
    /// Delete it with all its queues and messages
    Delete(NameArgument),
    /// List the vhosts that have limits
    Limits,
    /// Limit its connections, its queues, or the bytes that its queues hold
    SetLimit {
        #[command(flatten)]
        limit: VhostLimit,
        /// A number, or for max-stored-bytes also a size such as 500MB or 2GiB
        value: String,
    },
    /// Lift one of its limits
    ClearLimit(VhostLimit),
}

const MAX_STORED_BYTES: &str = "max-stored-bytes";

#[derive(Args)]
pub struct VhostLimit {
    #[command(flatten)]
    target: NameArgument,
    #[arg(value_parser = ["max-connections", "max-queues", MAX_STORED_BYTES])]
    limit: String,
}

impl VhostLimit {
    fn path(&self) -> Path {
        self.target.path("vhost-limits").name(&self.limit)
    }

    fn parse(&self, text: &str) -> Result<i64> {
        let (value, wanted) = match &*self.limit {
            MAX_STORED_BYTES => {
                (text.parse::<ByteSize>().ok().map(|it| it.0), "a size, as in 500MB")
            }
            _ => (text.parse().ok(), "a whole number"),
        };
        let value = value.and_then(|it| it.try_into().ok());
        value.with_context(|| format!("{} is {wanted}, and not {text:?}", self.limit))
    }
}

impl Vhosts {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List => client.list(
                Path::new("vhosts"),
                &[
                    ("NAME", "name"),
                    ("MESSAGES", "messages"),
                    ("QUEUE TYPE", "default_queue_type"),
                    ("DESCRIPTION", "description"),
                    ("STORED BYTES", "stored_bytes"),
                    ("QUOTA", "max_stored_bytes"),
                ],
            ),
            Self::Add { target, description, default_queue_type } => {
                let old = client.api.find(target.path("vhosts"))?.unwrap_or_default();
                let fields = [
                    ("description", description),
                    ("default_queue_type", default_queue_type),
                    ("tags", None),
                ];
                let fields =
                    fields.map(|(key, new)| (key, new.map_or(old[key].clone(), Value::from)));
                let body = fields.into_iter().filter(|(_, value)| !value.is_null()).collect();
                client.api.put(target.path("vhosts"), body)
            }
            Self::Delete(target) => client.api.delete(target.path("vhosts")),
            Self::Limits => {
                client.list(Path::new("vhost-limits"), &[("VHOST", "vhost"), ("LIMITS", "value")])
            }
            Self::SetLimit { limit, value } => {
                client.api.put(limit.path(), json!({"value": limit.parse(&value)?}))
            }
            Self::ClearLimit(limit) => client.api.delete(limit.path()),
        }
    }
}
