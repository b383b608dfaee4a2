//! The settings that make a broker one node of a cluster.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use socket2::{Domain, Socket, Type};

use super::keys::Config;
use crate::runtime::{Address, ClusterOptions};
use crate::tls::SharedKey;

/// One entry of `cluster`.
#[derive(Clone)]
pub struct Member {
    name: String,
    /// Spelt in one way, so that the same address twice is found.
    address: String,
    port: u16,
}

impl FromStr for Member {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let advice =
            "write NAME=HOST:PORT, as in a=10.0.0.1:25672, b=mq2:25672 or c=[fd00::3]:25672";
        let (name, address) = text.split_once('=').context(advice)?;
        let (host, port) = address.trim().rsplit_once(':').context(advice)?;
        let port: u16 = port.parse().ok().filter(|&port| port > 0).context(advice)?;
        let address = match address.trim().parse::<SocketAddr>() {
            Ok(socket) if socket.ip().is_unspecified() => bail!("no node can be reached at {host}"),
            Ok(socket) => socket.to_string(),
            Err(_) if is_like_a_host_name(host) => format!("{}:{port}", host.to_ascii_lowercase()),
            Err(_) => bail!(advice),
        };
        Ok(Self { name: node_name(name.trim())?, address, port })
    }
}

fn is_like_a_host_name(text: &str) -> bool {
    (1..=255).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

pub fn node_name(text: &str) -> Result<String> {
    ensure!(is_like_a_host_name(text), "a node's name has 1 to 255 letters, digits, -, _ or .");
    Ok(text.into())
}

pub fn copies(text: &str) -> Result<usize> {
    text.trim().parse().ok().filter(|count| [3, 5].contains(count)).context("write 3 or 5")
}

pub(super) fn options(config: &Config) -> Result<Option<ClusterOptions>> {
    let members = &config.cluster;
    if members.is_empty() {
        for (key, is_set) in [
            ("cluster-key-file", config.cluster_key_file.is_some()),
            ("cluster-listen", config.cluster_listen.is_some()),
            ("cluster-copies", config.cluster_copies.is_some()),
        ] {
            ensure!(!is_set, "{key} needs cluster");
        }
        return Ok(None);
    }
    ensure!(members.len() > 1, "cluster lists one node; list them all, or leave it out");
    for (index, Member { name, address, .. }) in members.iter().enumerate() {
        for earlier in &members[..index] {
            ensure!(earlier.name != *name, "cluster lists the name {name} twice");
            ensure!(earlier.address != *address, "cluster lists the address {address} twice");
        }
    }
    let name = config.node_name();
    let own = members.iter().find(|member| member.name == name).with_context(|| {
        format!(
            "cluster does not list this node, {name}; add it, or name one of the list with --node"
        )
    })?;
    let key_file = config.cluster_key_file.as_deref().context(
        "cluster needs cluster-key-file; make one with `openssl rand -hex 32`, and copy it to every node",
    )?;
    let socket = config.cluster_listen.unwrap_or_else(|| default_listen(own));
    Ok(Some(ClusterOptions {
        name,
        peers: members.iter().map(|it| (it.name.clone(), it.address.clone())).collect(),
        listen: Address { socket, flag: "--cluster-listen", is_required: true },
        key: key_in(key_file)?,
        copies: config.cluster_copies.unwrap_or(3),
    }))
}

fn default_listen(own: &Member) -> SocketAddr {
    let is_local = |address: &SocketAddr| {
        let mut any_port = *address;
        any_port.set_port(0);
        let socket = Socket::new(Domain::for_address(any_port), Type::STREAM, None);
        socket.and_then(|socket| socket.bind(&any_port.into())).is_ok()
    };
    let all = |ip: IpAddr| SocketAddr::new(ip, own.port);
    let mut choices = own.address.parse().into_iter().chain([all(Ipv6Addr::UNSPECIFIED.into())]);
    choices.find(is_local).unwrap_or(all(Ipv4Addr::UNSPECIFIED.into()))
}

/// Only text is trimmed, as a file of random bytes may well end in one that looks like a space.
fn key_in(file: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let key = str::from_utf8(&bytes).map_or(&bytes[..], |text| text.trim().as_bytes());
    ensure!(
        key.len() >= SharedKey::SECRET_MIN_BYTES,
        "the cluster key in {} has {} bytes, and needs at least {}",
        file.display(),
        key.len(),
        SharedKey::SECRET_MIN_BYTES
    );
    Ok(key.into())
}

#[cfg(test)]
mod tests {
    use super::super::schema::Schema;
    use super::*;

    const KEY: &[u8] = &[b'k'; 32];
    const PAIR: &str = "--node=a --cluster=a=127.0.0.1:7,b=mq:7";

    fn parse(flags: &str, key: Option<&[u8]>) -> Result<ClusterOptions> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, key.unwrap_or_default())?;
        let key_flag = key.map(|_| format!("--cluster-key-file={}", file.path().display()));
        let flags = flags.split(' ').chain(key_flag.as_deref()).map(Into::into);
        options(&Schema::new().parse(flags)?)?.context("no cluster")
    }

    #[test]
    fn a_node_listens_on_its_own_ip_address_and_otherwise_on_all() {
        let listen = |flags: &str| parse(flags, Some(KEY)).unwrap().listen.socket;
        assert_eq!(listen(PAIR).to_string(), "127.0.0.1:7");
        assert_eq!(listen(&format!("{PAIR} --cluster-listen=[::1]:9")).to_string(), "[::1]:9");
        let named = listen("--node=b --cluster=a=127.0.0.1:7,b=mq:8");
        assert!(named.ip().is_unspecified() && named.port() == 8);
    }

    #[test]
    fn white_space_is_trimmed_from_a_key_of_text_only() {
        assert_eq!(parse(PAIR, Some(&[b" ", KEY, b"\r\n"].concat())).unwrap().key, KEY);
        let random = [&[0xff; 31][..], b"\n"].concat();
        assert_eq!(parse(PAIR, Some(&random)).unwrap().key, random);
    }

    #[test]
    fn a_cluster_that_cannot_work_is_refused() {
        let short = [&KEY[1..], b"\n"].concat();
        for (flags, key, cause) in [
            (PAIR, None, "needs cluster-key-file"),
            (PAIR, Some(&short[..]), "has 31 bytes"),
            ("--node=a --cluster=a=x:1,a=y:1", Some(KEY), "the name a twice"),
            ("--node=a --cluster=a=x:1,b=X:1", Some(KEY), "the address x:1 twice"),
            ("--node=c --cluster=a=x:1,b=y:1", Some(KEY), "does not list this node, c"),
            ("--node=a --cluster=a=x:1", Some(KEY), "lists one node"),
            ("--cluster=a=x", Some(KEY), "write NAME=HOST:PORT"),
            ("--cluster=a=0.0.0.0:1", Some(KEY), "no node can be reached"),
            ("--cluster-copies=4", None, "write 3 or 5"),
            ("--cluster-copies=5", None, "cluster-copies needs cluster"),
        ] {
            let error = parse(flags, key).err().unwrap().to_string();
            assert!(error.contains(cause), "{flags}: {error}");
        }
    }
}
