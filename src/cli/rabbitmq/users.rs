//! Users, their permissions and their limits.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::exit::Code;
use super::node::Node;
use super::output::{Output, text};
use super::parameters::object;
use crate::cli::input;
use crate::cli::manage::api::{Path, if_found};
use crate::cli::manage::arguments::name;
use crate::runtime::host;
use crate::topology::{HashAlgorithm, Password};

const LIMITS: [&str; 2] = ["max-connections", "max-channels"];

#[derive(Args)]
pub(super) struct User {
    #[arg(value_parser = name)]
    username: String,
}

#[derive(Args)]
pub(super) struct Login {
    #[command(flatten)]
    user: User,
    /// [default: a line of stdin, or asked for]
    password: Option<String>,
}

#[derive(Args)]
pub(super) struct Grant {
    #[command(flatten)]
    user: User,
    configure: String,
    write: String,
    read: String,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum Command {
    /// Make a user, with no tags and no permissions
    AddUser {
        #[command(flatten)]
        login: Login,
        /// The password is the output of hash_password
        #[arg(long = "pre-hashed-password")]
        is_hashed: bool,
    },
    /// Exit with 0 if this is the user's password
    AuthenticateUser(Login),
    /// Give a user another password
    ChangePassword(Login),
    /// Leave a user without a password
    ClearPassword(User),
    /// Delete a user, and close its connections
    DeleteUser(User),
    /// Print a password's salted hash, as definitions have it
    HashPassword { password: Option<String> },
    /// List users with their tags
    ListUsers,
    /// Replace a user's tags
    SetUserTags {
        #[command(flatten)]
        user: User,
        tags: Vec<String>,
    },
    /// Say what a user may do in a vhost
    SetPermissions(Grant),
    /// Say the same for every vhost that there is
    SetPermissionsGlobally(Grant),
    /// Shut a user out of a vhost
    ClearPermissions(User),
    /// List who may do what in a vhost
    ListPermissions,
    /// List what a user may do in each vhost
    ListUserPermissions(User),
    /// Say with which keys a user may publish and bind to a topic exchange
    SetTopicPermissions {
        #[command(flatten)]
        user: User,
        exchange: String,
        write: String,
        read: String,
    },
    /// Lift that for one exchange, or for all
    ClearTopicPermissions {
        #[command(flatten)]
        user: User,
        #[arg(value_parser = name)]
        exchange: Option<String>,
    },
    /// List a vhost's topic permissions
    ListTopicPermissions,
    /// List a user's topic permissions
    ListUserTopicPermissions(User),
    /// Limit a user, as in {"max-connections": 10, "max-channels": 100}
    SetUserLimits {
        #[command(flatten)]
        user: User,
        definition: String,
    },
    /// Lift a user's limit
    ClearUserLimits {
        #[command(flatten)]
        user: User,
        #[arg(value_parser = [LIMITS[0], LIMITS[1], "all"])]
        limit: String,
    },
    /// Show a user's limits
    ListUserLimits {
        #[arg(long, default_value = "guest", value_parser = name)]
        user: String,
        /// Those of all users
        #[arg(long)]
        global: bool,
    },
}

fn password_or_stdin(given: Option<String>) -> Result<String> {
    given.map_or_else(|| input::password("Password").map_err(|it| Code::BadData.because(it)), Ok)
}

impl User {
    fn path(&self, kind: &str) -> Path {
        Path::new(kind).name(&self.username)
    }

    /// The API keeps the fields that are not given, and would make a user that is missing.
    fn change(&self, node: &Node, fields: Value) -> Result<()> {
        node.require_user(&self.username, Code::NoUser)?;
        node.api()?.put(self.path("users"), fields)
    }

    /// Where its permissions of this kind in a vhost are. Both must exist.
    fn rules(&self, node: &Node, kind: &str, vhost: &str) -> Result<Path> {
        node.require_user(&self.username, Code::NoUser)?;
        node.require_vhost(vhost, Code::Unavailable)?;
        Ok(Path::new(kind).name(vhost).name(&self.username))
    }

    fn list(&self, node: &Node, kind: &str) -> Result<Vec<Value>> {
        node.require_user(&self.username, Code::Unavailable)?;
        node.list(self.path("users").name(kind))
    }
}

impl Grant {
    fn put(&self, node: &Node, vhost: &str) -> Result<()> {
        let body = json!({"configure": self.configure, "write": self.write, "read": self.read});
        node.api()?.put(self.user.rules(node, "permissions", vhost)?, body)
    }
}

fn add(node: &Node, Login { user, password }: Login, is_hashed: bool) -> Result<()> {
    let name = &user.username;
    node.announce(format_args!("Adding user \"{name}\" ..."))?;
    let field = if is_hashed { "password_hash" } else { "password" };
    let body = json!({field: password_or_stdin(password)?, "tags": []});
    if node.api()?.find(user.path("users"))?.is_some() {
        return Err(Code::Software.because(format_args!("User \"{name}\" already exists")));
    }
    node.api()?.put(user.path("users"), body)?;
    node.announce("Done. Don't forget to grant the user permissions to some virtual hosts! See 'rabbitmqctl help set_permissions' to learn more.")
}

fn authenticate(node: &Node, Login { user, password }: Login) -> Result<Output> {
    let name = &user.username;
    node.announce(format_args!("Authenticating user \"{name}\" ..."))?;
    let (password, found) = (password_or_stdin(password)?, node.api()?.find(user.path("users"))?);
    let stored = found.and_then(|it| {
        let algorithm = serde_json::from_value(it["hashing_algorithm"].clone()).ok()?;
        Password::hashed(algorithm, BASE64_STANDARD.decode(it["password_hash"].as_str()?).ok()?)
    });
    if stored.is_some_and(|it| it.matches(password.as_bytes())) {
        return Ok(Output::Message("Success".into()));
    }
    Err(Code::BadData.because(format_args!(
        "Error: failed to authenticate user \"{name}\"\nuser '{name}' - invalid credentials"
    )))
}

impl Command {
    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let vhost = node.vhost();
        match self {
            Self::AddUser { login, is_hashed } => add(node, login, is_hashed)?,
            Self::AuthenticateUser(login) => return authenticate(node, login),
            Self::ChangePassword(Login { user, password }) => {
                node.announce(format_args!(
                    "Changing password for user \"{}\" ...",
                    user.username
                ))?;
                user.change(node, json!({"password": password_or_stdin(password)?}))?;
            }
            Self::ClearPassword(user) => {
                node.announce(format_args!(
                    "Clearing password for user \"{}\" ...",
                    user.username
                ))?;
                user.change(node, json!({"password_hash": ""}))?;
            }
            Self::DeleteUser(user) => {
                node.announce(format_args!("Deleting user \"{}\" ...", user.username))?;
                if_found(node.api()?.delete(user.path("users")))?;
            }
            Self::HashPassword { password } => {
                // Scripts take the last line, or use --quiet.
                node.announce("Will hash password")?;
                let password = password_or_stdin(password)?;
                let hashed =
                    Password::new(HashAlgorithm::default(), password.as_bytes(), host::random()?);
                return Ok(Output::Message(BASE64_STANDARD.encode(hashed.salted_hash())));
            }
            Self::ListUsers => {
                node.announce("Listing users ...")?;
                return Ok(Output::table(
                    &node.list(Path::new("users").query("sort", "name"))?,
                    "user=name tags",
                ));
            }
            Self::SetUserTags { user, tags } => {
                let (name, tags) = (&user.username, Value::from(tags));
                node.announce(format_args!(
                    "Setting tags for user \"{name}\" to {} ...",
                    text(&tags)
                ))?;
                user.change(node, json!({"tags": tags}))?;
            }
            Self::SetPermissions(grant) => {
                let name = &grant.user.username;
                node.announce(format_args!(
                    "Setting permissions for user \"{name}\" in vhost \"{vhost}\" ..."
                ))?;
                grant.put(node, vhost)?;
            }
            Self::SetPermissionsGlobally(grant) => {
                let name = &grant.user.username;
                node.announce(format_args!(
                    "Setting permissions for user \"{name}\" in all virtual hosts ..."
                ))?;
                for vhost in node.list(Path::new("vhosts").query("columns", "name"))? {
                    grant.put(node, vhost["name"].as_str().context("a vhost has no name")?)?;
                }
            }
            Self::ClearPermissions(user) => {
                let name = &user.username;
                node.announce(format_args!(
                    "Clearing permissions for user \"{name}\" in vhost \"{vhost}\" ..."
                ))?;
                if_found(node.api()?.delete(user.rules(node, "permissions", vhost)?))?;
            }
            Self::ListPermissions => {
                node.announce(format_args!("Listing permissions for vhost \"{vhost}\" ..."))?;
                let rules = node.list(node.in_vhost("vhosts")?.name("permissions"))?;
                return Ok(Output::table(&rules, "user configure write read"));
            }
            Self::ListUserPermissions(user) => {
                node.announce(format_args!(
                    "Listing permissions for user \"{}\" ...",
                    user.username
                ))?;
                return Ok(Output::table(
                    &user.list(node, "permissions")?,
                    "vhost configure write read",
                ));
            }
            Self::SetTopicPermissions { user, exchange, write, read } => {
                let name = &user.username;
                node.announce(format_args!(
                    "Setting topic permissions on \"{exchange}\" for user \"{name}\" in vhost \"{vhost}\" ..."
                ))?;
                let body = json!({"exchange": exchange, "write": write, "read": read});
                node.api()?.put(user.rules(node, "topic-permissions", vhost)?, body)?;
            }
            Self::ClearTopicPermissions { user, exchange } => {
                let (name, on) =
                    (&user.username, exchange.as_ref().map(|it| format!(" on \"{it}\"")));
                node.announce(format_args!(
                    "Clearing topic permissions{} for user \"{name}\" in vhost \"{vhost}\" ...",
                    on.unwrap_or_default()
                ))?;
                let path =
                    user.rules(node, "topic-permissions", vhost)?.within(exchange.as_deref());
                if_found(node.api()?.delete(path))?;
            }
            Self::ListTopicPermissions => {
                node.announce(format_args!("Listing topic permissions for vhost \"{vhost}\" ..."))?;
                let rules = node.list(node.in_vhost("vhosts")?.name("topic-permissions"))?;
                return Ok(Output::table(&rules, "user exchange write read"));
            }
            Self::ListUserTopicPermissions(user) => {
                node.announce(format_args!(
                    "Listing topic permissions for user \"{}\" ...",
                    user.username
                ))?;
                let rules = user.list(node, "topic-permissions")?;
                return Ok(Output::table(&rules, "vhost exchange write read").without_headings());
            }
            Self::SetUserLimits { user, definition } => {
                let name = &user.username;
                node.announce(format_args!(
                    "Setting user limits to \"{definition}\" for user \"{name}\" ..."
                ))?;
                user.change(node, json!({"limits": object(&definition)?}))?;
            }
            Self::ClearUserLimits { user, limit } => {
                let which =
                    if limit == "all" { "all limits".into() } else { format!("\"{limit}\" limit") };
                node.announce(format_args!("Clearing {which} for user \"{}\" ...", user.username))?;
                node.require_user(&user.username, Code::NoUser)?;
                for name in LIMITS.into_iter().filter(|it| limit == "all" || limit == *it) {
                    node.api()?.delete(user.path("user-limits").name(name))?;
                }
            }
            Self::ListUserLimits { global: true, .. } => {
                node.announce("Listing limits for all users ...")?;
                return Ok(Output::table(
                    &node.list(Path::new("user-limits"))?,
                    "user limits=value*",
                ));
            }
            Self::ListUserLimits { user, global: false } => {
                node.announce(format_args!("Listing limits for user \"{user}\" ..."))?;
                return Ok(Output::document(
                    node.require_user(&user, Code::NoUser)?["limits"].take(),
                ));
            }
        }
        Ok(Output::Nothing)
    }
}
