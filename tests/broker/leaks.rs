//! Connections that are reset at any stage leave nothing behind.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

/// All that a connection could leave, as the API counts it.
fn object_counts(api: &Api) -> Value {
    let overview = api.get("overview");
    let bindings = api.get("bindings").as_array().unwrap().len();
    let held = &overview["queue_totals"]["messages_unacknowledged"];
    json!({"objects": overview["object_totals"], "bindings": bindings, "unacknowledged": held})
}

/// Resets each wave of clients, and calls `after` once all that they had is gone.
fn reset_in_waves(waves: &[u64], mut after: impl FnMut(&Broker)) {
    let broker = capped().cores(2).with_tls().started();
    let (api, descriptors) = (broker.api(), broker.descriptors());
    // With a limit, the catalog counts each connection too.
    api.put("user-limits/guest/max-connections", json!({"value": 10_000}));
    let clients = ResettingClients::of(&broker);
    let before = poll("the setup to end", || {
        Some(object_counts(&api)).filter(|it| it["objects"]["connections"] == 0)
    });
    for (wave, count) in waves.iter().enumerate() {
        thread::scope(|scope| {
            for lane in 0..4 {
                let (mut rng, clients) =
                    (fastrand::Rng::with_seed(4 * wave as u64 + lane), &clients);
                scope.spawn(move || (0..count / 4).for_each(|_| clients.send_one(&mut rng)));
            }
        });
        until("the sockets to be closed", || broker.descriptors() <= descriptors);
        until("all to be as before", || object_counts(&api) == before);
        after(&broker);
    }
    api.put("user-limits/guest/max-connections", json!({"value": 1}));
    broker.raw();
}

#[test]
fn hundreds_of_resets_leave_no_queue_binding_consumer_or_descriptor() {
    reset_in_waves(&[600], |_| {});
}

#[test]
#[ignore = "scripts/endurance leaks"]
fn hundred_thousand_resets_leave_no_memory_either() {
    let mut resident = Vec::new();
    // The first wave grows the tables and buffers that stay.
    reset_in_waves(&[20_000, 50_000, 50_000], |broker| {
        // The allocator gives pages back after a quiet second.
        thread::sleep(Duration::from_secs(3));
        resident.push(broker.resident_bytes() >> 10);
    });
    print!("[resident after 20,000, 70,000 and 120,000 resets: {resident:?} KiB] ");
    assert!(resident[2] < resident[0] + 3000, "over 30 bytes for each connection");
}
