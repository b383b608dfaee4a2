//! The lines of a `rabbitmq.conf`, and which of them have been used.

use anyhow::{Context, Result, bail, ensure};

use super::translations::REASONS;

pub(super) struct Line {
    pub name: String,
    pub value: String,
    /// The file and the line's number.
    pub place: String,
    is_used: bool,
    /// Why it is left out, where [`REASONS`] does not say.
    reason: Option<String>,
}

impl Line {
    pub(super) fn mark_used(&mut self) {
        self.is_used = true;
    }

    /// Does nothing to a line that has been used.
    pub(super) fn leave_out_if_unused(&mut self, reason: &str) {
        if !self.is_used {
            self.leave_out(reason);
        }
    }

    pub(super) fn leave_out(&mut self, reason: &str) {
        (self.is_used, self.reason) = (false, Some(reason.into()));
    }
}

#[derive(Default)]
pub struct ConfFile {
    lines: Vec<Line>,
}

impl ConfFile {
    /// Adds the lines of a file. They override earlier lines of the same name.
    pub fn read(&mut self, file: &str, text: &str) -> Result<()> {
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let (line, place) = (line.trim(), format!("{file}, line {}", index + 1));
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let (name, value) = split(line).context(place.clone())?;
            for earlier in self.lines.iter_mut().filter(|it| it.name == name && name != "include") {
                earlier.reason = Some(format!("{place} overrides it"));
            }
            let (name, value) = (name.into(), value.into());
            self.lines.push(Line { name, value, place, is_used: false, reason: None });
        }
        Ok(())
    }

    /// The line of this name, unless it is overridden or left out.
    pub(super) fn find(&mut self, name: &str) -> Option<&mut Line> {
        self.lines.iter_mut().find(|line| line.name == name && line.reason.is_none())
    }

    /// Marks a line as used, and returns its value.
    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        let line = self.find(name)?;
        line.is_used = true;
        Some(line.value.clone())
    }

    pub(super) fn take_if(&mut self, name: &str, value: &str) -> bool {
        self.find(name).is_some_and(|line| line.value == value) && self.take(name).is_some()
    }

    pub(super) fn names_under(&self, prefix: &str) -> Vec<String> {
        let lines = self.lines.iter().filter(|line| line.reason.is_none());
        lines.map(|line| line.name.clone()).filter(|name| name.starts_with(prefix)).collect()
    }

    /// A remark on each line that has not been used, and on each whose value may surprise.
    pub(super) fn remarks(&self) -> impl Iterator<Item = String> {
        let left_out = self.lines.iter().filter(|line| !line.is_used).map(|line| {
            let known = REASONS.iter().find(|(start, _)| line.name.starts_with(start));
            let known = known.map_or("leveret has no such setting", |(_, reason)| reason);
            let reason = line.reason.as_deref().unwrap_or(known);
            format!("left out {} ({}): {reason}", line.name, line.place)
        });
        let quoted = self.lines.iter().filter(|line| line.value.starts_with('"')).map(|line| {
            format!(
                "note: the double quotes are part of {} ({}), as for RabbitMQ",
                line.name, line.place
            )
        });
        left_out.chain(quoted)
    }
}

/// A line's name and value. Only single quotes are quotes, and outside them `#` begins a comment.
fn split(line: &str) -> Result<(&str, &str)> {
    if let Some(("include", files)) = line.split_once([' ', '\t']) {
        return Ok(("include", files));
    }
    if line.starts_with(['[', '{', '%']) {
        bail!(
            "this is not rabbitmq.conf's format; Erlang terms (advanced.config) are not converted"
        );
    }
    let is_name =
        |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._-\\".contains(c));
    let parts = line.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
    let (name, value) =
        parts.filter(|(name, _)| is_name(name)).context("expected `name = value`")?;
    let quoted = value.strip_prefix('\'').and_then(|rest| rest.split_once('\''));
    let (value, rest) = quoted.unwrap_or((value.split('#').next().unwrap_or(value).trim(), ""));
    ensure!(rest.is_empty() || rest.trim().starts_with('#'), "text follows the closing quote");
    ensure!(!value.is_empty(), "{name} has no value");
    Ok((name, value))
}
