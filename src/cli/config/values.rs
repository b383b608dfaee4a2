//! The kinds of value that settings have. An error says how to write one.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bytesize::ByteSize;

use crate::base::limits::{DURATION_MAX_MS, MIB};

/// An address, or none for `off`.
#[derive(Clone, Copy)]
pub struct ListenAddress(pub Option<SocketAddr>);

impl FromStr for ListenAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if matches!(switch(text), Ok(false)) && text != "0" {
            return Ok(Self(None));
        }
        let advice = "write a port for loopback, an IP address and a port as in 0.0.0.0:5672 or [::]:5672, or off";
        let text = text.trim().to_ascii_lowercase();
        let local = text.strip_prefix("localhost:").unwrap_or(&text).parse::<u16>();
        let address =
            local.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
        Ok(Self(Some(address.ok().context(advice)?)))
    }
}

#[derive(Clone, Copy)]
pub enum Size {
    Bytes(usize),
    /// Of the memory.
    Percent(f64),
}

/// A share is written as `60%`, or as RabbitMQ's `0.6`.
fn size(text: &str, percent_max: f64) -> Result<Size> {
    let percent = match text.trim().strip_suffix('%') {
        Some(number) => number.trim().parse().ok(),
        None => match text.trim().parse::<f64>() {
            Ok(fraction) if text.contains('.') => Some(fraction * 100.0),
            _ => return bytes(MIB..=usize::MAX)(text).map(Size::Bytes),
        },
    };
    let percent = percent.filter(|it| *it > 0.0 && *it <= percent_max);
    percent
        .map(Size::Percent)
        .with_context(|| format!("a share is above 0% and at most {percent_max}%"))
}

pub fn memory_size(text: &str) -> Result<Size> {
    size(text, 100.0)
}

pub fn disk_size(text: &str) -> Result<Size> {
    size(text, 10_000.0)
}

pub fn bytes(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize> + Clone {
    move |text| {
        let size = text.trim().parse::<ByteSize>();
        let size = size.map_err(|_| anyhow!("write a size, as in 4096, 50MB or 1.5GiB"))?;
        let shown = |bytes: &usize| ByteSize(*bytes as u64);
        ensure!(size >= shown(range.start()), "the least is {}", shown(range.start()));
        ensure!(size <= shown(range.end()), "the most is {}", shown(range.end()));
        Ok(size.as_u64() as usize)
    }
}

pub fn switch(text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => bail!("write true or false"),
    }
}

/// Zero stands for none. A bare number is refused, as RabbitMQ's would be milliseconds.
pub fn timeout(text: &str) -> Result<Duration> {
    if matches!(switch(text), Ok(false)) {
        return Ok(Duration::ZERO);
    }
    let time = humantime::parse_duration(text.trim());
    let time = time.context("write a time with its unit, as in 90s, 30m or 2h, or off")?;
    ensure!(time.as_millis() <= DURATION_MAX_MS.into(), "the most is ten years");
    Ok(time)
}

pub fn seconds(text: &str) -> Result<u16> {
    let whole = || {
        let time = timeout(text).ok().filter(|time| time.subsec_nanos() == 0)?;
        time.as_secs().try_into().ok()
    };
    text.trim().parse().ok().or_else(whole).context("write whole seconds, from 0 to 65535")
}

pub fn name(text: &str) -> Result<String> {
    ensure!((1..=255).contains(&text.len()), "a name has 1 to 255 bytes");
    Ok(text.into())
}

/// With a slash before it, and none after.
pub fn path_prefix(text: &str) -> Result<String> {
    let parts = text.trim().split('/').filter(|part| !part.is_empty());
    let is_plain = |part: &str| {
        !matches!(part, "." | "..")
            && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._~".contains(&it))
    };
    ensure!(
        parts.clone().all(is_plain),
        "write a path of letters, digits, -, ., _ and ~, as in /rabbitmq"
    );
    Ok(parts.flat_map(|part| ["/", part]).collect())
}

pub fn origin(text: &str) -> Result<String> {
    let text = text.trim().trim_end_matches('/');
    let is_host = |host: &str| !host.is_empty() && !host.contains(['/', '*', ' ']);
    let is_origin = text.split_once("://").is_some_and(|(_, host)| is_host(host));
    ensure!(
        is_origin || text == "*",
        "write a scheme and a host, as in https://ops.example.com, or *"
    );
    Ok(text.into())
}
