//! The lines of a `rabbitmq.conf`, and which of them have been used.

use anyhow::{Context, Result, anyhow, ensure};

use super::classic::{self, Group};
use super::guards::guards_access;
use super::translations::REASONS;
use crate::cli::input;

pub(super) struct Line {
    pub name: String,
    pub value: String,
    /// The file and the line's number.
    pub place: String,
    is_used: bool,
    /// Why it is left out, where [`REASONS`] does not say.
    reason: Option<String>,
    /// Whether it would have no effect in RabbitMQ either.
    is_moot: bool,
}

impl Line {
    pub(super) fn is_used(&self) -> bool {
        self.is_used
    }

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

    pub(super) fn leave_out_as_moot(&mut self, reason: &str) {
        self.leave_out(reason);
        self.is_moot = true;
    }

    fn is_missed_guard(&self) -> bool {
        !self.is_used && !self.is_moot && guards_access(&self.name, &self.value)
    }

    fn why_left_out(&self) -> String {
        let known = REASONS.iter().find(|(start, _)| self.name.starts_with(start));
        let known = known.map_or("leveret has no such setting", |(_, reason)| reason);
        format!("{} ({}): {}", self.name, self.place, self.reason.as_deref().unwrap_or(known))
    }
}

#[derive(Default)]
pub struct ConfFile {
    lines: Vec<Line>,
}

impl ConfFile {
    /// Adds the lines of a file in either format. They override earlier lines of the same name.
    pub fn read(&mut self, file: &str, text: &str) -> Result<()> {
        if text.trim_start().starts_with(['[', '%']) {
            let groups = classic::of_file(text).map_err(|error| anyhow!("{file}, {error:#}"))?;
            self.add_groups(file, groups);
            return Ok(());
        }
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let (line, place) = (line.trim(), format!("{file}, line {}", index + 1));
            if !line.is_empty() && !line.starts_with('#') {
                let (name, value) = split(line).context(place.clone())?;
                self.add(name.into(), value.into(), &place);
            }
        }
        Ok(())
    }

    pub(super) fn add_groups(&mut self, place: &str, groups: Vec<Group>) {
        for Group { name: group, lines } in groups {
            self.supersede(place, |name| name == group || name.starts_with(&format!("{group}.")));
            lines.into_iter().for_each(|(name, value)| self.add(name, value, place));
        }
    }

    fn add(&mut self, name: String, value: String, place: &str) {
        self.supersede(place, |earlier| earlier == name && name != "include");
        let place = place.into();
        self.lines.push(Line { name, value, place, is_used: false, reason: None, is_moot: false });
    }

    fn supersede(&mut self, place: &str, is_meant: impl Fn(&str) -> bool) {
        for earlier in self.lines.iter_mut().filter(|it| is_meant(&it.name)) {
            earlier.leave_out_as_moot(&format!("{place} overrides it"));
        }
    }

    /// Replaces each `$(NAME)` with that environment variable.
    pub(super) fn expand_variables(&mut self) -> Result<()> {
        for line in self.lines.iter_mut().filter(|it| !it.is_moot) {
            let (mut expanded, mut rest) = (String::new(), line.value.as_str());
            while let Some((before, after)) = rest.split_once("$(")
                && let Some((name, after)) = after.split_once(')')
            {
                let value = input::variable(name.trim());
                expanded += before;
                expanded += &value.with_context(|| {
                    format!("{}: a variable that it names is not set", line.place)
                })?;
                rest = after;
            }
            line.value = expanded + rest;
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

    /// The lines that are neither overridden nor left out.
    pub(super) fn in_force(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(|line| line.reason.is_none())
    }

    pub(super) fn names_under(&self, prefix: &str) -> Vec<String> {
        self.in_force().map(|it| it.name.clone()).filter(|name| name.starts_with(prefix)).collect()
    }

    /// A remark on each line that has not been used, and on each whose value may surprise.
    pub(super) fn remarks(&self) -> impl Iterator<Item = String> {
        let left_out = self.lines.iter().filter(|line| !line.is_used && !line.is_missed_guard());
        let left_out = left_out.map(|line| format!("left out {}", line.why_left_out()));
        let quoted = self.lines.iter().filter(|line| line.value.starts_with('"')).map(|line| {
            format!(
                "note: the double quotes are part of {} ({}), as for RabbitMQ",
                line.name, line.place
            )
        });
        left_out.chain(quoted)
    }

    /// The same for the lines that guard access, which [`Self::remarks`] passes over.
    pub(super) fn missed_guards(&self) -> impl Iterator<Item = String> {
        self.lines.iter().filter(|line| line.is_missed_guard()).map(Line::why_left_out)
    }
}

/// A line's name and value. Only single quotes are quotes, and outside them `#` begins a comment.
fn split(line: &str) -> Result<(&str, &str)> {
    if let Some(("include", files)) = line.split_once([' ', '\t']) {
        return Ok(("include", files));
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
