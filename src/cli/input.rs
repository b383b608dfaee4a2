//! Text and passwords that people give the command line.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Reads a file, or stdin for `-`.
pub fn bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let outcome = match path.to_str() {
        Some("-") => io::copy(&mut io::stdin(), &mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| io::copy(&mut file, &mut bytes)),
    };
    outcome.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

/// Reads a file or stdin as UTF-8, and drops a byte-order mark.
pub fn text(path: &Path) -> Result<String> {
    let bytes = bytes(path)?;
    let mut lines = bytes.split(|&byte| byte == b'\n');
    if let Some(index) = lines.position(|line| line.contains(&0) || str::from_utf8(line).is_err()) {
        let (path, line) = (path.display(), index + 1);
        anyhow::bail!("{path}, line {line}: this is not UTF-8 text; save the file as UTF-8");
    }
    Ok(str::from_utf8(&bytes)?.trim_start_matches('\u{feff}').into())
}

/// The first line of a file.
pub fn password_in(path: &Path) -> Result<String> {
    let text = text(path)?;
    let line = text.lines().next().filter(|line| !line.is_empty());
    Ok(line.with_context(|| format!("{} begins with no password", path.display()))?.into())
}

/// The next line of stdin, or what is typed unseen if that is a terminal.
pub fn password(prompt: &str) -> Result<String> {
    let password = if io::stdin().is_terminal() {
        rpassword::prompt_password(format!("{prompt}: "))?
    } else {
        let line = io::stdin().lines().next().transpose().context("cannot read stdin")?;
        line.unwrap_or_default().trim_start_matches('\u{feff}').into()
    };
    ensure!(!password.is_empty(), "{prompt}: none was given; type it, or pipe it to stdin");
    Ok(password)
}

/// Takes `LEVERET_NEW_PASSWORD`, or else reads as [`password`] does. A terminal is asked twice.
pub fn new_password(user: &str) -> Result<String> {
    if let Some(password) = variable("LEVERET_NEW_PASSWORD") {
        return Ok(password);
    }
    let first = password(&format!("New password for {user:?}"))?;
    ensure!(!io::stdin().is_terminal() || first == password("Again")?, "the two differ");
    Ok(first)
}

/// An environment variable. An empty one counts as not set.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
