//! RabbitMQ's settings in Erlang's terms, rewritten as the lines of a `rabbitmq.conf`.

use anyhow::{Context, Result};

use super::erlang::Term;

/// The settings that `rabbitmq.conf` calls otherwise.
const RENAMED: [(&str, &str); 8] = [
    ("tcp_listeners", "listeners.tcp"),
    ("ssl_listeners", "listeners.ssl"),
    ("management.tcp_config", "management.tcp"),
    ("management.ssl_config", "management.ssl"),
    ("management.cors_allow_origins", "management.cors.allow_origins"),
    ("management.cors_max_age", "management.cors.max_age"),
    ("prometheus.tcp_config", "prometheus.tcp"),
    ("prometheus.ssl_config", "prometheus.ssl"),
];

/// One setting of an application. It replaces all earlier lines of its name, and those below it.
pub(super) struct Group {
    pub name: String,
    /// Names and values.
    pub lines: Vec<(String, String)>,
}

/// Reads `[{Application, [{Key, Value}]}].`
pub(super) fn of_file(text: &str) -> Result<Vec<Group>> {
    let mut groups = Vec::new();
    for entry in Term::of_file(text)?.items()? {
        let (application, settings) = entry.pair().context("expected {application, [settings]}")?;
        for setting in settings.items()? {
            let (key, value) = setting
                .pair()
                .with_context(|| format!("expected {{key, value}} in {application}"))?;
            groups.push(Group::new(application, key, value));
        }
    }
    Ok(groups)
}

/// Reads each `-rabbit KEY VALUE` among the arguments of Erlang's runtime, and those of plugins.
pub(super) fn of_arguments(mut text: &str) -> Result<Vec<Group>> {
    let (mut groups, mut application) = (Vec::new(), None);
    loop {
        let trimmed = text.trim_start();
        let (word, rest) = trimmed.split_once(char::is_whitespace).unwrap_or((trimmed, ""));
        text = rest;
        if word.is_empty() {
            return Ok(groups);
        } else if word.starts_with(['-', '+']) {
            application = word.strip_prefix('-').filter(|it| it.starts_with("rabbit"));
        } else if let Some(application) = application {
            let (value, rest) =
                Term::leading(rest).with_context(|| format!("-{application} {word}"))?;
            groups.push(Group::new(application, word, &value));
            text = rest;
        }
    }
}

impl Group {
    fn new(application: &str, key: &str, value: &Term) -> Self {
        let name = match application {
            "rabbit" => key.into(),
            plugin => format!("{}.{key}", plugin.trim_start_matches("rabbitmq_")),
        };
        let renamed = RENAMED.iter().find(|(old, _)| *old == name);
        let mut group =
            Self { name: renamed.map_or(name, |(_, new)| (*new).into()), lines: Vec::new() };
        match (group.name.as_str(), value) {
            ("vm_memory_high_watermark", Term::Atom(_)) => group.add(".relative", value),
            ("disk_free_limit", Term::Atom(_) | Term::Text(_)) => group.add(".absolute", value),
            // Here a pair is two backends, and not a key with its value.
            ("auth_backends", Term::List(backends)) => {
                for (number, backend) in (1..).zip(backends) {
                    group.add(&format!(".{number}"), &Term::Atom(text(backend)));
                }
            }
            ("loopback_users", Term::List(users)) => {
                let users = Vec::from_iter(users.iter().map(text));
                for user in users.iter().map(String::as_str).chain(["guest"]) {
                    let is_listed = users.iter().any(|it| it == user);
                    group.add(&format!(".{user}"), &Term::Atom(is_listed.to_string()));
                }
            }
            _ => group.add("", value),
        }
        group
    }

    fn add(&mut self, suffix: &str, term: &Term) {
        match (term, term.pair()) {
            (_, Some((key, value))) => self.add(&format!("{suffix}.{key}"), value),
            (Term::List(items), _) if !items.is_empty() => {
                for (number, item) in (1..).zip(items) {
                    let index =
                        if item.pair().is_some() { String::new() } else { format!(".{number}") };
                    self.add(&format!("{suffix}{index}"), item);
                }
            }
            _ => self.lines.push((format!("{}{suffix}", self.name), text(term))),
        }
    }
}

/// A tuple is taken for an address: `{"::1", 5672}`, or `{127, 0, 0, 1}`.
fn text(term: &Term) -> String {
    match term {
        Term::Atom(text) | Term::Text(text) => text.clone(),
        Term::List(parts) if parts.is_empty() => "none".into(),
        Term::Tuple(parts) | Term::List(parts) => {
            Vec::from_iter(parts.iter().map(text)).join(if parts.len() == 4 { "." } else { ":" })
        }
    }
}
