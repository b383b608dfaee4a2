//! The kinds of value that settings have. An error says how to write one.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bytesize::ByteSize;

use crate::base::limits::DURATION_MAX_MS;

/// An address, or none for `off`.
#[derive(Clone, Copy)]
pub struct ListenAddress(pub Option<SocketAddr>);

impl FromStr for ListenAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if matches!(switch(text), Ok(false)) && text != "0" {
            return Ok(Self(None));
        }
        let advice = "write an IP address and a port, as in 127.0.0.1:5672, 0.0.0.0:5672 or [::]:5672, or off";
        text.trim().parse().map(|address| Self(Some(address))).context(advice)
    }
}

#[derive(Clone, Copy)]
pub enum Size {
    Bytes(usize),
    Percent(f64),
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return bytes(1..=usize::MAX)(text).map(Self::Bytes);
        };
        let percent = number.trim().parse().ok().filter(|it| *it > 0.0 && *it <= 100.0);
        percent.map(Self::Percent).context("a share is above 0% and at most 100%")
    }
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
