//! Who may use which endpoint of the management API.

use serde_json::json;

use crate::harness::Broker;

const TAGS: [&str; 6] =
    ["none", "impersonator", "management", "policymaker", "monitoring", "administrator"];
const ANY: &[&str] = &["management", "policymaker", "monitoring", "administrator"];
const POLICYMAKER: &[&str] = &["policymaker", "administrator"];
const MONITOR: &[&str] = &["monitoring", "administrator"];
const ADMINISTRATOR: &[&str] = &["administrator"];

/// A method or `*`, how a path begins, and the tags that are let in. The first that fits counts.
const RULES: &[(&str, &str, &[&str])] = &[
    ("GET", "overview", ANY),
    ("GET", "whoami", ANY),
    ("GET", "version", ANY),
    ("*", "session", ANY),
    ("GET", "cluster-name", ANY),
    ("GET", "cluster/troubled-queues", ANY),
    ("GET", "cluster", MONITOR),
    ("GET", "feature-flags", ANY),
    ("GET", "extensions", ANY),
    ("GET", "aliveness-test", ANY),
    ("GET", "health/", ANY),
    ("GET", "healthchecks", MONITOR),
    ("GET", "nodes", MONITOR),
    ("*", "auth/attempts", MONITOR),
    ("GET", "shovels", MONITOR),
    ("GET", "federation-links", MONITOR),
    ("GET", "deprecated-features", MONITOR),
    ("*", "connections", ANY),
    ("GET", "channels", ANY),
    ("GET", "consumers", ANY),
    ("GET", "publishers", ANY),
    ("*", "exchanges", ANY),
    ("*", "queues", ANY),
    ("*", "bindings", ANY),
    ("GET", "vhosts/{vhost}/permissions", ADMINISTRATOR),
    ("GET", "vhosts/{vhost}/topic-permissions", ADMINISTRATOR),
    ("GET", "vhost", ANY),
    ("*", "policies/{vhost}/", POLICYMAKER),
    ("GET", "policies", ANY),
    ("GET", "operator-policies/{vhost}/", POLICYMAKER),
    ("GET", "operator-policies", ANY),
    ("GET", "parameters", POLICYMAKER),
    ("*", "", ADMINISTRATOR),
];

fn filled(path: &str, vhost: &str) -> String {
    let parts = path.split('/').map(|part| match part {
        "{vhost}" => vhost,
        _ if part.starts_with('{') => "q",
        _ => part,
    });
    parts.collect::<Vec<_>>().join("/")
}

#[test]
fn every_endpoint_checks_login_tag_and_vhost() {
    let broker = Broker::stopped().cores(1).started();
    let (guest, nobody) = (broker.api(), broker.anonymous("HTTP"));
    for vhost in ["own", "other"] {
        guest.put(&format!("vhosts/{vhost}"), json!({}));
    }
    let users = TAGS.map(|tag| (tag, guest.add_user(tag, tag, "own")));
    for (host, (method, path)) in (1..=u8::MAX).cycle().zip(leveret::admin::endpoints()) {
        let (.., allowed) = RULES
            .iter()
            .find(|it| ["*", method].contains(&it.0) && path.starts_with(it.1))
            .unwrap();
        for stranger in [&nobody, &nobody.via(host).user("administrator", "wrong")] {
            assert_eq!(stranger.status(method, &filled(path, "own")), 401, "{method} {path}");
        }
        let foreign_page = guest.header("Origin", "http://elsewhere.invalid");
        assert_eq!(foreign_page.status(method, &filled(path, "own")), 403, "{method} {path}");

        let acts_as_client = path.starts_with("aliveness")
            || path.ends_with("/browse")
            || path.ends_with("/redrive")
            || path.contains("/tap")
            || method != "GET"
                && ["queues", "exchanges", "bindings"].iter().any(|it| path.starts_with(it));
        let anywhere = match () {
            () if acts_as_client => &[],
            () if method == "GET" && *allowed == ANY => MONITOR,
            () => ADMINISTRATOR,
        };
        for (tag, user) in &users {
            let places = [("own", *allowed), ("other", anywhere)];
            for (vhost, allowed) in &places[..1 + usize::from(path.contains("{vhost}"))] {
                let status = user.status(method, &filled(path, vhost));
                assert_eq!(
                    status != 401,
                    allowed.contains(tag),
                    "{method} {path} in {vhost} as {tag}: {status}"
                );
                if (method, path, status) == ("DELETE", "vhosts/{vhost}", 204) {
                    guest.put(&format!("vhosts/{vhost}"), json!({}));
                    TAGS.iter().for_each(|tag| _ = guest.add_user(tag, tag, "own"));
                }
                if (method, status) == ("POST", 204) && path.ends_with("protection") {
                    guest.ok("DELETE", &filled(path, vhost), json!({}));
                }
            }
        }
    }
}

#[test]
fn lists_show_a_user_only_its_own_vhosts_and_connections() {
    let broker = Broker::start();
    let guest = broker.api();
    guest.put("vhosts/own", json!({}));
    guest.put("policies/%2F/hidden", json!({"pattern": "", "definition": {"max-length": 1}}));
    let (user, client) = (guest.add_user("u", "management", "own"), broker.client());
    client.queue("hidden");
    let _consumer = client.consume("hidden", 1);
    for list in ["queues", "bindings", "policies", "connections", "channels", "consumers"] {
        assert_eq!(guest.get(list).as_array().unwrap().len(), 1, "{list}");
        assert_eq!(user.get(&format!("{list}/")), json!([]), "{list}");
    }
    assert_eq!(user.get("overview")["object_totals"]["queues"], 0);
    assert_eq!(user.status("DELETE", "connections/username/guest"), 204);
    assert_eq!(client.count("hidden"), Some(0));
}

#[test]
fn guest_is_refused_under_a_foreign_name_and_through_a_proxy() {
    let broker = Broker::start();
    let (guest, user) = (broker.api(), broker.api().add_user("u", "management", "%2F"));
    for (name, value) in [("Host", "rebound.invalid"), ("X-Forwarded-For", "192.0.2.1")] {
        assert_eq!(guest.header(name, value).status("GET", "whoami"), 401);
        assert_eq!(user.header(name, value).status("GET", "whoami"), 200);
    }
    assert_eq!(guest.header("Sec-Fetch-Site", "same-site").status("GET", "whoami"), 403);
    assert_eq!(
        guest.header("Origin", &format!("http://{}", guest.address)).status("GET", "whoami"),
        200
    );
}

#[test]
fn a_body_past_the_limit_is_refused_unread() {
    let broker = Broker::start();
    assert_eq!(broker.api().header("Content-Length", "1000000").status("PUT", "users/u"), 413);
}
