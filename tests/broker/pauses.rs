//! SIGSTOP and SIGCONT under full load. They interrupt waits on the ring, and make timers late.

use std::time::Duration;

use rustix::process::Signal;

use crate::harness::Broker;

#[test]
#[ignore = "scripts/endurance pauses"]
fn fifty_pauses_under_full_load_never_leave_it_hung() {
    for cores in [1, 4] {
        let mut broker = Broker::stopped().cores(cores).started();
        let clients: Vec<_> = (0..cores).map(|_| broker.client()).collect();
        (0..cores).for_each(|shard| clients[0].queue(&shard.to_string()));
        let loads = ["-x 4 -y 4 -a -z 900", "-x 2 -y 2 -s 1024 -f persistent -c 500 -q 500 -z 900"]
            .map(|flags| broker.load(flags));
        let mut rng = fastrand::Rng::with_seed(cores.into());
        for round in 0..50 {
            for signal in [Signal::STOP, Signal::CONT] {
                std::thread::sleep(Duration::from_millis(rng.u64(..250)));
                broker.signal(signal);
            }
            // Each shard's sockets, mailbox and journal must all move.
            for (shard, client) in clients.iter().enumerate() {
                let queue = ((shard + round) % clients.len()).to_string();
                client.send(&queue, "alive");
                assert_eq!(client.drain(&queue).len(), 1);
            }
        }
        loads.into_iter().for_each(|load| load.finish());
        broker.stop();
    }
}
